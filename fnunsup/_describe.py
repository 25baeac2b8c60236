"""Short descriptions of settings, for tables and the record of a run."""

from typing import Any

from torch import Tensor


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return "<tensor>"  # under vmap it has no single value; the run's config holds that
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {describe(item)}" for name, item in value.items()) + "}"
    return getattr(value, "description", None) or getattr(value, "__name__", None) or repr(value)


def call(name: str, /, *args: Any, **settings: Any) -> str:
    """The text of a call, such as "adam(lr=0.001)". Settings that are None are left out."""
    named = [f"{key}={describe(value)}" for key, value in settings.items() if value is not None]
    return f"{name}({', '.join([*map(describe, args), *named])})"
