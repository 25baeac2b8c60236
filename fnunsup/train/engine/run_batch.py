"""Runs that train together, as one batched program."""

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import random, tree
from fnunsup.train.engine.configs import Config, grid_tensor
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.step import BatchedAlgorithm, StepInputs, run_keys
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
    """Runs with the same static values and options. `setup` gives them their states, and fills in the later fields."""

    algorithm: BatchedAlgorithm
    configs: dict[int, Config]  # by index in the sweep, in the order of the rows
    inputs: StepInputs
    options: Options
    trial: Trial = None  # type: ignore[assignment]
    errors: dict[int, Exception] = dataclasses.field(default_factory=dict)  # of every run, if no first step works
    changed: Sequence[str] = ()  # the Python variables that starting and trying the runs has changed
    traceable: bool = True  # false if a trace would freeze Python state that changes
    constants: dict[str, str] | None = None  # for the record
    facts: dict[str, Any] | None = None  # by which a checkpoint knows it

    def __len__(self) -> int:
        return len(self.configs)

    @property
    def device(self) -> torch.device:
        return self.inputs.keys.init.device

    def take(self, rows: Sequence[int]) -> "RunBatch":
        indices = list(self.configs)
        configs = {indices[row]: self.configs[indices[row]] for row in rows}
        return dataclasses.replace(self, configs=configs, inputs=tree.take(self.inputs, as_index(rows)))

    def among(self, indices: Container[int]) -> list[int]:
        """The rows of the runs with these indices in the sweep."""
        return [row for row, index in enumerate(self.configs) if index in indices]


def inputs_of(configs: Sequence[Config], batched: Iterable[str]) -> StepInputs:
    """The keys of runs with these configs, and the values of the `batched` names."""
    keys = {seed: random.key(seed) for seed in {config["seed"] for config in configs}}
    return StepInputs(
        torch.func.vmap(run_keys)(torch.stack([keys[config["seed"]] for config in configs])),
        {name: grid_tensor(name, [config[name] for config in configs]) for name in batched},
    )


def as_index(rows: Sequence[int]) -> slice | Tensor:
    """A slice if they are in a row, which spares a copy."""
    in_a_row = list(rows) == list(range(rows[0], rows[0] + len(rows)))
    return slice(rows[0], rows[-1] + 1) if in_a_row else torch.tensor(rows, device="cpu")
