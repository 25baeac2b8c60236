"""Each module trains one model in two ways: `algorithm(case)` for a sweep, and `modules(case, adam)` for a loop.

`modules` builds one seed's nn.Modules and gives `step(batch) -> loss`. `METRIC` is the sweep's name for that loss.
Where `algorithm` takes `from_module`, it then trains the loop's own modules. `in_jax` has the models in JAX.
"""

from typing import NamedTuple

RATE = 1e-3
TEMPERATURE, HIDDEN_PIXELS = 0.2, 0.3  # SimCLR's
TIMES, BETAS, EMBEDDING = 1000, (1e-4, 0.02), 64  # the denoisers' noise schedule, and the U-Net's embedding of the time
LEVELS, DEPTH = 17, 2  # the transformer's tokens and blocks
# On a CPU, XLA's convolutions are over ten times slower inside `scan`, and its transformer twice as slow under `vmap`.
# So for these, Python calls JAX's compiled step of one seed.
STEP_BY_STEP = {"unet", "transformer"}


class Case(NamedTuple):
    model: str
    features: int
    hidden: int
    latent: int  # for a denoiser the width of the time's vector, and for the transformer its heads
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
