"""The options of `fit` and `sweep`, checked."""

import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch

from fnunsup import _checks
from fnunsup._describe import describe
from fnunsup.train.engine import python_state
from fnunsup.train.stopping import Halving, Plateau, Stop, sign

Callback: TypeAlias = Callable[[dict[str, Any], int, dict[str, float]], object]


def check_device(name: str, device: torch.device | str) -> None:
    if str(device).partition(":")[0] == "mps":
        raise ValueError(
            f"`{name}` asks for training on 'mps', but Apple's GPUs have no float64, which every step uses; "
            "pass device='cpu'"
        )


@dataclass(frozen=True, kw_only=True)
class Options:
    steps: int
    batch_size: int | None = None
    every: int | None = None
    keep_best: tuple[str, str] | None = None
    stop: Stop | None = None
    checkpoint: str | PathLike[str] | None = None
    save_every: int | None = None
    callback: Callback | None = None
    compile: bool = False
    progress: bool | Literal["delayed"] = True
    device: torch.device | str | None = None
    distribute: str | None = None
    timeout: float = 600
    workers: int | None = None

    def __post_init__(self) -> None:
        _checks.count("steps", self.steps)
        for name in ("batch_size", "every", "save_every"):
            if getattr(self, name) is not None:
                _checks.count(name, getattr(self, name))
        if self.keep_best is not None:
            if not isinstance(self.keep_best, tuple | list) or len(self.keep_best) != 2:
                raise TypeError(
                    f"`keep_best` must be (metric, mode), as in ('val/loss', 'min'), not {self.keep_best!r}"
                )
            sign(self.keep_best[1])
        if self.workers is not None:
            _checks.count("workers", self.workers, 0)
        if not (isinstance(self.stop, Plateau | Halving | None) or _takes_three(self.stop)):
            raise TypeError(
                "`stop` must come from fu.plateau(...) or fu.halving(...), or be a function of "
                f"(config, step, metrics), not {self.stop!r}"
            )
        if self.halving and self.halving.after > self.steps:
            raise ValueError(
                f"the first rung of `stop` is at step {self.halving.after}, beyond `steps`={self.steps}; lower `after`"
            )
        if not isinstance(self.checkpoint, str | PathLike | None):
            raise TypeError(f"`checkpoint` must be the path of a folder, not {self.checkpoint!r}")
        if self.checkpoint is not None:  # a callback may change the working directory
            object.__setattr__(self, "checkpoint", Path(self.checkpoint).expanduser().resolve())
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"`callback` must be a function of (config, step, metrics), not {self.callback!r}")
        _checks.within("timeout", self.timeout, 0, 1e9, open_low=True)
        if self.device is not None:
            check_device("device", self.device)
        if self.distribute is not None:
            _checks.choice("distribute", self.distribute, ("runs", "batches"))
        if self.shares_batches and self.compile:
            # Each rank's compiler would be free to put the messages in another order.
            raise ValueError("distribute='batches' runs eagerly; leave out `compile`")

    def settings(self) -> dict[str, Any]:
        """Those that affect the result of a given number of steps, as plain data."""
        return {
            "batch_size": self.batch_size and int(self.batch_size),
            "every": self.interval,
            "keep_best": list(self.keep_best) if self.keep_best else None,
            "stop": _described(self.stop) if callable(self.stop) else self.stop and self.stop._asdict(),
            "compile": bool(self.compile),
        }

    @property
    def halving(self) -> Halving | None:
        return self.stop if isinstance(self.stop, Halving) else None

    @property
    def stops_runs(self) -> bool:
        """Whether a run may end at any evaluation."""
        return self.stop is not None and not self.halving

    @property
    def calls_user(self) -> bool:
        """Whether evaluations go to a function of the user's, which may change what the step reads."""
        return self.callback is not None or callable(self.stop)

    @property
    def folder(self) -> Path | None:
        return None if self.checkpoint is None else Path(self.checkpoint)

    @property
    def shares_batches(self) -> bool:
        return self.distribute == "batches"

    @property
    def data_device(self) -> torch.device | str | None:
        """Data whose batches are shared may be too large for a device, so there only the batches go."""
        return None if self.shares_batches else self.device

    def trial_size(self, rows: int) -> int:
        """The rows in the step that is tried before training. A shared batch may be too large for one rank."""
        return min(self.batch_size, 1024) if self.batch_size and self.shares_batches else self.batch_size or rows

    @property
    def save_interval(self) -> int:
        return self.save_every or self.every or 100

    @property
    def interval(self) -> int:
        """Steps between evaluations. The default does not depend on `steps`, so a longer run extends a shorter one."""
        return int(self.every or (1 if self.batch_size is None else 100))


def _takes_three(fn: Any) -> bool:
    try:
        inspect.signature(fn).bind({}, 0, {})
    except (TypeError, ValueError):
        return False
    return True


def _described(stop: Callable[..., object]) -> dict[str, str]:
    """By its name, and a hash of its code and of the plain values that it refers to."""
    found = python_state.snapshot(stop, settings_only=True).values()
    text = str([noted.value for noted in found if noted.kind in ("value", "code")])
    return {"function": describe(stop).partition(" at 0x")[0], "code": f"{zlib.crc32(text.encode()):08x}"}
