"""Runs that train together, as one batched program."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.step import BatchedAlgorithm, StepInputs
from fnunsup.train.protocol import Info, State
from fnunsup.tree import Tree


class Trial(NamedTuple):
    """The first step of one run, alone, which is taken before any training."""

    run: int  # its index in the sweep
    inputs: StepInputs
    size: int
    shuffle: bool
    metrics: Info
    held_out_metrics: Info

    @property
    def first_step(self) -> Tensor:
        return torch.zeros_like(self.inputs.windows.rows[0])

    def step(self, algorithm: BatchedAlgorithm, data: Tree) -> tuple[State, Info, Tensor]:
        return algorithm.step(self.inputs, self.first_step, data, size=self.size, shuffle=self.shuffle)


@dataclasses.dataclass(frozen=True)
class RunBatch:
    """Runs with the same static values. `setup` gives them their states, and fills in the fields after `inputs`."""

    algorithm: BatchedAlgorithm
    configs: dict[int, Config]  # by index in the sweep, in the order of the rows
    inputs: StepInputs
    trial: Trial = None  # type: ignore[assignment]
    errors: dict[int, Exception] = dataclasses.field(default_factory=dict)  # of every run, if no first step works
    changed: Sequence[str] = ()  # the Python variables that starting and trying the runs has changed
    traceable: bool = True  # false if a trace would freeze Python state that changes
    constants: dict[str, str] | None = None  # for the record

    def __len__(self) -> int:
        return len(self.configs)

    @property
    def device(self) -> torch.device:
        return self.inputs.keys.init.device

    def take(self, rows: Sequence[int]) -> "RunBatch":
        indices = list(self.configs)
        configs = {indices[row]: self.configs[indices[row]] for row in rows}
        chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else torch.tensor(rows)
        return dataclasses.replace(self, configs=configs, inputs=tree.take(self.inputs, chosen))
