"""The evidence lower bound of Kingma and Welling (2014), its terms, and the importance-weighted bound."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives
from fnunsup._numerics import Scalar, cast, row_sums, widen
from fnunsup.objectives import _arguments, _coupling

Likelihood: TypeAlias = str | Callable[[Tensor, Tensor], Tensor]
LIKELIHOODS = ("bernoulli", "gaussian", "categorical")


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

    Args:
        decode: Maps latents to the `output` of `log_likelihood`.
        likelihood: "bernoulli", "gaussian", "categorical" or a function, as in `log_likelihood`.
        beta: The weight of the KL term.
    """
    _arguments.one_number("beta", beta)
    mean, log_variance = _posterior(encode, x)
    _arguments.matching(mean=mean, log_variance=log_variance, noise=noise)
    z = mean + (0.5 * widen(log_variance)).exp() * noise
    reconstruction = log_likelihood(decode(z.to(mean.dtype)), x, likelihood)
    kl = gaussian_kl(mean, log_variance)
    _arguments.matching(reconstruction=reconstruction, kl=kl)
    return reconstruction - cast(beta, kl) * kl, reconstruction, kl


def importance_weighted_bound(
    encode: Callable[[Tensor], tuple[Tensor, Tensor]],
    decode: Callable[[Tensor], Tensor],
    x: Float[Tensor, "rows *features"],
    noise: Float[Tensor, "rows samples *latent"],
    *,
    likelihood: Likelihood,
    beta: Scalar = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(value, reconstruction, kl)` for each row, where value = log meanₖ p(x|zₖ)·(p(zₖ) / q(zₖ|x))^β.

    With β = 1 this is the bound of Burda et al. (2016), whose expectation rises from the ELBO to log p(x)
    with the number of samples. The other two results are those of `elbo`, averaged over the samples.
    `decode` is called once, on [rows·samples, *latent] with each row's samples together.
    """
    _arguments.one_number("beta", beta)
    mean, log_variance = _posterior(encode, x)
    _arguments.matching(mean=mean, log_variance=log_variance)
    _arguments.tensors(noise=noise)
    if noise.ndim < 2 or (len(noise), *noise.shape[2:]) != mean.shape or not noise.shape[1]:
        raise ValueError(
            f"`noise` must be [rows, samples, *latent] for means of {tuple(mean.shape)}, not {tuple(noise.shape)}"
        )
    rows, samples = noise.shape[:2]
    noise, spread = widen(noise), widen(log_variance)[:, None]
    z = mean[:, None] + (0.5 * spread).exp() * noise
    with _collectives.resized(lambda rows: rows * samples):  # or dropout would take the samples for views of the batch
        output = decode(z.flatten(0, 1).to(mean.dtype))
    reconstruction = log_likelihood(output, x.repeat_interleave(samples, 0), likelihood).reshape(rows, samples)
    log_ratio = 0.5 * (noise.square() + spread - z.square()).reshape(rows, samples, -1).sum(2)
    value = (reconstruction + cast(beta, log_ratio) * log_ratio).logsumexp(1) - math.log(samples)
    return value, reconstruction.mean(1), gaussian_kl(mean, log_variance)


def gaussian_kl(mean: Float[Tensor, "rows *latent"], log_variance: Float[Tensor, "rows *latent"]) -> Tensor:
    """KL(N(mean, diag σ²) ‖ N(0, I)) for each row."""
    return 0.5 * row_sums(_twice_kl(mean, log_variance))


def kl_per_dimension(mean: Float[Tensor, "rows *latent"], log_variance: Float[Tensor, "rows *latent"]) -> Tensor:
    """The terms of `gaussian_kl`, in the shape of `mean`."""
    return 0.5 * _twice_kl(mean, log_variance)


def free_bits_kl(
    mean: Float[Tensor, "rows *latent"], log_variance: Float[Tensor, "rows *latent"], floor: Scalar
) -> Tensor:
    """The KL of each row, where a dimension whose mean over the rows is below `floor` nats counts as `floor`.

    Its mean is Σⱼ max(floor, mean KLⱼ), the free bits of Kingma et al. (2016). It couples the rows.
    """
    _arguments.one_number("floor", floor)
    _checks.within("floor", floor, 0)
    _coupling.declare("free_bits")
    kl = kl_per_dimension(mean, log_variance)
    floor = cast(floor, kl)
    return row_sums(torch.where(_collectives.all_gather(kl.detach()).mean(0) < floor, floor, kl))


def log_likelihood(output: Tensor, x: Float[Tensor, "rows *features"], likelihood: Likelihood) -> Tensor:
    """log p(x | output) for each row.

    "bernoulli" reads `output` as logits, and "gaussian" as the mean, with unit variance and the
    constant included. "categorical" reads it as logits [rows, *features, categories], and `x` as
    categories from 0. A callable `(output, x)` gives log-probabilities for each row or each feature.
    """
    if callable(likelihood):
        log_probs = likelihood(output, x)
        _arguments.per_row("likelihood", log_probs, len(x))
        return row_sums(widen(log_probs))
    _checks.choice("likelihood", likelihood, LIKELIHOODS)
    if likelihood == "categorical":
        return _categorical(output, x)
    _arguments.matching(output=output, x=x)
    output = widen(output)
    x = x.to(output.dtype)
    if likelihood == "bernoulli":
        _arguments.unit_range("x", x, "a Bernoulli likelihood", "rescale them, or use likelihood='gaussian'")
        return row_sums(x * output - F.softplus(output, threshold=40))
    return -0.5 * row_sums((x - output).square() + math.log(2 * math.pi))


def _categorical(logits: Tensor, x: Tensor) -> Tensor:
    _arguments.tensors(output=logits, x=x)
    if logits.shape[:-1] != x.shape:
        raise ValueError(
            f"a categorical likelihood needs `output` in the shape of `x`, {tuple(x.shape)}, with a last axis of "
            f"categories, not {tuple(logits.shape)}"
        )
    span = _checks.bounds(widen(x))
    fractions = x.is_floating_point() and _checks.bounds(x.frac())
    if span and (span[0] < 0 or span[1] >= logits.shape[-1] or (fractions and any(fractions))):
        raise ValueError(
            f"a categorical likelihood needs whole numbers from 0 to {logits.shape[-1] - 1}, "
            f"but `x` has values from {span[0]:g} to {span[1]:g}"
        )
    return row_sums(widen(logits).log_softmax(-1).gather(-1, x.long()[..., None]))


def _posterior(encode: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> tuple[Tensor, Tensor]:
    _arguments.tensors(x=x)
    posterior = encode(x)
    if not isinstance(posterior, Sequence) or len(posterior) != 2:  # a tensor of two rows would unpack too
        raise TypeError("`encode` must return (mean, log_variance); split its output with `.chunk(2, dim=-1)`")
    return posterior


def _twice_kl(mean: Tensor, log_variance: Tensor) -> Tensor:
    _arguments.matching(mean=mean, log_variance=log_variance)
    mean, log_variance = widen(mean), widen(log_variance)
    return mean * mean + log_variance.expm1() - log_variance
