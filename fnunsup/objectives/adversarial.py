"""The value of the GAN game (Goodfellow et al., 2014) and the gradient penalty (Gulrajani et al., 2017)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import row_sums, safe_sqrt, widen


def minimax(real_logits: Float[Tensor, " rows"], fake_logits: Float[Tensor, " rows"]) -> Tensor:
    """log D(real) + log(1 − D(fake)) for each pair: the critic maximises it, the generator minimises it.

    Logits of shape [rows, 1] work too.
    """
    _checks.same_shape(real_logits=real_logits, fake_logits=fake_logits)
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
    _checks.same_shape(real=real, fake=fake)
    if len(mix) != len(real) or mix.numel() != len(real):
        raise ValueError(f"`mix` must hold one number for each of {len(real)} rows, not {tuple(mix.shape)}")
    mix = mix.reshape(-1, *[1] * (real.ndim - 1))
    slopes = torch.func.grad(lambda x: critic(x).sum())(mix * real + (1 - mix) * fake)
    return (safe_sqrt(row_sums(widen(slopes).square())) - 1).square()
