"""Samplers: from noise to data, by a plain `denoise(x_t, t)` or `velocity(x_t, t)` with a `t` for each row.

`ddpm`, `ddim` and `dpm_solver` take any denoiser and the schedule that it was trained on. `euler` and `midpoint`
follow a flow. Each is a pure function, so it batches over keys, params and guidance under `vmap`.

If all the data lies at 3, the best denoiser always predicts 3:

>>> ddim(lambda x, t: torch.full_like(x, 3), noise_schedules.cosine(), random.key(0), (2, 1), target="x0", steps=5)
tensor([[3.],
        [3.]])
"""

import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import Scalar, cast, safe_sqrt, widen
from fnunsup.data.arrays import refuse_sparse
from fnunsup.models import noise_schedules
from fnunsup.objectives import _arguments
from fnunsup.objectives.denoising import TARGETS, convert_prediction
from fnunsup.random import Key

Denoise: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Start: TypeAlias = Sequence[int] | Tensor
Steps: TypeAlias = int | Sequence[int] | None
Clip: TypeAlias = tuple[Scalar, Scalar] | None

# If a schedule ends below the first ᾱ, a noise predictor starts at the second. The linear schedule ends at 4e-5.
_NO_SIGNAL, _ENOUGH_SIGNAL = 1e-5, 1e-3
_MOST_SIGNAL = 0.02  # above this ᾱ, pure noise is a poor stand-in for x_t
_LONG_STEP, _LONGEST_STEP = 1.8, 4.0  # in log SNR; see `_extrapolation_weights`


def ddpm(
    denoise: Denoise,
    schedule: Tensor,
    key: Key,
    start: Start,
    *,
    target: str = "eps",
    steps: Steps = None,
    clip: Clip = None,
) -> Tensor:
    """Ancestral sampling with the posterior's variance (Ho et al., 2020).

    Args:
        denoise: `denoise(x_t, t)`, where `t` holds an index into the schedule for each row.
        schedule: The ᾱ that the denoiser was trained on.
        start: The shape of the result, rows first, or the noisy rows to start from.
        target: What the denoiser predicts, "eps", "x0" or "v".
        steps: How often to call it, or the falling times at which to. The last call gives the sample.
            By default it is called at every time.
        clip: (low, high), numbers or tensors, which bound each estimate of the data.
    """
    return _solve(denoise, schedule, key, start, target, _chosen_times(schedule, steps, None), clip, eta=1.0)


def ddim(
    denoise: Denoise,
    schedule: Tensor,
    key: Key,
    start: Start,
    *,
    target: str = "eps",
    steps: Steps = None,
    clip: Clip = None,
    eta: Scalar = 0.0,
) -> Tensor:
    """DDIM (Song et al., 2021).

    Args:
        denoise, schedule, start, target, steps, clip: As in `ddpm`, but by default it takes 100 steps.
        eta: How much noise each step adds: none at 0, and as much as DDPM at 1.
    """
    _checks.share("eta", eta)  # more would add more noise than the next time has
    return _solve(denoise, schedule, key, start, target, _chosen_times(schedule, steps, 100), clip, eta=eta)


def dpm_solver(
    denoise: Denoise,
    schedule: Tensor,
    key: Key,
    start: Start,
    *,
    target: str = "eps",
    steps: Steps = None,
    clip: Clip = None,
) -> Tensor:
    """DPM-Solver++(2M) (Lu et al., 2022): DDIM made second-order at no extra call.

    It extrapolates the last two estimates of the data to the middle of each step in log SNR, and less far or not
    at all on a step so long that it would overshoot. Its times are denser near 0, where evenly spaced ones would be
    far apart in log SNR. With fewer than ten steps they are less so, to leave enough for the higher noise levels.

    Args:
        denoise, schedule, start, target, steps, clip: As in `ddpm`, but by default it takes 25 steps.
    """
    few = not isinstance(steps, Sequence | None) and _checks.count("steps", steps) < 10
    times = _chosen_times(schedule, steps, 25, power=1.5 if few else 2)
    return _solve(denoise, schedule, key, start, target, times, clip, extrapolate=True)


