"""Each module trains one model in two ways: `algorithm(case)` for a sweep, and `modules(case, adam)` for a loop.

`modules` builds one seed's nn.Modules and gives `step(batch) -> loss`. `METRIC` is the sweep's name for that loss.
"""

from typing import NamedTuple

RATE = 1e-3


class Case(NamedTuple):
    model: str
    features: int
    hidden: int
    latent: int
    batch: int
    seeds: int
    steps: int

    def __str__(self) -> str:
        return f"{self.model} {self.features}-{self.hidden}-{self.latent}, {self.batch}, {self.seeds}"


def minimise(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss
