"""The results of `sweep`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

from torch import Tensor

from fnunsup import _checks, stats
from fnunsup.train.engine.configs import Config
from fnunsup.train.results.comparisons import Contrast, contrasts
from fnunsup.train.results.labels import Labels
from fnunsup.train.results.outcomes import Outcome, pruned_steps
from fnunsup.train.results.pooling import check_alike
from fnunsup.train.results.run import Run
from fnunsup.train.results.table import Scored, table
from fnunsup.train.stopping import check_metric, sign

if TYPE_CHECKING:
    from pandas import DataFrame

T = TypeVar("T")

# The name of a metric, or a function that scores a run.
Metric: TypeAlias = str | Callable[[Run], float | Tensor]
Metrics: TypeAlias = Metric | Iterable[Metric] | Mapping[Any, str | None]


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
        pruned = f", {len(steps)} pruned" if (steps := pruned_steps(self)) else ""
        return f"Runs({runs}, {settings}, {failures} diverged{pruned})"

    def _repr_html_(self) -> str:
        """For notebooks: `to_frame`, with the middle of a large one left out."""
        import pandas

        with pandas.option_context("display.max_colwidth", 80):
            html = self.to_frame().to_html(max_rows=20, max_cols=20, notebook=True, float_format="{:.5g}".format)
        # The classes keep MathJax from reading a label between dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{self!r}</p>{html}</div>'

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
            having = [run for run in chosen if name in run.config]
            if not having:
                names = list(dict.fromkeys(name for run in chosen for name in run.config))
                raise ValueError(f"no run has {name!r} in its config; the names are {names}")
            chosen = [run for run in having if self.labels.matches(name, run.config[name], value)]
            if not chosen:
                cells = list(dict.fromkeys(self.labels.short(name, run.config[name]) for run in having))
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
        """Each run's final `metric`, with NaN for a run that diverged, was pruned or is unfinished."""
        score = metric if callable(metric) else lambda run: run.final(metric)
        if isinstance(metric, str):
            self._check_known(metric)
        cut_short = "diverged", "pruned", "unfinished"
        return self.map(lambda run: math.nan if run.status in cut_short else float(score(run)))

    def best(self, metric: Metric, mode: str) -> Run:
        """The run with the lowest ("min") or highest ("max") `metric`, among those that neither failed nor were pruned.

        That is the final value, or with `keep_best` the one that describes a run's `best_params`.
        """
        factor = sign(mode)
        if isinstance(metric, str):
            self._check_known(metric)
        scores = self.scores(metric if callable(metric) else lambda run: run.kept(metric))
        costs = {i: factor * score for i, score in enumerate(scores) if math.isfinite(score)}
        if not costs:
            raise ValueError(f"all {len(self)} runs diverged, were pruned or have no finite score, so none is best")
        return self[min(costs, key=costs.__getitem__)]

    def best_settings(self, metric: Metric, mode: str, n: int = 1) -> list[Config]:
        """The `n` settings with the best mean final `metric`, best first, as a list for `grid` or `static`.

        Pruned settings are left out, so there may be fewer. Those with a failed seed come after those with none.

        Args:
            metric: The name of a metric, or a function that scores a run.
            mode: Whether "min" or "max" is better.
            n: The most settings to give.
        """
        factor, n = sign(mode), _checks.count("n", n)
        ranked = sorted((own for own in outcomes(self, metric) if own.usable), key=lambda own: own.rank(factor))
        if not ranked:
            raise ValueError("every setting was pruned or has no finite score, so none is best")
        return [outcome.setting for outcome in ranked[:n]]

    def summary(self, metric: Metric, *, statistic: str = "mean", level: float = 0.95) -> "DataFrame":
        """A row for each setting: the "mean", "median" or "iqm" of `metric` over seeds, and its interval.

        `runs` counts every run. The `failures` among them, which diverged or have no finite score, are left out.
        If runs were pruned, `pruned` counts them and `pruned_at` is the first step at which one was. Such a setting
        has no statistic, even if some of its seeds went on.

        Args:
            metric: The name of a metric, or a function that scores a run.
            statistic: "mean", "median" or "iqm", the interquartile mean.
            level: The confidence level of the interval.
        """
        rows, any_pruned = [], bool(pruned_steps(self))
        for outcome in outcomes(self, metric):
            value, low, high = stats.estimate(outcome.usable, statistic, level=level)
            row = {statistic: value, "low": low, "high": high, "runs": len(outcome.runs), "failures": outcome.failures}
            if any_pruned:
                row |= {"pruned": len(outcome.pruned), "pruned_at": min(outcome.pruned, default=math.nan)}
            rows.append((outcome.setting, row))
        return self.labels.table(rows)

    def compare(
        self, metric: Metric, mode: str, *, baseline: "Config | Runs | None" = None, level: float = 0.95
    ) -> "DataFrame":
        """A row for each comparison of two settings, paired by seed, with the columns of `stats.Comparison`.

        All the intervals of the difference hold together at `level`, and the p-values are corrected alike.
        Settings with a pruned run are left out.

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

    @overload
    def table(
        self, metrics: Metrics, mode: str | None = None, *, format: Literal["dataframe"], **options: Any
    ) -> "DataFrame": ...
    @overload
    def table(self, metrics: Metrics, mode: str | None = None, **options: Any) -> str: ...
    def table(  # type: ignore[misc]
        self,
        metrics: Metrics,
        mode: str | None = None,
        *,
        pivot: str | None = None,
        format: str = "markdown",
        bold: str = "column",
        top: int | None = None,
        level: float = 0.95,
        decimals: int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> "str | DataFrame":
        """A row for each setting, with each final metric as its mean over seeds ± the half-width of its t interval.

        Bold marks the best mean, and each that `compare` with the best as `baseline` cannot tell from it: a paired
        t test, with Bonferroni's correction. A setting with a failed or pruned run says so, and is never bold.

        Args:
            metrics: A metric, a list of them, or a dict from each to its mode. A metric is a name or a function.
            mode: Whether "min" or "max" is better, for metrics that have no mode of their own. With none, none is bold.
            pivot: A name in the settings, whose values become columns.
            format: "markdown", "latex" for the booktabs package, or "dataframe". The cells of a DataFrame are text
                with a `.value`, `.half_width` and `.bold`, and `stats.to_markdown` and `to_latex` keep them bold.
            bold: With `pivot`, whether the best is that of each "column", each "row" or the whole "table".
            top: Show only this many rows, best first by the first metric.
            level: The confidence level of the intervals and the test.
            decimals: By default, each metric has those that give a typical half-width two digits.
            headers: What to call metrics and names in the header, such as {"val/elbo": "ELBO"}.

        >>> import fnunsup as fu
        >>> def make(lr):
        ...     loss = lambda params, key, batch: ((batch - params).square(), {})
        ...     return fu.descend(loss, lambda key, data: fu.random.normal(key, ()), fu.optim.sgd(lr))
        >>> x = fu.random.normal(fu.random.key(0), 10) + 5
        >>> runs = fu.sweep(make, x, grid={"lr": [0.02, 0.1]}, seeds=5, steps=10, progress=False)
        >>> print(runs.table("loss", "min"), end="")
        |   lr |            loss |
        | ---: | --------------: |
        | 0.02 |    16.38 ± 6.42 |
        |  0.1 | **1.14 ± 0.24** |
        """
        _checks.choice("format", format, ("markdown", "latex", "dataframe"))
        _checks.choice("bold", bold, ("column", "row", "table"))
        groups = self.by_setting()
        settings = [setting for setting, _ in groups]
        if not settings:
            raise ValueError("there are no runs to make a table of")
        if pivot is not None:
            check_axis("pivot", pivot, settings)
        scored = [self._scored(groups, metric, own) for metric, own in _modes(metrics, mode)]
        if top is not None and _checks.count("top", top) and scored[0].mode is None:
            raise ValueError(f"`top` ranks by {scored[0].name!r}, so say whether 'min' or 'max' is better in `mode`")
        known = [*(metric.name for metric in scored), *dict.fromkeys(name for setting in settings for name in setting)]
        for name in headers or {}:
            _checks.choice("headers", name, known)
        frame = table(
            scored,
            settings,
            self.labels,
            pivot=pivot,
            bold=bold,
            top=top,
            level=level,
            decimals=None if decimals is None else _checks.count("decimals", decimals, 0),
            headers=headers or {},
        )
        if format == "dataframe":
            return frame
        return (stats.to_latex if format == "latex" else stats.to_markdown)(frame, digits=15)  # settings are short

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

    def _scored(self, groups: list[tuple[Config, "Runs"]], metric: Metric, mode: str | None) -> Scored:
        """Methods in one table may have different metrics, so a name need only be known to some settings."""
        if isinstance(metric, str) and (known := dict.fromkeys(name for run in self for name in run.metrics)):
            check_metric("metrics", metric, known)
            groups = [(setting, runs) for setting, runs in groups if all(_may_have(run, metric) for run in runs)]
        return Scored(name_of(metric), mode, [Outcome(setting, runs, runs.scores(metric)) for setting, runs in groups])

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
        return contrasts(outcomes(runs, metric), None, (), runs.labels)
    if isinstance(baseline, Mapping) and "seed" not in baseline:
        controls, free = runs.select(**baseline), list(baseline)
    elif isinstance(baseline, Runs):
        controls, free = baseline, []
    else:
        raise TypeError(f"`baseline` must be a setting, such as {{'beta': 1}}, or other Runs, not {baseline!r}")
    taken = set(controls)
    others = outcomes(Runs(run for run in runs if run not in taken), metric)
    return contrasts(others, outcomes(controls, metric), free, controls.labels)


def outcomes(runs: Runs, metric: Metric) -> list[Outcome]:
    return [Outcome(setting, group, group.scores(metric)) for setting, group in runs.by_setting()]


def name_of(metric: Metric) -> str:
    name = metric if isinstance(metric, str) else getattr(metric, "__name__", "score")
    return "score" if name == "<lambda>" else name


def check_axis(argument: str, name: str, settings: Sequence[Config]) -> None:
    if not settings or not all(isinstance(name, str) and name in setting for setting in settings):
        names = list(dict.fromkeys(name for setting in settings for name in setting))
        raise ValueError(f"`{argument}` must name a hyperparameter of every run, not {name!r}; the names are {names}")


def _modes(metrics: Metrics, mode: str | None) -> list[tuple[Metric, str | None]]:
    listed = [metrics] if isinstance(metrics, str) or not isinstance(metrics, Iterable) else list(metrics)
    if not listed or not all(isinstance(metric, str) or callable(metric) for metric in listed):
        raise TypeError(f"`metrics` must be names or functions of a run, as in {{'val/loss': 'min'}}, not {metrics!r}")
    modes = [(metric, (metrics[metric] if isinstance(metrics, Mapping) else None) or mode) for metric in listed]
    for own in (own for _, own in modes if own is not None):
        sign(own)
    return modes


def _may_have(run: Run, metric: str) -> bool:
    return metric in run.metrics or not run.metrics  # a run whose first step raised has none
