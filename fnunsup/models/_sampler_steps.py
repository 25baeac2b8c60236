"""The plan of a diffusion sampler: the times that it visits, and the weights of each step."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import Scalar, safe_sqrt
from fnunsup.models import noise_schedules
from fnunsup.objectives import _arguments

Steps: TypeAlias = int | Sequence[int] | None

# A schedule that ends below the first ᾱ is entered at the second to predict noise. The linear one ends at 4e-5.
_NO_SIGNAL, _ENOUGH_SIGNAL = 1e-5, 1e-3
_MOST_SIGNAL = 0.02  # above this ᾱ, pure noise is a poor stand-in for x_t
# The estimate of the data levels off as the noise falls, so a line through the last two overshoots a long stride.
# In log SNR: beyond the first, the reach is at most that of even strides, and beyond the second it is 0.
_LONG_STRIDE, _LONGEST_STRIDE = 1.8, 4.0


def chosen_times(schedule: Tensor, steps: Steps, default: int | None, power: float = 1) -> list[int]:
    """The falling times that `steps` asks for. With no `default` count either, they are all times."""
    total = len(noise_schedules.checked(schedule))
    if not isinstance(steps, Sequence):
        return noise_schedules.timesteps(total, min(default or total, total) if steps is None else steps, power=power)
    times = [_checks.count("steps", t, 0) for t in steps]
    if not times or any(later >= earlier for earlier, later in pairwise([total, *times])):
        raise ValueError(f"`steps` must be a count, or falling times from at most {total - 1}, not {steps}")
    return times


def from_noise(schedule: Tensor, steps: list[int], target: str) -> Tensor:
    """The times of a walk that starts from pure noise."""
    if (bounds := _arguments.bounds(schedule[steps[0]])) and bounds[1] > _MOST_SIGNAL:
        message = f"sampling starts from pure noise at ᾱ = {bounds[1]:.2g}, where training still saw the data"
        warnings.warn(f"{message}; use a schedule and `steps` that reach nearly 0", stacklevel=4)
    times = torch.tensor(steps, device=schedule.device)
    if target != "eps":
        return times
    # The error of such a denoiser is divided by √ᾱ, and noise is as good a start a little later.
    # A step from a time to itself changes nothing.
    usable = (schedule >= _ENOUGH_SIGNAL) | (schedule[-1] >= _NO_SIGNAL)
    return times.clamp(max=(usable.sum() - 1).clamp(min=0))


def step_weights(kept: Tensor, eta: Scalar) -> Tensor:
    """[3, steps]: for each DDIM step along the ᾱ in `kept`, the weights of x_t, the estimate of x0 and fresh noise."""
    signal, spread = safe_sqrt(kept), (1 - kept).sqrt()
    fresh = eta * spread[1:] / spread[:-1] * safe_sqrt(1 - kept[:-1] / kept[1:])
    carried = safe_sqrt((1 - kept[1:] - fresh.square()).clamp(min=0)) / spread[:-1]
    return torch.stack([carried, signal[1:] - carried * signal[:-1], fresh])


def reaches(kept: Tensor) -> Tensor:
    """Half of each step after the first, over the step before it, in log SNR: how far to extrapolate."""
    strides = kept.logit().diff()
    # A stride of no or infinite length gives no slope, so the step after it is first-order.
    reach = (strides[1:] / strides[:-1] / 2).nan_to_num(0, 0, 0)
    reach = torch.where(strides[1:] > _LONG_STRIDE, reach.clamp(max=0.5), reach)
    return torch.where(strides[1:] > _LONGEST_STRIDE, 0, reach)
