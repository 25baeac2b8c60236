"""Noise schedules for diffusion, and the times at which a sampler visits them.

A schedule is a float64 tensor of ᾱ, the share of signal in x_t = √ᾱ[t]·x0 + √(1 − ᾱ[t])·noise. It
falls from nearly 1 at t = 0 to nearly or exactly 0. Any tensor that does so will serve.
"""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import Scalar


def linear(times: int = 1000, *, start: Scalar | None = None, end: Scalar | None = None) -> Float[Tensor, " times"]:
    """ᾱ = Π(1 − β), with β rising evenly (Ho et al., 2020).

    Args:
        times: The length of the schedule.
        start, end: The first and the last β, by default 0.0001 and 0.02 at 1,000 times. At another length, 1 − β is
            raised to the power 1000 / `times`, so that the signal still fades and β stays below 1.
    """
    times = _checks.count("times", times, 2)
    start = 1 - (1 - 1e-4) ** (1000 / times) if start is None else start
    end = 1 - (1 - 0.02) ** (1000 / times) if end is None else end
    _checks.within("start", start, 0, 1, open_low=True)
    _checks.within("end", end, 0, 1, open_low=True)
    return (1 - start - (end - start) * _progress(times, end - start)).cumprod(0)


def cosine(times: int = 1000, *, offset: Scalar = 0.008) -> Float[Tensor, " times"]:
    """ᾱ ∝ cos²(π/2 · (u + offset) / (1 + offset)) for u up to 1, with β at most 0.999 (Nichol and Dhariwal, 2021).

    Args:
        times: The length of the schedule.
        offset: It keeps the first β from being tiny.
    """
    _checks.within("offset", offset, 0)
    progress = _progress(_checks.count("times", times, 2) + 1, offset)
    curve = (math.pi / 2 * (progress + offset) / (1 + offset)).cos().square()
    return (curve[1:] / curve[:-1]).clamp(min=0.001).cumprod(0)


def zero_terminal_snr(schedule: Tensor) -> Float[Tensor, " times"]:
    """A schedule with √ᾱ shifted and scaled to start where it did and end at 0 (Lin et al., 2024).

    Training then sees the pure noise that sampling starts from. The "eps" target cannot be used with it.

    Args:
        schedule: The ᾱ to rescale.
    """
    signal = checked(schedule).sqrt()
    return (signal[0] * (signal - signal[-1]) / (signal[0] - signal[-1])).square()


def timesteps(times: int, steps: int, *, power: float = 1) -> list[int]:
    """Different times for a sampler to visit, from `times` − 1 down to 0.

    Args:
        times: The length of the schedule.
        steps: How many to give.
        power: At 1 they are evenly spaced, and at 2 they are denser near 0.

    >>> timesteps(1000, 4)
    [999, 666, 333, 0]
    """
    times, steps = _checks.count("times", times), _checks.count("steps", steps)
    _checks.within("power", power, 0, open_low=True)
    if steps > times:
        raise ValueError(f"`steps` must be at most the {times} times of the schedule, not {steps}")
    if steps == 1:
        return [times - 1]
    # Each step advances by 1 and shares out the rest, so rounding never merges two.
    return [i + round((times - steps) * (i / (steps - 1)) ** power) for i in reversed(range(steps))]


def checked(schedule: Tensor, target: str = "v") -> Tensor:
    """`schedule` in float64, or an error if it is not a valid one.

    Args:
        schedule: The ᾱ to check.
        target: What the denoiser predicts. "eps" rules out a schedule that ends at 0.
    """
    if not isinstance(schedule, Tensor):
        raise TypeError(f"`schedule` must be a tensor of ᾱ, such as noise_schedules.cosine(), not {schedule!r:.40}")
    if schedule.ndim != 1 or len(schedule) < 2:
        raise ValueError(f"`schedule` must hold one ᾱ for each of two or more times, not {tuple(schedule.shape)}")
    if _checks.anywhere(~((schedule.diff() < 0).all() & (schedule[0] < 1) & (schedule[-1] >= 0))):
        raise ValueError(
            "`schedule` must be ᾱ, falling at every time from below 1 to no less than 0; "
            "from β it is (1 - beta.double()).cumprod(0)"
        )
    if target == "eps" and _checks.anywhere(schedule[-1] == 0):
        raise ValueError("`schedule` ends at ᾱ = 0, where the 'eps' target says nothing of the data; use 'v'")
    return schedule.double()


def _progress(times: int, setting: Scalar) -> Tensor:
    """From 0 to 1, on the device of a setting that comes from a `grid`."""
    return torch.linspace(0, 1, times, dtype=torch.float64, device=getattr(setting, "device", None))
