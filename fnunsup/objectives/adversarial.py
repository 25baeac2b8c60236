"""The value of the GAN game (Goodfellow et al., 2014) and the gradient penalty (Gulrajani et al., 2017)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from fnunsup._numerics import row_sums, safe_sqrt, widen
from fnunsup.objectives import _arguments


def minimax(real_logits: Float[Tensor, " rows"], fake_logits: Float[Tensor, " rows"]) -> Tensor:
    """log D(real) + log(1 − D(fake)) for each pair: the critic maximises it, the generator minimises it.

    Logits of shape [rows, 1] work too.
    """
    _arguments.matching(real_logits=real_logits, fake_logits=fake_logits)
    if real_logits.shape[1:] not in ((), (1,)):
        raise ValueError(f"`real_logits` must hold one logit per row, not {tuple(real_logits.shape)}")
    return -row_sums(F.softplus(-widen(real_logits), threshold=40) + F.softplus(widen(fake_logits), threshold=40))


def gradient_penalty(
    critic: Callable[[Tensor], Tensor],
    real: Float[Tensor, "rows *features"],
    fake: Float[Tensor, "rows *features"],
    mix: Float[Tensor, " rows"],
) -> Tensor:
    """(‖∇critic‖ − 1)² at mix·real + (1 − mix)·fake for each row, to be minimised.

    `mix` is uniform noise. The critic must score each row on its own, so it cannot use batch norm.
    """
    _arguments.matching(real=real, fake=fake)
    _arguments.tensors(mix=mix)
    if mix.shape[:1] != real.shape[:1] or mix.numel() != len(real):
        raise ValueError(f"`mix` must hold one number for each of {len(real)} rows, not {tuple(mix.shape)}")
    mix = mix.reshape(-1, *[1] * (real.ndim - 1))
    given_dtype = next(x.dtype for x in (fake, real, widen(mix)) if x.is_floating_point())

    def total_score(x: Tensor) -> Tensor:
        scores = critic(x)
        _arguments.per_row("critic", scores, len(x))  # a mean would shrink every slope
        return scores.sum()

    slopes = torch.func.grad(total_score)((mix * widen(real) + (1 - mix) * widen(fake)).to(given_dtype))
    return (safe_sqrt(row_sums(widen(slopes).square())) - 1).square()
