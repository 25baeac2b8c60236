"""The evidence lower bound of Kingma and Welling (2014), and its two terms."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import Scalar, cast, row_sums, widen
from fnunsup.objectives import _arguments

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
    _arguments.tensors(x=x)
    _arguments.one_number("beta", beta)
    code = encode(x)
    if not isinstance(code, Sequence) or len(code) != 2:  # a tensor of two rows would unpack too
        raise TypeError("`encode` must return (mean, log_variance); split its output with `.chunk(2, dim=-1)`")
    mean, log_variance = code
    _arguments.matching(mean=mean, log_variance=log_variance, noise=noise)
    z = mean + (0.5 * widen(log_variance)).exp() * noise
    reconstruction = log_likelihood(decode(z.to(mean.dtype)), x, likelihood)
    kl = gaussian_kl(mean, log_variance)
    _arguments.matching(reconstruction=reconstruction, kl=kl)
    return reconstruction - cast(beta, kl) * kl, reconstruction, kl


def gaussian_kl(mean: Float[Tensor, "rows *latent"], log_variance: Float[Tensor, "rows *latent"]) -> Tensor:
    """KL(N(mean, diag σ²) ‖ N(0, I)) for each row."""
    _arguments.matching(mean=mean, log_variance=log_variance)
    mean, log_variance = widen(mean), widen(log_variance)
    return 0.5 * row_sums(mean * mean + log_variance.expm1() - log_variance)


def log_likelihood(output: Tensor, x: Float[Tensor, "rows *features"], likelihood: Likelihood) -> Tensor:
    """log p(x | output) for each row.

    "bernoulli" reads `output` as logits, and "gaussian" as the mean, with unit variance and the
    constant included. A callable `(output, x)` gives log-probabilities for each row or each feature.
    """
    if callable(likelihood):
        log_probs = likelihood(output, x)
        _arguments.per_row("likelihood", log_probs, len(x))
        return row_sums(widen(log_probs))
    _checks.choice("likelihood", likelihood, ("bernoulli", "gaussian"))
    _arguments.matching(output=output, x=x)
    output = widen(output)
    x = x.to(output.dtype)
    if likelihood == "bernoulli":
        # Outside [0, 1] this has no maximum, and training would run away. The slack is for rounding.
        if (span := _arguments.bounds(x)) and (span[0] < -1e-3 or span[1] > 1 + 1e-3):
            raise ValueError(
                f"a Bernoulli likelihood needs values in [0, 1], but `x` has some from {span[0]:g} to {span[1]:g}; "
                "rescale them, or use likelihood='gaussian'"
            )
        return row_sums(x * output - F.softplus(output, threshold=40))
    return -0.5 * row_sums((x - output).square() + math.log(2 * math.pi))
