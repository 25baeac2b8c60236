"""The names under which named tuples are stored. Those of the library do not depend on the layout of its files."""

import collections
import functools
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_PACKAGE = "fnunsup"
_WITHOUT_DATA = {"plot", "testing"}  # nothing of theirs is saved, so they need not be imported

# Format 1 named a class by the file that defined it. These are the public modules of such files.
_FORMAT_1 = {
    "anomaly.scoring": "anomaly",
    "anomaly.selection": "anomaly",
    "anomaly.staleness": "anomaly",
    "data.sets": "data",
    "data.windowing": "data",
    "evaluate.choosing": "evaluate",
    "evaluate.linear": "evaluate",
    "evaluate.memorizing": "evaluate",
    "evaluate.neighbors": "evaluate",
    "evaluate.resampling": "evaluate",
    "evaluate.samples": "evaluate",
    "metrics.matching": "metrics",
    "metrics.modes": "metrics",
    "metrics.support": "metrics",
    "models._autoencoder_nets": "models.autoencoder",
    "models._boltzmann_annealing": "models.boltzmann",
    "models._denoisers": "models.diffusion",
    "models._encoders": "models.simclr",
    "models._fabia_spike_slab": "models.fabia",
    "models._factor_em": "models.factor_analysis",
    "models._gan_nets": "models.gan",
    "models._gaussians": "models.hmm",
    "models._gmm_algorithm": "models.gmm",
    "models._gmm_priors": "models.gmm",
    "models._hmm_algorithm": "models.hmm",
    "models._hmm_emissions": "models.hmm",
    "models._ica_updates": "models.ica",
    "models._kernel_pca_kernels": "models.kernel_pca",
    "models._markov_sequences": "models.hmm",
    "models._max_entropy_dual": "models.max_entropy",
    "models._max_entropy_quadrature": "models.max_entropy",
    "models._pca_summary": "models.pca",
    "models._rbm_units": "models.rbm",
    "models._sphering": "models.ica",
    "models._standard_units": "models.diffusion",
    "models._tsne_affinities": "models.tsne",
    "models._vae_codes": "models.vae",
    "models._vae_nets": "models.vae",
    "objectives.invariance": "objectives",
    "per_example.measures": "per_example",
    "stats.intervals": "stats",
    "stats.pairs": "stats",
    "stats.simulation": "stats",
    "train.protocol": "",
}


def name_of(kind: type) -> str:
    """Such as "fnunsup.models.vae.Params". A class that no public module offers has no path, as in "fnunsup._Carry"."""
    if not _is_ours(kind.__module__):
        return f"{kind.__module__}.{kind.__name__}"
    return next((name for name, own in _public().items() if own is kind), f"{_PACKAGE}.{kind.__name__}")


def find(name: str, fields: tuple[str, ...]) -> type[tuple[Any, ...]]:
    """The class of this name, or else a stand-in with the same fields. A file never chooses what is imported."""
    module, _, last = name.rpartition(".")
    known: Any
    if not _is_ours(module):
        known = getattr(sys.modules.get(module), "__dict__", {}).get(last)
    elif getattr(known := _public().get(name), "_fields", None) != fields:
        known = _anywhere().get((last, fields))
    return known if _is_named_tuple(known) and known._fields == fields else _stand_in(module, last, fields)


def migrated(module: str, name: str) -> str:
    """The name of a class that format 1 stored under `module`."""
    if _is_ours(module) and (public := _FORMAT_1.get(module.partition(".")[2])) is not None:
        module = f"{_PACKAGE}.{public}".rstrip(".")
    return f"{module}.{name}"


@functools.cache
def _public() -> dict[str, Any]:
    """Every public name of a class. The one to store comes first: one in `__all__`, and then the shortest."""
    offers = [
        (not hasattr(module, "__all__"), len(name), name, value)
        for module, name, value in _members(sys.modules[_PACKAGE], _PACKAGE)
        if _is_named_tuple(value)
    ]
    return {name: value for _, _, name, value in sorted(offers)}


def _members(module: ModuleType, path: str) -> Iterator[tuple[ModuleType, str, Any]]:
    """Those of a public module, and of the modules in its `__all__`."""
    listed = getattr(module, "__all__", None)
    for name in list(vars(module)) if listed is None else listed:
        if not name.startswith("_") and name not in _WITHOUT_DATA:
            yield module, f"{path}.{name}", (value := getattr(module, name))
            if listed and inspect.ismodule(value):
                yield from _members(value, f"{path}.{name}")


@functools.cache
def _anywhere() -> dict[tuple[str, tuple[str, ...]], Any]:
    """The classes in all files of the library, by their own name and fields."""
    _public()  # which imports those files
    return {
        (value.__name__, value._fields): value
        for name, module in sys.modules.copy().items()
        if _is_ours(name)
        for value in list(vars(module).values())
        if _is_named_tuple(value)
    }


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields")


@functools.lru_cache(maxsize=1024)
def _stand_in(module: str, name: str, fields: tuple[str, ...]) -> type[tuple[Any, ...]]:
    kind = collections.namedtuple("StandIn", fields, rename=True, module=module)  # type: ignore[misc]
    kind.__name__ = kind.__qualname__ = name
    return kind
