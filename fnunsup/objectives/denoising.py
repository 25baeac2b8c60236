"""The losses of diffusion (Ho et al., 2020; the v target is Salimans and Ho's, 2022) and of flow matching."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import Scalar, cast, row_sums, safe_sqrt, widen
from fnunsup.objectives import _arguments
from fnunsup.objectives.classification import class_cross_entropy

TARGETS = ("eps", "x0", "v")


def noise_prediction(
    denoise: Callable[[Tensor, Tensor], Tensor],
    x0: Float[Tensor, "rows *features"],
    t: Int[Tensor, " rows"],
    alpha_bar: Float[Tensor, " times"],
    noise: Float[Tensor, "rows *features"],
    *,
    target: str = "eps",
) -> Tensor:
    """The squared error of `denoise(x_t, t)`, summed over features, to be minimised.

    With ᾱ = alpha_bar[t], x_t = √ᾱ·x0 + √(1 − ᾱ)·noise. The `target` is the noise ("eps"), the
    clean data ("x0"), or √ᾱ·noise − √(1 − ᾱ)·x0 ("v").

    Args:
        x0: The clean data.
        t: Each row's noise level, as an index into `alpha_bar`.
        alpha_bar: The schedule, with the share of signal variance at each level.
        noise: Standard normal, shaped like `x0`.
    """
    _checks.choice("target", target, TARGETS)
    _check_noising(x0, t, alpha_bar, noise)
    given_dtype = x0.dtype if x0.is_floating_point() else noise.dtype
    x0, noise = widen(x0), widen(noise)
    signal, spread = _amplitudes(widen(alpha_bar)[t.long()], x0)
    prediction = denoise((signal * x0 + spread * noise).to(given_dtype), t)
    _arguments.matching(prediction=prediction, x0=x0)
    wanted = noise if target == "eps" else x0 if target == "x0" else signal * noise - spread * x0
    return row_sums((prediction - wanted).square())


def diffusion_time(
    classify: Callable[[Tensor], Tensor],
    x0: Float[Tensor, "rows *features"],
    t: Int[Tensor, " rows"],
    alpha_bar: Float[Tensor, " times"],
    noise: Float[Tensor, "rows *features"],
) -> Tensor:
    """The cross-entropy of `classify(x_t)` against the bin of t, to be minimised (Livernoche et al., 2024).

    x_t = x0 + √(1 − alpha_bar[t])·noise, which does not shrink x0. The bin is ⌊t·bins / times⌋.

    Args:
        classify: Gives the logits of each row, [rows, bins].
        x0, t, alpha_bar, noise: As in `noise_prediction`.

    >>> x = torch.zeros(1, 2)
    >>> diffusion_time(lambda noisy: noisy, x, torch.tensor([1]), torch.tensor([0.9, 0.5]), x)
    tensor([0.6931])
    """
    _check_noising(x0, t, alpha_bar, noise)
    given_dtype = x0.dtype if x0.is_floating_point() else noise.dtype
    x0, t = widen(x0), t.long()
    logits = classify((x0 + _amplitudes(widen(alpha_bar)[t], x0)[1] * widen(noise)).to(given_dtype))
    _arguments.per_row("classify", logits, len(x0))
    return class_cross_entropy(logits, t * logits.shape[-1] // len(alpha_bar))


def flow_matching(
    velocity: Callable[[Tensor, Tensor], Tensor],
    x0: Float[Tensor, "rows *features"],
    t: Float[Tensor, " rows"],
    noise: Float[Tensor, "rows *features"],
) -> Tensor:
    """The squared error of `velocity(x_t, t)` against noise − x0, summed over features, to be minimised.

    x_t = (1 − t)·x0 + t·noise is the straight path of Lipman et al. (2023) and Liu et al. (2023). As in
    diffusion, the data is at t = 0 and the noise at t = 1.

    Args:
        x0: The clean data.
        t: Each row's time, in [0, 1].
        noise: Standard normal, shaped like `x0`.
    """
    _arguments.matching(x0=x0, noise=noise)
    _arguments.tensors(t=t)
    if t.shape != x0.shape[:1] or not t.is_floating_point():
        raise ValueError(f"`t` must hold one float for each of {len(x0)} rows, not {t.dtype} {tuple(t.shape)}")
    _arguments.shares("t", t)
    given_dtype = x0.dtype if x0.is_floating_point() else noise.dtype
    x0, noise = widen(x0), widen(noise)
    share = t.to(x0.dtype).reshape(-1, *[1] * (x0.ndim - 1))
    prediction = velocity(((1 - share) * x0 + share * noise).to(given_dtype), t)
    _arguments.matching(prediction=prediction, x0=x0)
    return row_sums((prediction - (noise - x0)).square())


def convert_prediction(prediction: Tensor, x_t: Tensor, alpha_bar: Scalar, *, source: str, target: str) -> Tensor:
    """A `prediction` of `source` as the one of `target` that it implies; each is "eps", "x0" or "v".

    `alpha_bar` is the ᾱ of `x_t`: one number, or one for each row.

    >>> convert_prediction(torch.tensor([0.5]), torch.tensor([0.7]), 0, source="v", target="x0")
    tensor([-0.5000])
    """
    _checks.choice("source", source, TARGETS)
    _checks.choice("target", target, TARGETS)
    _arguments.matching(prediction=prediction, x_t=x_t)
    kept = torch.as_tensor(alpha_bar, dtype=torch.float64, device=x_t.device)
    if kept.shape not in ((), x_t.shape[:1]):
        raise ValueError(f"`alpha_bar` must be one number, or one for each of {len(x_t)} rows, not {tuple(kept.shape)}")
    _arguments.shares("alpha_bar", kept)
    low, high = _checks.bounds(kept) or (0.5, 0.5)
    prediction, x_t = widen(prediction), widen(x_t)
    if source == target:
        return prediction
    if (source == "eps" and low == 0) or (source == "x0" and high == 1):
        raise ValueError(
            f"at `alpha_bar` = {int(source == 'x0')} a prediction of {source!r} only repeats `x_t`, "
            f"so it cannot give {target!r}; predict 'v'"
        )
    signal, spread = _amplitudes(kept, x_t)
    if source == "v":
        return signal * x_t - spread * prediction if target == "x0" else spread * x_t + signal * prediction
    if source == "eps":
        return (x_t - spread * prediction if target == "x0" else prediction - spread * x_t) / signal
    return (x_t - signal * prediction if target == "eps" else signal * x_t - prediction) / spread


def min_snr_weight(snr: Tensor, gamma: Scalar = 5.0, *, target: str = "eps") -> Tensor:
    """The factor that makes the loss of `target` min(SNR, γ) times the squared error in x0 (Hang et al., 2023).

    The signal-to-noise ratio is ᾱ / (1 − ᾱ), and may be 0 or infinite.

    >>> min_snr_weight(torch.tensor([0.0, 1.0, 9.0]), 5, target="v").tolist()
    [0.0, 0.5, 0.5]
    """
    _checks.choice("target", target, TARGETS)
    _arguments.tensors(snr=snr)
    _arguments.one_number("gamma", gamma)
    _checks.within("gamma", gamma, 0, open_low=True)
    if (bounds := _checks.bounds(snr)) and bounds[0] < 0:
        raise ValueError(f"`snr` must be a ratio, not its logarithm, but goes down to {bounds[0]:g}")
    snr = widen(snr)
    capped = snr.clamp(max=cast(gamma, snr))
    if target == "eps":
        return torch.where(snr == 0, 1, capped / torch.where(snr == 0, 1, snr))
    return capped if target == "x0" else capped / (snr + 1)


def _check_noising(x0: Tensor, t: Tensor, alpha_bar: Tensor, noise: Tensor) -> None:
    _arguments.matching(x0=x0, noise=noise)
    _arguments.tensors(t=t, alpha_bar=alpha_bar)
    if alpha_bar.ndim != 1:
        raise ValueError(f"`alpha_bar` must hold one number for each time step, not {tuple(alpha_bar.shape)}")
    _arguments.shares("alpha_bar", alpha_bar)
    if t.shape != x0.shape[:1] or t.is_floating_point():
        raise ValueError(f"`t` must hold one integer for each of {len(x0)} rows, not {t.dtype} {tuple(t.shape)}")
    # A negative index would count from the noisiest end without a word.
    if (times := _checks.bounds(t)) and not 0 <= times[0] <= times[1] < len(alpha_bar):
        raise ValueError(f"`t` must index `alpha_bar`, from 0 to {len(alpha_bar) - 1}, but spans {times}")


def _amplitudes(alpha_bar: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """√ᾱ and √(1 − ᾱ), ready to multiply the rows of `x`."""
    kept = alpha_bar.reshape(-1, *[1] * (x.ndim - 1))
    return safe_sqrt(kept).to(x.dtype), safe_sqrt(1 - kept).to(x.dtype)
