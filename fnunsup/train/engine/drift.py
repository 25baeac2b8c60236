"""Notice when Python state comes to change what a step does: a counter, or a variable that a callback sets."""

from collections.abc import Callable

from fnunsup.train.backends import hints, turns
from fnunsup.train.engine import purity
from fnunsup.train.engine.cohort import Cohort


class Guard:
    """For one cohort. A traced step goes on as Python, and a call that resumes or has more runs to train is ended."""

    def __init__(self, cohort: Cohort, probe: Callable[[], purity.Probe], *, counts: bool, last: bool) -> None:
        """The step `counts` if it changes Python state itself. After the `last` cohort, no other would be misled."""
        self._cohort, self._resumed, self._last = cohort, cohort.steps > 0, last
        matters = (cohort.traced or self._resumed or not last) and not cohort.done
        with turns.exclusive():
            self._probe = probe() if matters and (counts or cohort.options.callback) else None

    def after_callback(self) -> None:
        if self._cohort.traced and (names := self._drift()):
            hints.say_once(f"`callback` sets {names[:4]}, which a trace would freeze; the step runs uncompiled")
            self._cohort.run_as_python()
            self._check(names, ended=False)

    def before_save(self) -> None:
        self._check(self._drift() if self._resumed else [], ended=False)

    def at_end(self) -> None:
        self._check(self._drift() if not self._last else [], ended=True)

    def _check(self, names: list[str], *, ended: bool) -> None:
        if names and self._resumed:
            raise purity.refusal(names, "the `checkpoint` from which this call resumed did not hold it")
        if names and ended:
            raise purity.refusal(names, purity.SHARED)

    def _drift(self) -> list[str]:
        with turns.exclusive():
            return self._probe.drift() if self._probe else []
