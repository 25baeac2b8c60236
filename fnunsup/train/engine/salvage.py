"""The runs that an exception carries."""

from collections.abc import Callable
from typing import Any

from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
from fnunsup.train.storage import files, saving


class Salvage:
    """An exception that leaves this context gets `.runs`: those that `so_far` gives."""

    def __init__(self) -> None:
        self.so_far: Callable[[], list[Run]] = list

    def __enter__(self) -> "Salvage":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            return
        runs = vars(error)["runs"] = _Carried(self.so_far())
        if runs:
            ended = sum(run.status != "unfinished" for run in runs)
            error.add_note(
                f"This exception's `.runs` holds the runs so far: {ended} ended and {len(runs) - ended} unfinished. "
                "Catch it, or in an interactive session take sys.last_value.runs."
            )


class _Carried(Runs):
    """An exception may be pickled on its way out of a worker. Its runs go as `save` writes them, lambdas too."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (files.to_bytes("runs", saving.as_stored(self)),)


def _unpickled(data: bytes) -> Runs:
    return Runs(Run(**run) for run in files.from_bytes(data, "the runs of an exception")[1])
