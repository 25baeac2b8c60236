"""The evidence lower bound of Kingma and Welling (2014), and its two terms."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import Scalar, cast, row_sums, widen

Likelihood: TypeAlias = str | Callable[[Tensor, Tensor], Tensor]


def elbo(
    encode: Callable[[Tensor], tuple[Tensor, Tensor]],
    decode: Callable[[Tensor], Tensor],
    x: Float[Tensor, "rows *features"],
    noise: Float[Tensor, "rows *latent"],
    *,
    likelihood: Likelihood,
    beta: Scalar = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(value, reconstruction, kl)` for each row, where value = reconstruction − β·kl is to be maximised.

    `encode(x)` gives the mean and log-variance of q(z|x), and `noise` is standard normal. The
    reconstruction is log p(x|z) at z = mean + σ·noise; see `log_likelihood`.
    """
    mean, log_variance = encode(x)
    _checks.same_shape(mean=mean, log_variance=log_variance, noise=noise)
    z = mean + (0.5 * widen(log_variance)).exp() * noise
    reconstruction = log_likelihood(decode(z.to(mean.dtype)), x, likelihood)
    kl = gaussian_kl(mean, log_variance)
    _checks.same_shape(reconstruction=reconstruction, kl=kl)
    return reconstruction - cast(beta, kl) * kl, reconstruction, kl


def gaussian_kl(mean: Float[Tensor, "rows *latent"], log_variance: Float[Tensor, "rows *latent"]) -> Tensor:
    """KL(N(mean, diag σ²) ‖ N(0, I)) for each row."""
    _checks.same_shape(mean=mean, log_variance=log_variance)
    mean, log_variance = widen(mean), widen(log_variance)
    return 0.5 * row_sums(mean * mean + log_variance.expm1() - log_variance)


def log_likelihood(output: Tensor, x: Float[Tensor, "rows *features"], likelihood: Likelihood) -> Tensor:
    """log p(x | output) for each row.

    "bernoulli" reads `output` as logits, and "gaussian" as the mean, with unit variance and the
    constant included. A callable `(output, x)` gives log-probabilities for each row or each feature.
    """
    if callable(likelihood):
        return row_sums(likelihood(output, x))
    _checks.choice("likelihood", likelihood, ("bernoulli", "gaussian"))
    _checks.same_shape(output=output, x=x)
    output = widen(output)
    x = x.to(output.dtype)
    if likelihood == "bernoulli":
        return row_sums(x * output - F.softplus(output, threshold=40))
    return -0.5 * row_sums((x - output).square() + math.log(2 * math.pi))
