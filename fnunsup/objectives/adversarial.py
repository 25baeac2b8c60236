"""The losses of the GAN game, and the penalties on a critic's gradient."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import float_dtype, row_sums, safe_sqrt, widen
from fnunsup.objectives import _arguments, _coupling

LOSSES = ("non_saturating", "minimax", "hinge", "wasserstein")


def minimax(real_logits: Float[Tensor, " rows"], fake_logits: Float[Tensor, " rows"]) -> Tensor:
    """log D(real) + log(1 − D(fake)) for each pair: the critic maximises it, the generator minimises it.

    Logits of shape [rows, 1] work too.
    """
    real, fake = _paired(real_logits, fake_logits)
    return -(F.softplus(-real, threshold=40) + F.softplus(fake, threshold=40))


def critic_loss(real_logits: Float[Tensor, " rows"], fake_logits: Float[Tensor, " rows"], loss: str) -> Tensor:
    """What the critic minimises for each pair of scores r and f.

    "non_saturating" and "minimax" (Goodfellow et al., 2014): −`minimax`. "hinge" (Lim and Ye, 2017):
    max(0, 1 − r) + max(0, 1 + f). "wasserstein" (Arjovsky et al., 2017): f − r, which has a minimum only
    if the critic's slope is limited.
    """
    _checks.choice("loss", loss, LOSSES)
    if loss in ("non_saturating", "minimax"):
        return -minimax(real_logits, fake_logits)
    real, fake = _paired(real_logits, fake_logits)
    return (1 - real).relu() + (1 + fake).relu() if loss == "hinge" else fake - real


def generator_loss(fake_logits: Float[Tensor, " rows"], loss: str) -> Tensor:
    """What the generator minimises for each score f, with D = sigmoid(f).

    "non_saturating": −log D. "minimax": log(1 − D). "hinge" and "wasserstein": −f.
    """
    _checks.choice("loss", loss, LOSSES)
    _arguments.tensors(fake_logits=fake_logits)
    fake = _scores("fake_logits", fake_logits)
    if loss == "non_saturating":
        return F.softplus(-fake, threshold=40)
    return -F.softplus(fake, threshold=40) if loss == "minimax" else -fake


def gradient_penalty(
    critic: Callable[[Tensor], Tensor],
    real: Float[Tensor, "rows *features"],
    fake: Float[Tensor, "rows *features"],
    mix: Float[Tensor, " rows"],
) -> Tensor:
    """(‖∇critic‖ − 1)² at mix·real + (1 − mix)·fake for each row (Gulrajani et al., 2017), to be minimised.

    `mix` is uniform noise. A critic that couples rows, as batch norm does in training, is refused.

    Args:
        critic: A function from a batch to a score for each row.
        real, fake: Batches of one shape.
    """
    _arguments.matching(real=real, fake=fake)
    _arguments.tensors(mix=mix)
    if mix.shape[:1] != real.shape[:1] or mix.numel() != len(real):
        raise ValueError(f"`mix` must hold one number for each of {len(real)} rows, not {tuple(mix.shape)}")
    mix = mix.reshape(-1, *[1] * (real.ndim - 1))
    given_dtype = next((x.dtype for x in (fake, real) if x.is_floating_point()), float_dtype(mix))
    between = (mix * widen(real) + (1 - mix) * widen(fake)).to(given_dtype)
    return (safe_sqrt(_squared_slopes(critic, between)) - 1).square()


def r1_penalty(critic: Callable[[Tensor], Tensor], real: Float[Tensor, "rows *features"]) -> Tensor:
    """½‖∇critic‖² at each real row (Mescheder et al., 2018), so that its weight is that paper's γ.

    A critic that couples rows, as batch norm does in training, is refused.
    """
    _arguments.tensors(real=real)
    return 0.5 * _squared_slopes(critic, real if real.is_floating_point() else widen(real))


def _squared_slopes(critic: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    def total_score(x: Tensor) -> Tensor:
        scores = critic(x)
        _arguments.per_row("critic", scores, len(x))  # a mean would shrink every slope
        if scores.requires_grad:
            pull_back = partial(torch.autograd.grad, scores, x, retain_graph=True, materialize_grads=True)
            _coupling.check_slopes("critic", scores, pull_back)
        return scores.sum()

    return row_sums(widen(torch.func.grad(total_score)(x)).square())


def _paired(real_logits: Tensor, fake_logits: Tensor) -> tuple[Tensor, Tensor]:
    _arguments.matching(real_logits=real_logits, fake_logits=fake_logits)
    return _scores("real_logits", real_logits), _scores("fake_logits", fake_logits)


def _scores(name: str, logits: Tensor) -> Tensor:
    if not logits.ndim or logits.shape[1:] not in ((), (1,)):
        raise ValueError(f"`{name}` must hold one logit per row, not {tuple(logits.shape)}")
    return widen(logits).flatten()