def euler(velocity: Denoise, key: Key, start: Start, *, steps: int = 50, clip: Clip = None) -> Tensor:
    """Follow a flow from t = 1 to t = 0 in even steps of one call each.

    Args:
        velocity: `velocity(x_t, t)`, where `t` holds a time for each row.
        start, clip: As in `ddpm`.
        steps: The number of steps.
    """
    return _flow(velocity, key, start, steps, clip, midpoint=False)


def midpoint(velocity: Denoise, key: Key, start: Start, *, steps: int = 16, clip: Clip = None) -> Tensor:
    """Follow a flow to second order, with two calls a step. No call is at t = 0, where the velocity is least defined.

    Args:
        velocity, start, steps, clip: As in `euler`.
    """
    return _flow(velocity, key, start, steps, clip, midpoint=True)


def guided(conditional: Denoise, unconditional: Denoise, guidance: Scalar) -> Denoise:
    """A denoiser with classifier-free guidance (Ho and Salimans, 2022), which is the same for every target.

    Args:
        conditional, unconditional: The denoiser with its condition and without it.
        guidance: 0 gives the unconditional model and 1 the conditional one; more exaggerates the condition.
    """
    _checks.within("guidance", guidance, 0)

    def denoise(x: Tensor, t: Tensor) -> Tensor:
        plain = widen(unconditional(x, t))
        return plain + cast(guidance, plain) * (conditional(x, t) - plain)

    return denoise


def _solve(
    denoise: Denoise,
    schedule: Tensor,
    key: Key,
    start: Start,
    target: str,
    steps: list[int],
    clip: Clip,
    *,
    eta: Scalar = 0.0,
    extrapolate: bool = False,
) -> Tensor:
    """The loop of all three diffusion samplers: DDIM steps through the times `steps`."""
    _checks.choice("target", target, TARGETS)
    start_key, step_key = random.split(key)
    x = _started(start_key, start, clip)
    schedule = noise_schedules.checked(schedule, target).to(x.device)
    if isinstance(start, Tensor):
        times = torch.tensor(steps, device=x.device)
    else:
        times = _times_from_noise(schedule, steps, target)
    alpha_bar = schedule[times]
    of_x, of_estimate, of_noise = _step_weights(alpha_bar, eta).to(x.dtype)
    ahead = _extrapolation_weights(alpha_bar).to(x.dtype)

    def estimated(x: Tensor, i: int) -> Tensor:
        output = denoise(x, times[i].repeat(len(x)))
        return _clipped(convert_prediction(output, x, alpha_bar[i], source=target, target="x0").to(x.dtype), clip)

    estimate = previous = estimated(x, 0)
    for i in range(len(steps) - 1):
        aim = estimate + ahead[i - 1] * (estimate - previous) if extrapolate and i else estimate
        x = of_x[i] * x + of_estimate[i] * aim
        if isinstance(eta, Tensor) or eta:
            x = x + of_noise[i] * random.normal(random.fold_in(step_key, i).to(x.device), x.shape, dtype=x.dtype)
        previous, estimate = estimate, estimated(x, i + 1)
    return estimate


def _step_weights(alpha_bar: Tensor, eta: Scalar) -> Tensor:
    """[3, steps]: for each DDIM step along `alpha_bar`, the weights of x_t, the estimate of x0 and fresh noise."""
    signal, spread = safe_sqrt(alpha_bar), (1 - alpha_bar).sqrt()
    fresh = eta * spread[1:] / spread[:-1] * safe_sqrt(1 - alpha_bar[:-1] / alpha_bar[1:])
    carried = safe_sqrt((1 - alpha_bar[1:] - fresh.square()).clamp(min=0)) / spread[:-1]
    return torch.stack([carried, signal[1:] - carried * signal[:-1], fresh])


