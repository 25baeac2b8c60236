"""Vectors of zeros and ones, for the Boltzmann machines and FABIA: listing, drawing and checking them."""

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import row_blocks
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of


def all_states(units: int, like: Tensor) -> Tensor:
    """All 2**units states in counting order, in the dtype and on the device of `like`."""
    return to_bits(torch.arange(1 << units, device=like.device), units).to(like.dtype)


def to_bits(numbers: Tensor, units: int) -> Tensor:
    """The binary digits of each number, the highest first."""
    return (numbers[:, None] >> torch.arange(units - 1, -1, -1, device=numbers.device)) & 1


def to_numbers(states: Tensor) -> Tensor:
    """The place of each state in counting order."""
    return (states.long() << torch.arange(states.shape[1] - 1, -1, -1, device=states.device)).sum(1)


def sample(key: Key, log_weights: Tensor, n: int) -> Tensor:
    """`n` exact draws, given the unnormalised log-probability of every state in counting order."""
    cumulative = log_weights.double().softmax(0).cumsum(0)
    numbers = torch.searchsorted(cumulative, random.uniform(on_device_of(key, cumulative), n, dtype=torch.float64))
    return to_bits(numbers.clamp(max=len(cumulative) - 1), len(cumulative).bit_length() - 1)


def bernoulli(key: Key, logits: Tensor) -> Tensor:
    """States in which each unit is on with probability sigmoid(logit)."""
    return random.bernoulli(key, logits.sigmoid()).to(logits.dtype)


def entropy(means: Tensor) -> Tensor:
    """The entropy of independent units, for each row of their means."""
    return (torch.special.entr(means) + torch.special.entr(1 - means)).sum(1)


def is_binary(x: Tensor) -> bool:
    return all(((block == 0) | (block == 1)).all() for block in row_blocks(x))


def check(name: str, x: Tensor, *, probabilities: bool = False) -> None:
    """Refuse anything but zeros and ones, or with `probabilities` anything outside [0, 1]."""
    if not _checks.readable():
        return
    for block in map(Tensor.double, row_blocks(_checks.plain(x))):
        wrong = block[(block < 0) | (block > 1) if probabilities else (block != 0) & (block != 1)]
        if len(wrong):
            wanted = "values in [0, 1]" if probabilities else "zeros and ones"
            raise ValueError(
                f"binary units need {wanted}, but `{name}` holds {wrong[0]:g}; threshold it, as in {name} > 0.5, "
                "or use a restricted machine with visible='gaussian'"
            )
