"""Whether a function changes its arguments or anything global, and whether it repeats."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.testing._verdicts import require_close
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
    with globals_untouched(what):
        first = copied(fn(*given.values()))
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


@contextlib.contextmanager
def globals_untouched(what: str) -> Iterator[None]:
    settings, saved = _settings(), (torch.get_rng_state(), np.random.get_state(), random.getstate())
    # An unusual seed, so that code which seeds a generator itself cannot land on the state that it found.
    for seed in torch.default_generator.manual_seed, np.random.seed, random.seed:
        seed(0x5EED5EED)
    before = _generators()
    try:
        yield
        after = _generators()
    finally:
        torch.set_rng_state(saved[0])
        np.random.set_state(saved[1])
        random.setstate(saved[2])
    for library in before:
        if before[library] != after[library]:
            raise AssertionError(
                f"{what} uses {library}'s global random numbers, so a seed does not fix its result. "
                "Take the noise as an argument, or draw it from a key with fu.random."
            )
    for name, value in _settings().items():
        if value != settings[name]:
            raise AssertionError(f"{what} leaves torch's {name} changed from {settings[name]} to {value}. Restore it.")


def _tensors(arguments: Tree) -> dict[str, Tensor]:
    opened = tree.map(lambda x: dict(x.state_dict()) if isinstance(x, torch.nn.Module) else x, arguments)
    return {path: x for path, x in tree.paths(opened).items() if isinstance(x, Tensor)}


def _generators() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "NumPy": [np.asarray(part).tobytes() for part in np.random.get_state()],
        "Python": random.getstate(),
    }


def _settings() -> dict[str, Any]:
    return {
        "default dtype": torch.get_default_dtype(),
        "gradient mode": torch.is_grad_enabled(),
        "number of threads": torch.get_num_threads(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "precision of CPU products": torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        "precision of CUDA products": torch.backends.cuda.matmul.fp32_precision,
    }
