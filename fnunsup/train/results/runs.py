"""The results of `sweep`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

from torch import Tensor

from fnunsup import stats
from fnunsup.train.engine.configs import Config
from fnunsup.train.results.comparisons import Contrast, Side, contrasts
from fnunsup.train.results.labels import Labels, matches
from fnunsup.train.results.pooling import check_alike
from fnunsup.train.results.run import Run
from fnunsup.train.stopping import check_metric, sign

if TYPE_CHECKING:
    from pandas import DataFrame

T = TypeVar("T")

# The name of a metric, or a function that scores a run.
Metric: TypeAlias = str | Callable[[Run], float | Tensor]


class Runs(Sequence[Run]):
    """The runs of a sweep: by static values, then grid values, then seed."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = list(runs)
        self._labels: Labels | None = None

    def __len__(self) -> int:
        return len(self._runs)

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> "Runs": ...
    def __getitem__(self, index: int | slice) -> "Run | Runs":
        return self._subset(self._runs[index]) if isinstance(index, slice) else self._runs[index]

    def __repr__(self) -> str:
        failures = sum(run.status == "diverged" for run in self)
        counts = (len(self), "run"), (len(self._settings()), "setting")
        runs, settings = (f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)
        return f"Runs({runs}, {settings}, {failures} diverged)"

    def _repr_html_(self) -> str:
        """For notebooks: `to_frame`, with the middle of a large one left out."""
        import pandas

        with pandas.option_context("display.max_colwidth", 80):
            table = self.to_frame().to_html(max_rows=20, max_cols=20, notebook=True, float_format="{:.5g}".format)
        # The classes keep MathJax from reading a label between dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{self!r}</p>{table}</div>'

    @property
    def labels(self) -> Labels:
        """How tables and figures name config values. A selection keeps the labels of the whole.

        Different values with one name are numbered, as in "<lambda> #1".
        """
        self._labels = self._labels or Labels(run.config for run in self)
        return self._labels

    def select(self, /, **config: Any) -> "Runs":
        """The runs with these config values. A value may also be given by its label in a table."""
        chosen = self._runs
        for name, value in config.items():
            having = [(run, self.labels.of(name, run.config[name])) for run in chosen if name in run.config]
            if not having:
                names = list(dict.fromkeys(name for run in chosen for name in run.config))
                raise ValueError(f"no run has {name!r} in its config; the names are {names}")
            chosen = [run for run, cell in having if matches(run.config[name], cell, value)]
            if not chosen:
                cells = list(dict.fromkeys(cell for _, cell in having))
                raise ValueError(f"no run has {name}={value!r}; the values are {cells}")
        return self._subset(chosen)

    def by_setting(self) -> list[tuple[Config, "Runs"]]:
        """Each config without its seed, and the runs that have it. A repeated seed or unlike runs are refused."""
        settings = self._settings()
        for setting, runs in settings:
            seeds = Counter(run.config["seed"] for run in runs if "seed" in run.config)
            if repeated := [seed for seed, count in seeds.items() if count > 1]:
                raise ValueError(
                    f"the runs of {setting} repeat the seed {repeated[0]}, which would count as independent evidence; "
                    "join only sweeps with other `seeds`, or to compare two sweeps pass one as `baseline`"
                )
            check_alike(setting, runs)
        return settings

    def map(self, fn: Callable[[Run], T]) -> list[T]:
        """`fn` of every run, in order."""
        return [fn(run) for run in self]

    def scores(self, metric: Metric) -> list[float]:
        """Each run's final `metric`, with NaN for a run that diverged or is unfinished."""
        score = metric if callable(metric) else lambda run: run.final(metric)
        if isinstance(metric, str):
            self._check_known(metric)
        return self.map(lambda run: math.nan if run.status in ("diverged", "unfinished") else float(score(run)))

    def best(self, metric: Metric, mode: str) -> Run:
        """The run with the lowest ("min") or highest ("max") `metric`, among those that did not fail.

        That is the final value, or with `keep_best` the one that describes a run's `best_params`.
        """
        factor = sign(mode)
        if isinstance(metric, str):
            self._check_known(metric)
        scores = self.scores(metric if callable(metric) else lambda run: run.kept(metric))
        costs = {i: factor * score for i, score in enumerate(scores) if math.isfinite(score)}
        if not costs:
            raise ValueError(f"all {len(self)} runs diverged or have no finite score, so none is best")
        return self[min(costs, key=costs.__getitem__)]

    def summary(self, metric: Metric, *, statistic: str = "mean", level: float = 0.95) -> "DataFrame":
        """A row for each setting: the "mean", "median" or "iqm" of `metric` over seeds, and its interval.

        `runs` counts every run. The `failures` among them, which diverged or have no finite score, are left out.

        Args:
            metric: The name of a metric, or a function that scores a run.
            statistic: "mean", "median" or "iqm", the interquartile mean.
            level: The confidence level of the interval.
        """
        rows = []
        for setting, runs in self.by_setting():
            scores = [score for score in runs.scores(metric) if math.isfinite(score)]
            value, low, high = stats.estimate(scores, statistic, level=level)
            counts = {"runs": len(runs), "failures": len(runs) - len(scores)}
            rows.append((setting, {statistic: value, "low": low, "high": high, **counts}))
        return self.labels.table(rows)

    def compare(
        self, metric: Metric, mode: str, *, baseline: "Config | Runs | None" = None, level: float = 0.95
    ) -> "DataFrame":
        """A row for each comparison of two settings, paired by seed, with the columns of `stats.Comparison`.

        All the intervals of the difference hold together at `level`, and the p-values are corrected alike.

        Args:
            metric: The name of a metric, or a function that scores a run.
            mode: Whether "min" or "max" is better.
            baseline: Config values, such as {"beta": 1}: each other setting meets the one that has those
                values and is otherwise like it. Or the runs of another sweep. By default all pairs meet.
            level: The confidence level.
        """
        family = paired_scores(self, metric, baseline)
        results = [stats.paired(c.scores, c.baseline, mode, level=level, comparisons=len(family)) for c in family]
        return self.labels.table(
            (c.setting, {"versus": c.versus, **result._asdict()}) for c, result in zip(family, results, strict=True)
        )

    def to_frame(self) -> "DataFrame":
        """A row for each run: its config, status, steps taken, final metrics, and any run's `failure`."""
        failed = any(run.failure for run in self)

        def measured(run: Run) -> dict[str, Any]:
            own = {"status": run.status, "steps": run.record["steps_taken"]}
            last = {"failure": str(run.failure or "")} if failed else {}
            return own | {f"{name}_" if name in own | last else name: run.final(name) for name in run.metrics} | last

        return self.labels.table((run.config, measured(run)) for run in self)

    def _check_known(self, metric: str) -> None:
        """An unknown name is an error, even if no run is read. A run whose first step raised has no metrics."""
        if first := next((run for run in self if run.metrics or run.status != "diverged"), None):
            check_metric("metric", metric, first.metrics)

    def _settings(self) -> list[tuple[Config, "Runs"]]:
        groups: dict[frozenset[Any], tuple[Config, list[Run]]] = {}
        for run in self:
            setting = {name: value for name, value in run.config.items() if name != "seed"}
            groups.setdefault(frozenset(self.labels.cells(setting).items()), (setting, []))[1].append(run)
        return [(setting, self._subset(members)) for setting, members in groups.values()]

    def _subset(self, runs: Iterable[Run]) -> "Runs":
        subset = Runs(runs)
        subset._labels = self.labels
        return subset


def paired_scores(runs: Runs, metric: Metric, baseline: Config | Runs | None) -> list[Contrast]:
    """The comparisons that `Runs.compare` describes."""
    if baseline is None:
        return contrasts(_sides(runs, metric), None, (), runs.labels)
    if isinstance(baseline, Mapping) and "seed" not in baseline:
        controls, free = runs.select(**baseline), list(baseline)
    elif isinstance(baseline, Runs):
        controls, free = baseline, []
    else:
        raise TypeError(f"`baseline` must be a setting, such as {{'beta': 1}}, or other Runs, not {baseline!r}")
    taken = set(controls)
    others = _sides(Runs(run for run in runs if run not in taken), metric)
    return contrasts(others, _sides(controls, metric), free, controls.labels)


def _sides(runs: Runs, metric: Metric) -> list[Side]:
    sides = []
    for setting, group in runs.by_setting():
        if not all("seed" in run.config for run in group):
            raise ValueError(f"runs are paired by seed, but one of those of {setting} has no 'seed' in its config")
        sides.append(Side(setting, dict(zip((run.config["seed"] for run in group), group.scores(metric), strict=True))))
    return sides
