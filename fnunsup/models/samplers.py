"""Samplers: from noise to data, by a plain `denoise(x_t, t)` or `velocity(x_t, t)` with a `t` for each row.

`ddpm`, `ddim` and `dpm_solver` take any denoiser and the schedule that it was trained on, and these options:

- `target`: what the denoiser predicts, "eps", "x0" or "v".
- `steps`: how often to call it, or the falling times at which to. The last call gives the sample.
- `clip`: (low, high), numbers or tensors, which bound each estimate of the data.

`start` is the shape of the result, rows first, or the noisy rows to start from. Each sampler is a pure
function, so it batches over keys, params and guidance under `vmap`.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import Scalar, cast, widen
from fnunsup.models import noise_schedules
from fnunsup.models._sampler_steps import Steps, chosen_times, from_noise, reaches, step_weights
from fnunsup.objectives import _arguments
from fnunsup.objectives.denoising import TARGETS, convert_prediction
from fnunsup.random import Key

Denoise: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Start: TypeAlias = Sequence[int] | Tensor
Clip: TypeAlias = tuple[Scalar, Scalar] | None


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
    """Ancestral sampling with the posterior's variance (Ho et al., 2020), by default through every time."""
    return _walk(denoise, schedule, key, start, target, chosen_times(schedule, steps, None), clip, eta=1.0)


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
    """DDIM (Song et al., 2021), by default in 100 steps. It adds no noise at `eta` = 0, and is DDPM at 1."""
    _checks.share("eta", eta)  # more would add more noise than the next time has
    return _walk(denoise, schedule, key, start, target, chosen_times(schedule, steps, 100), clip, eta=eta)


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
    """DPM-Solver++(2M) (Lu et al., 2022), by default in 25 steps: DDIM made second-order at no extra call.

    It extrapolates the last two estimates of the data to the middle of each step in log SNR, and less far or not
    at all on a step so long that it would overshoot. Its times crowd near 0, where even ones are too far apart
    for that. Fewer than ten crowd less, since they cannot spare a call.
    """
    few = not isinstance(steps, Sequence | None) and _checks.count("steps", steps) < 10
    times = chosen_times(schedule, steps, 25, power=1.5 if few else 2)
    return _walk(denoise, schedule, key, start, target, times, clip, extrapolate=True)


def euler(velocity: Denoise, key: Key, start: Start, *, steps: int = 50, clip: Clip = None) -> Tensor:
    """Follow a flow from t = 1 to t = 0 in even steps of one call each."""
    return _flow(velocity, key, start, steps, clip, midpoint=False)


def midpoint(velocity: Denoise, key: Key, start: Start, *, steps: int = 16, clip: Clip = None) -> Tensor:
    """Follow a flow to second order, with two calls a step. None is at t = 0, where the velocity is least defined."""
    return _flow(velocity, key, start, steps, clip, midpoint=True)


def guided(conditional: Denoise, unconditional: Denoise, guidance: Scalar) -> Denoise:
    """Classifier-free guidance (Ho and Salimans, 2022), which is the same for every target.

    `guidance` is 0 for the unconditional model and 1 for the conditional one; more exaggerates the condition.
    """
    _checks.within("guidance", guidance, 0)

    def denoise(x: Tensor, t: Tensor) -> Tensor:
        plain = widen(unconditional(x, t))
        return plain + cast(guidance, plain) * (conditional(x, t) - plain)

    return denoise


def _walk(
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
    _checks.choice("target", target, TARGETS)
    start_key, step_key = random.split(key)
    x = _started(start_key, start, clip)
    schedule = noise_schedules.checked(schedule, target).to(x.device)
    times = torch.tensor(steps, device=x.device) if isinstance(start, Tensor) else from_noise(schedule, steps, target)
    kept = schedule[times]
    of_x, of_estimate, of_noise = step_weights(kept, eta).to(x.dtype)
    reach = reaches(kept).to(x.dtype)

    def estimated(x: Tensor, i: int) -> Tensor:
        output = denoise(x, times[i].repeat(len(x)))
        return _clipped(convert_prediction(output, x, kept[i], source=target, target="x0").to(x.dtype), clip)

    estimate = previous = estimated(x, 0)
    for i in range(len(steps) - 1):
        aim = estimate + reach[i - 1] * (estimate - previous) if extrapolate and i else estimate
        x = of_x[i] * x + of_estimate[i] * aim
        if isinstance(eta, Tensor) or eta:
            x = x + of_noise[i] * random.normal(random.fold_in(step_key, i).to(x.device), x.shape, dtype=x.dtype)
        previous, estimate = estimate, estimated(x, i + 1)
    return estimate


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


def _started(key: Key, start: Start, clip: Clip) -> Tensor:
    if clip is not None:
        if not isinstance(clip, tuple | list) or len(clip) != 2:
            raise TypeError(f"`clip` must be the pair (low, high) or None, not {clip!r}")
        if _checks.anywhere(torch.as_tensor(clip[0] > clip[1])):
            raise ValueError("`clip` must be (low, high), but its low is above its high")
    if isinstance(start, Tensor) and start.ndim:
        return widen(start)
    if not isinstance(start, Sequence) or not start:
        raise TypeError(f"`start` must be a shape with rows first, such as (100, 2), or noisy rows, not {start!r}")
    return random.normal(key, start)


def _clipped(x: Tensor, clip: Clip) -> Tensor:
    return x if clip is None else x.clamp(min=cast(clip[0], x)).clamp(max=cast(clip[1], x))
