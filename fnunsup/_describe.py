"""Short descriptions of settings, for tables and the record of a run."""

from typing import Any

from torch import Tensor

from fnunsup import _checks


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        has_value = value.numel() == 1 and _checks.readable() and _checks.plain(value) is value  # not under vmap
        return f"{value.item():.7g}" if has_value else "<tensor>"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {describe(item)}" for name, item in value.items()) + "}"
    return getattr(value, "description", None) or getattr(value, "__name__", None) or repr(value)


def call(name: str, /, *args: Any, **settings: Any) -> str:
    """The text of a call, such as "adam(lr=0.001)". Settings that are None are left out."""
    named = [f"{key}={describe(value)}" for key, value in settings.items() if value is not None]
    return f"{name}({', '.join([*map(describe, args), *named])})"
