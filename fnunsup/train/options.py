"""The options of `fit` and `sweep`, checked."""

from dataclasses import dataclass

from fnunsup import _checks
from fnunsup.train.stopping import Plateau, sign


@dataclass(frozen=True)
class Options:
    steps: int
    batch_size: int | None = None
    every: int | None = None
    keep_best: tuple[str, str] | None = None
    stop: Plateau | None = None
    compile: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        _checks.count("steps", self.steps)
        for name in ("batch_size", "every"):
            if getattr(self, name) is not None:
                _checks.count(name, getattr(self, name))
        if self.keep_best is not None:
            if not isinstance(self.keep_best, tuple | list) or len(self.keep_best) != 2:
                raise TypeError(
                    f"`keep_best` must be (metric, mode), as in ('val/loss', 'min'), not {self.keep_best!r}"
                )
            sign(self.keep_best[1])
        if self.stop is not None and not isinstance(self.stop, Plateau):
            raise TypeError(f"`stop` must come from fu.plateau, not be {self.stop!r}")

    @property
    def interval(self) -> int:
        """Steps between readings. The default does not depend on `steps`, so a longer run extends a shorter one."""
        return self.every or (1 if self.batch_size is None else 100)
