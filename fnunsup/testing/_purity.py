"""Whether a function changes its arguments or anything global, and whether it repeats."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.testing._verdicts import require_close
from fnunsup.train.engine import generators
from fnunsup.tree import Tree


def copied(arguments: Tree) -> Tree:
    """A copy that faulty code may spoil."""

    def one(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.detach().clone()
        return copy.deepcopy(x) if isinstance(x, torch.nn.Module) else x

    return tree.map(one, arguments)


def require_pure(what: str, fn: Callable[..., Tree], arguments: dict[str, Tree]) -> None:
    """Call `fn` twice, with the values of `arguments` in order."""
    given = copied(arguments)
    versions = {path: (x, x._version) for path, x in _tensors(given).items()}
    first = globals_untouched(what, lambda: copied(fn(*given.values())))
    remedy = "Build a new value instead: `x = x + 1`, not `x += 1`, and `{**params, name: x}`, not `params[name] = x`."
    # The version counts a write even if it changed nothing on this input, as `clamp_` may not.
    if written := [path for path, (x, version) in versions.items() if x._version != version]:
        raise AssertionError(f"{what} writes in place to its argument `{written[0]}`. {remedy}")
    require_close(_tensors(given), _tensors(arguments), f"{what} changes its arguments. {remedy}")
    require_close(
        fn(*copied(arguments).values()),
        first,
        f"{what} gives another result when it is called again with the same arguments. "
        "Look for a counter, a cache or a generator that it keeps between calls.",
    )


def globals_untouched(what: str, fn: Callable[[], Tree]) -> Tree:
    settings = _settings()
    result, library = generators.watched(fn, seeding_too=True)
    if library:
        raise AssertionError(
            f"{what} uses {library}'s global random numbers, so a seed does not fix its result. "
            "Take the noise as an argument, or draw it from a key with fu.random."
        )
    for name, value in _settings().items():
        if value != settings[name]:
            raise AssertionError(f"{what} leaves torch's {name} changed from {settings[name]} to {value}. Restore it.")
    return result


def _tensors(arguments: Tree) -> dict[str, Tensor]:
    opened = tree.map(lambda x: dict(x.state_dict()) if isinstance(x, torch.nn.Module) else x, arguments)
    return {path: x for path, x in tree.paths(opened).items() if isinstance(x, Tensor)}


def _settings() -> dict[str, Any]:
    return {
        "default dtype": torch.get_default_dtype(),
        "gradient mode": torch.is_grad_enabled(),
        "number of threads": torch.get_num_threads(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "precision of CPU products": torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        "precision of CUDA products": torch.backends.cuda.matmul.fp32_precision,
    }
