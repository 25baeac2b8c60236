"""The error of an autoencoder, and the penalties that make it sparse or contractive."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives
from fnunsup._numerics import Scalar, row_sums, widen
from fnunsup.objectives import _arguments, _coupling

LOSSES = ("mse", "cross_entropy")


def reconstruction_error(output: Tensor, x: Float[Tensor, "rows *features"], loss: str = "mse") -> Tensor:
    """Each row's mean over features of the squared error ("mse"), or of the binary "cross_entropy" in nats.

    For the cross-entropy, `output` holds logits and `x` must lie in [0, 1].
    """
    _checks.choice("loss", loss, LOSSES)
    _arguments.matching(output=output, x=x)
    output, x = widen(output), widen(x)
    x = x.to(output.dtype)
    if loss == "mse":
        errors = (output - x).square()
    else:
        _arguments.unit_range("x", x, "the cross-entropy", "rescale them, or use loss='mse'")
        errors = torch.nn.functional.softplus(output, threshold=40) - x * output
    return row_sums(errors) / x.shape[1:].numel()


def l1_sparsity(code: Float[Tensor, "rows *units"]) -> Tensor:
    """Σ |code| for each row."""
    _arguments.tensors(code=code)
    return row_sums(widen(code).abs())


def kl_sparsity(code: Float[Tensor, "rows *units"], target: Scalar) -> Tensor:
    """Σ_j KL(Bernoulli(target) ‖ Bernoulli(ρ_j)), where ρ_j is the mean of unit j over the rows: one scalar.

    `code` holds the latents, which must lie in [0, 1], as after a sigmoid.
    """
    _arguments.tensors(code=code)
    _arguments.one_number("target", target)
    _checks.within("target", target, 0, 1, open_low=True)
    code = _collectives.all_gather(widen(code))
    _arguments.unit_range("code", code, "a target activity", "end the encoder with a sigmoid, or use the L1 penalty")
    target = torch.as_tensor(target, dtype=code.dtype, device=code.device)
    # The floor keeps the value and gradient of a saturated unit finite.
    on, off = (share.mean(0).clamp(min=1e-12) for share in (code, 1 - code))
    return (target * (target / on).log() + (1 - target) * ((1 - target) / off).log()).sum()


def contraction(
    encode: Callable[[Tensor], Tensor], x: Float[Tensor, "rows *features"], noise: Tensor | None = None
) -> Tensor:
    """The squared Frobenius norm of the Jacobian of `encode` at each row (Rifai et al., 2011).

    The exact value takes a backward pass for each latent unit, and refuses an `encode` that couples
    rows. With `noise` shaped like the latents, of independent entries with mean 0 and variance 1, one pass
    gives the unbiased estimate ‖noiseᵀ·J‖². If rows are coupled, as by batch norm, the estimates' sum is
    unbiased for the Jacobian of the whole batch.
    """
    _arguments.tensors(x=x)
    code, pull_back = torch.func.vjp(encode, x if x.is_floating_point() else widen(x))[:2]
    _arguments.per_row("encode", code, len(x))

    def along(direction: Tensor) -> Tensor:
        return row_sums(widen(pull_back(direction.to(code.dtype).expand_as(code))[0]).square())

    if noise is not None:
        _arguments.matching(code=code, noise=noise)
        return along(noise)
    _coupling.check_slopes("encode", code, pull_back)
    units = torch.eye(code.shape[1:].numel(), dtype=code.dtype, device=code.device)
    return torch.func.vmap(along, chunk_size=32)(units.view(-1, *code.shape[1:])).sum(0)
