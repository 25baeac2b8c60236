"""What the seeds of one setting came to. Every summary, comparison, table and figure of final scores starts here."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fnunsup import stats
from fnunsup.train.engine.configs import Config
from fnunsup.train.results.run import Run


class Outcome(NamedTuple):
    setting: Config
    runs: Sequence[Run]
    scores: list[float]  # for each run; NaN for one that failed or was pruned

    @property
    def pruned(self) -> list[int]:
        return pruned_steps(self.runs)

    @property
    def failures(self) -> int:
        return sum(not math.isfinite(score) for score in self.scores) - len(self.pruned)

    @property
    def usable(self) -> list[float]:
        """The finite scores. There are none if any seed was pruned, since those that are left are the lucky ones."""
        return [] if self.pruned else [score for score in self.scores if math.isfinite(score)]

    @property
    def by_seed(self) -> dict[int, float]:
        if not all("seed" in run.config for run in self.runs):
            raise ValueError(f"runs are paired by seed, but one of those of {self.setting} has no 'seed' in its config")
        return {run.config["seed"]: score for run, score in zip(self.runs, self.scores, strict=True)}

    @property
    def note(self) -> str:
        """Why scores are lacking, such as "pruned at 90" or "1 of 3 diverged"."""
        lacking = [run.status for run, x in zip(self.runs, self.scores, strict=True) if not math.isfinite(x)]
        reasons = Counter("not finite" if status in ("finished", "converged") else status for status in lacking)
        return ", ".join(
            ("" if count == len(self.runs) else f"{count} of {len(self.runs)} ")
            + (pruned_text(self.pruned) if reason == "pruned" else reason)
            for reason, count in reasons.items()
        )

    def rank(self, sign: int) -> tuple[int, float]:
        """Lowest for the best: whole settings by their mean, then those with failures, then pruned ones by step."""
        if self.usable:
            return int(self.failures > 0), sign * stats.mean(self.usable).value
        return (2, -min(self.pruned)) if self.pruned else (3, 0)


def pruned_steps(runs: Sequence[Run]) -> list[int]:
    """The step at which each pruned run ended."""
    return [run.record["steps_taken"] for run in runs if run.status == "pruned"]


def pruned_text(steps: Sequence[int]) -> str:
    return f"pruned at {min(steps)}" + (f" to {max(steps)}" if max(steps) > min(steps) else "")
