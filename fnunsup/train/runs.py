"""The results of `fit` and `sweep`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import torch
from torch import Tensor

from fnunsup import stats
from fnunsup._describe import describe
from fnunsup.train.configs import Config, same
from fnunsup.train.protocol import Info, State
from fnunsup.train.stopping import check_metric, sign
from fnunsup.tree import Tree

if TYPE_CHECKING:
    from pandas import DataFrame

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One trained model. `status` is "finished", "converged" or "diverged".

    `history` has each training metric at every step taken, and `evals` each held-out metric at
    `eval_steps`. A diverged run holds its last finite state.
    """

    state: State
    best_params: Tree
    history: Info
    evals: Info
    status: str
    config: Config
    record: dict[str, Any]

    @property
    def params(self) -> Tree:
        return self.state.params

    @property
    def metrics(self) -> list[str]:
        return [*self.history, *self.evals]

    @property
    def eval_steps(self) -> Tensor:
        """The number of steps taken at each entry of `evals`."""
        return self._reading_steps()[: min(map(len, self.evals.values()), default=0)]

    def curve(self, metric: str) -> tuple[Tensor, Tensor]:
        """The steps at which `metric` was read, and the readings.

        A training metric is read as its mean over the last `every` steps.
        """
        check_metric("metric", metric, self.metrics)
        if metric in self.evals:
            return self.eval_steps, self.evals[metric]
        values, every, steps = self.history[metric].double(), self.record["every"], self._reading_steps()
        whole = len(values) // every
        means = torch.cat([values[: whole * every].view(whole, every).mean(1), values[-every:].mean(0, keepdim=True)])
        return steps, means[: len(steps)]

    def final(self, metric: str) -> float:
        """The last reading of `metric`, or NaN if the run diverged."""
        readings = self.curve(metric)[1]
        return math.nan if self.status == "diverged" else float(readings[-1])

    def _reading_steps(self) -> Tensor:
        taken, every = self.record["steps_taken"], self.record["every"]
        return torch.arange(every, taken + every, every).clamp(max=taken)

    def __repr__(self) -> str:
        finals = "".join(f", {name}={self.final(name):.5g}" for name in self.metrics if self.status != "diverged")
        return f"Run({self.config}, {self.status} after {self.record['steps_taken']} steps{finals})"


# The name of a metric, or a function that scores a run.
Metric: TypeAlias = str | Callable[[Run], float | Tensor]


class Runs(Sequence[Run]):
    """The runs of a sweep: by static values, then grid values, then seed."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = list(runs)

    def __len__(self) -> int:
        return len(self._runs)

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> "Runs": ...
    def __getitem__(self, index: int | slice) -> "Run | Runs":
        return Runs(self._runs[index]) if isinstance(index, slice) else self._runs[index]

    def __repr__(self) -> str:
        failures = sum(run.status == "diverged" for run in self)
        return f"Runs({len(self)} runs, {len(self.by_setting())} settings, {failures} diverged)"

    def select(self, **config: Any) -> "Runs":
        """The runs with these config values."""
        chosen = self._runs
        for name, value in config.items():
            if not any(name in run.config for run in self):
                raise ValueError(f"no run has {name!r} in its config; the names are {self._names()}")
            values = [run.config.get(name) for run in chosen]
            chosen = [run for run, own in zip(chosen, values, strict=True) if same(own, value)]
            if not chosen:
                raise ValueError(
                    f"no run has {name}={value!r}; the values are {list(dict.fromkeys(map(label, values)))}"
                )
        return Runs(chosen)

    def by_setting(self) -> list[tuple[Config, "Runs"]]:
        """Each config without its seed, and the runs that have it."""
        groups: list[tuple[Config, list[Run]]] = []
        for run in self:
            setting = {name: value for name, value in run.config.items() if name != "seed"}
            for other, members in reversed(groups):
                if setting.keys() == other.keys() and all(same(setting[name], other[name]) for name in setting):
                    members.append(run)
                    break
            else:
                groups.append((setting, [run]))
        return [(setting, Runs(members)) for setting, members in groups]

    def map(self, fn: Callable[[Run], T]) -> list[T]:
        """`fn` of every run, in order."""
        return [fn(run) for run in self]

    def scores(self, metric: Metric) -> list[float]:
        """Each run's final `metric`, with NaN for a run that diverged."""
        if callable(metric):
            return self.map(lambda run: math.nan if run.status == "diverged" else float(metric(run)))
        return self.map(lambda run: run.final(metric))

    def best(self, metric: Metric, mode: str) -> Run:
        """The run with the lowest ("min") or highest ("max") final `metric`, among those that did not fail."""
        costs = {i: sign(mode) * score for i, score in enumerate(self.scores(metric)) if math.isfinite(score)}
        if not costs:
            raise ValueError(f"all {len(self)} runs diverged, so none is best")
        return self[min(costs, key=costs.__getitem__)]

    def summary(self, metric: Metric, *, level: float = 0.95) -> "DataFrame":
        """A row for each setting: the mean of `metric` over seeds, its t interval, and the runs and failures.

        `runs` counts every run. The `failures` among them are left out of the mean.
        """
        rows = []
        for setting, runs in self.by_setting():
            scores = [score for score in runs.scores(metric) if math.isfinite(score)]
            columns = dict(zip(("mean", "low", "high"), stats.mean(scores, level=level), strict=True))
            rows.append((setting, {**columns, "runs": len(runs), "failures": len(runs) - len(scores)}))
        return table(rows)

    def to_frame(self) -> "DataFrame":
        """A row for each run: its config, status, steps taken and final metrics."""
        return table(
            (
                run.config,
                {"status": run.status, "steps": run.record["steps_taken"], **{m: run.final(m) for m in run.metrics}},
            )
            for run in self
        )

    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for run in self for name in run.config))


def table(rows: Iterable[tuple[Config, dict[str, Any]]]) -> "DataFrame":
    """Config columns, then measured ones. A measured column with a config's name gets a trailing underscore."""
    import pandas

    return pandas.DataFrame(
        {name: label(value) for name, value in config.items()}
        | {f"{name}_" if name in config else name: value for name, value in measured.items()}
        for config, measured in rows
    )


def label(value: Any) -> Any:
    """A config value as a table cell: numbers and text as they are, anything else as short text."""
    if isinstance(value, int | float | str):
        return value
    return str(value.tolist()) if hasattr(value, "tolist") else describe(value)
