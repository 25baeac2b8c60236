"""Unsupervised, self-supervised and generative learning as pure functions on torch.func."""

import importlib
from typing import TYPE_CHECKING, Any

from fnunsup import data, nn, objectives, optim, random, search, stats, tree
from fnunsup.train.accumulation import accumulated
from fnunsup.train.api import fit, sweep
from fnunsup.train.backends.hints import PerformanceWarning
from fnunsup.train.composition import alternate, map_params, repeat
from fnunsup.train.descent import descend, mean_gradient
from fnunsup.train.distributed.group import RankError, rank
from fnunsup.train.engine.step import unroll
from fnunsup.train.expectation import em
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
from fnunsup.train.stopping import halving, plateau
from fnunsup.train.storage.saving import load, save
from fnunsup.version import __version__

if TYPE_CHECKING:
    from fnunsup import anomaly, callbacks, evaluate, metrics, models, per_example, plot, testing

__all__ = [
    "Algorithm",
    "Info",
    "PerformanceWarning",
    "RankError",
    "Run",
    "Runs",
    "State",
    "__version__",
    "accumulated",
    "alternate",
    "anomaly",
    "callbacks",
    "data",
    "descend",
    "em",
    "evaluate",
    "fit",
    "halving",
    "load",
    "map_params",
    "mean_gradient",
    "metrics",
    "models",
    "nn",
    "objectives",
    "optim",
    "per_example",
    "plateau",
    "plot",
    "random",
    "rank",
    "repeat",
    "save",
    "search",
    "stats",
    "sweep",
    "testing",
    "tree",
    "unroll",
]


def __getattr__(name: str) -> Any:
    """The larger parts are imported when they are first used."""
    if name not in __all__:
        raise AttributeError(f"module 'fnunsup' has no attribute {name!r}")
    return importlib.import_module(f"fnunsup.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
