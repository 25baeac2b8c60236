"""The denoising loss of diffusion models (Ho et al., 2020; the v target is Salimans and Ho's, 2022)."""

from collections.abc import Callable

from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import row_sums, safe_sqrt, widen
from fnunsup.objectives import _arguments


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
    """
    _checks.choice("target", target, ("eps", "x0", "v"))
    _arguments.matching(x0=x0, noise=noise)
    _arguments.tensors(t=t, alpha_bar=alpha_bar)
    if alpha_bar.ndim != 1:
        raise ValueError(f"`alpha_bar` must hold one number for each time step, not {tuple(alpha_bar.shape)}")
    if t.shape != x0.shape[:1] or t.is_floating_point():
        raise ValueError(f"`t` must hold one integer for each of {len(x0)} rows, not {t.dtype} {tuple(t.shape)}")
    # A negative index would count from the noisiest end without a word.
    if (times := _arguments.bounds(t)) and not 0 <= times[0] <= times[1] < len(alpha_bar):
        raise ValueError(f"`t` must index `alpha_bar`, from 0 to {len(alpha_bar) - 1}, but spans {times}")
    given_dtype = x0.dtype if x0.is_floating_point() else noise.dtype
    x0, noise = widen(x0), widen(noise)
    kept = widen(alpha_bar)[t.long()].reshape(-1, *[1] * (x0.ndim - 1))
    signal, spread = safe_sqrt(kept).to(x0.dtype), safe_sqrt(1 - kept).to(x0.dtype)
    prediction = denoise((signal * x0 + spread * noise).to(given_dtype), t)
    _arguments.matching(prediction=prediction, x0=x0)
    wanted = noise if target == "eps" else x0 if target == "x0" else signal * noise - spread * x0
    return row_sums((prediction - wanted).square())