def _extrapolation_weights(alpha_bar: Tensor) -> Tensor:
    """How far DPM-Solver extrapolates: half of each step after the first, over the step before it, in log SNR.

    The estimate of the data levels off as the noise falls, so a line through the last two overshoots a long step.
    Such a step is extrapolated no further than if the steps were even, and a very long one not at all.
    """
    lengths = alpha_bar.logit().diff()
    # A step of zero or infinite length gives no slope, so the step after it is first-order.
    ahead = (lengths[1:] / lengths[:-1] / 2).nan_to_num(0, 0, 0)
    ahead = torch.where(lengths[1:] > _LONG_STEP, ahead.clamp(max=0.5), ahead)
    return torch.where(lengths[1:] > _LONGEST_STEP, 0, ahead)


def _flow(velocity: Denoise, key: Key, start: Start, steps: int, clip: Clip, *, midpoint: bool) -> Tensor:
    x, stride = _started(random.split(key)[0], start, clip), 1 / _checks.count("steps", steps)

    def slope(x: Tensor, t: float) -> Tensor:
        output = velocity(x, torch.full((len(x),), t, dtype=x.dtype, device=x.device))
        _arguments.matching(prediction=output, x_t=x)
        output = output.to(x.dtype)
        return output if clip is None else (x - _clipped(x - t * output, clip)) / t

    for i in range(steps):
        t = 1 - i / steps
        x = x - stride * (slope(x - stride / 2 * slope(x, t), t - stride / 2) if midpoint else slope(x, t))
    return _clipped(x, clip)


def _chosen_times(schedule: Tensor, steps: Steps, default: int | None, power: float = 1) -> list[int]:
    """The falling times that `steps` asks for. With no `default` count either, they are all times."""
    total = len(noise_schedules.checked(schedule))
    if not isinstance(steps, Sequence):
        return noise_schedules.timesteps(total, min(default or total, total) if steps is None else steps, power=power)
    times = [_checks.count("steps", t, 0) for t in steps]
    if not times or any(later >= earlier for earlier, later in pairwise([total, *times])):
        raise ValueError(f"`steps` must be a count, or falling times from at most {total - 1}, not {steps}")
    return times


def _times_from_noise(schedule: Tensor, steps: list[int], target: str) -> Tensor:
    """The times to visit when sampling starts from pure noise."""
    if (bounds := _checks.bounds(schedule[steps[0]])) and bounds[1] > _MOST_SIGNAL:
        message = f"sampling starts from pure noise at ᾱ = {bounds[1]:.2g}, where training still saw the data"
        warnings.warn(f"{message}; use a schedule and `steps` that reach nearly 0", stacklevel=4)
    times = torch.tensor(steps, device=schedule.device)
    if target != "eps":
        return times
    # A noise predictor's error is divided by √ᾱ, so it skips the times of almost no signal, where x_t is noise anyway.
    # Clamping may repeat a time, but a step from a time to itself changes nothing.
    usable = (schedule >= _ENOUGH_SIGNAL) | (schedule[-1] >= _NO_SIGNAL)
    return times.clamp(max=(usable.sum() - 1).clamp(min=0))


def _started(key: Key, start: Start, clip: Clip) -> Tensor:
    if clip is not None:
        if not isinstance(clip, tuple | list) or len(clip) != 2:
            raise TypeError(f"`clip` must be the pair (low, high) or None, not {clip!r}")
        if _checks.anywhere(torch.as_tensor(clip[0] > clip[1])):
            raise ValueError("`clip` must be (low, high), but its low is above its high")
    refuse_sparse(start, "start")
    if isinstance(start, Tensor) and start.ndim:
        return widen(start)
    if not isinstance(start, Sequence) or not start:
        raise TypeError(f"`start` must be a shape with rows first, such as (100, 2), or noisy rows, not {start!r}")
    return random.normal(key, start)


def _clipped(x: Tensor, clip: Clip) -> Tensor:
    return x if clip is None else x.clamp(min=cast(clip[0], x)).clamp(max=cast(clip[1], x))
