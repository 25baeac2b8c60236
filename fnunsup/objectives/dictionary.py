"""The losses of a TopK sparse autoencoder (Gao et al., 2024), which writes each row as a sum of k directions."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import widen
from fnunsup.objectives import _arguments, _top_k


def top_k_errors(
    x: Float[Tensor, "rows features"],
    encoder: Float[Tensor, "latents features"],
    encoder_bias: Float[Tensor, " latents"],
    decoder: Float[Tensor, "latents features"],
    bias: Float[Tensor, " features"],
    k: int | Tensor,
    *,
    dead: Bool[Tensor, " latents"] | None = None,
    aux_k: int | Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's error and auxiliary error, as means of squares over the features, and which latents fired in any row.

    With a = (x − bias)·encoderᵀ + encoder_bias, and D the decoder with its rows at unit length, the error is
    e = x − bias − TopK(a)·D. TopK keeps those of the k largest entries that are positive. The auxiliary error is
    what is left of e by the `aux_k` largest dead latents, with no gradient through e. It is 0 if none is dead.
    Those may be negative, unlike in the paper's code: a dead latent is often negative on every row, and would stay so.

    On a CPU only the encoder's product is dense. The decoder and the gradients touch k latents of each row.

    Args:
        x: The rows.
        encoder, encoder_bias, decoder, bias: The weights, with a row for each latent.
        k: The latents that a row may use, at most the number of features. It may be a tensor with one for each run.
        dead: Which latents are dead. By default none is.
        aux_k: The dead latents that a row may use, by default half the number of features.

    >>> eye, zeros = torch.eye(2), torch.zeros(2)
    >>> top_k_errors(torch.tensor([[3.0, 1.0]]), eye, zeros, eye, zeros, k=1)
    (tensor([0.5000]), tensor([0.]), tensor([ True, False]))
    """
    _arguments.tensors(x=x, encoder=encoder, encoder_bias=encoder_bias, decoder=decoder, bias=bias)
    _checks.same_shape(encoder=encoder, decoder=decoder)
    if x.ndim != 2 or decoder.shape[1:] != x.shape[1:]:
        shapes = f"{list(x.shape)} and {list(decoder.shape)}"
        raise ValueError(f"`x` must be [rows, features] and `decoder` [latents, features], not {shapes}")
    latents, features = decoder.shape
    dead = x.new_zeros(latents, dtype=torch.bool) if dead is None else dead
    for name, vector, size in (
        ("encoder_bias", encoder_bias, latents),
        ("bias", bias, features),
        ("dead", dead, latents),
    ):
        if vector.shape != (size,):
            raise ValueError(f"`{name}` must have shape [{size}], not {list(vector.shape)}")
    if dead.dtype != torch.bool:
        raise TypeError(f"`dead` must be a boolean mask, not {dead.dtype}")
    aux_k = max(1, min(latents, features // 2)) if aux_k is None else aux_k
    check_counts(latents, features, k=k, aux_k=aux_k)
    dtype = torch.promote_types(widen(bias).dtype, x.dtype)
    arrays = x.to(dtype), encoder.to(dtype), encoder_bias.to(dtype), decoder.to(dtype), bias.to(dtype)
    if not x.is_cpu:  # the sparse form reads values, for which a GPU would have to wait
        return _dense(*arrays, dead, k, aux_k)
    return _top_k.sparsely(_dense, *arrays, dead, *(torch.as_tensor(own, device=x.device) for own in (k, aux_k)))


def keep_top(values: Tensor, k: int | Tensor, most: int) -> Tensor:
    """`values` with 0 for all but each row's `k` largest. A tensor `k` is at most `most`."""
    top, index = values.topk(most if isinstance(k, Tensor) else k)
    kept = torch.arange(top.shape[-1], device=values.device) < k
    return torch.zeros_like(values).scatter(-1, index, torch.where(kept, top, 0))


def check_counts(latents: int, features: int, **counts: int | Tensor) -> None:
    for name, count in counts.items():
        if not isinstance(count, Tensor):
            _checks.count(name, count)
        elif count.ndim or _checks.anywhere(count % 1 != 0):
            raise ValueError(f"`{name}` must be one whole number for each run")
        outside = (count < 1) | (count > min(latents, features))
        if _checks.anywhere(outside) if isinstance(outside, Tensor) else outside:
            raise ValueError(f"`{name}` must be at least 1, and at most the {latents} latents and {features} features")


def _dense(
    x: Tensor,
    encoder: Tensor,
    encoder_bias: Tensor,
    decoder: Tensor,
    bias: Tensor,
    dead: Tensor,
    k: int | Tensor,
    aux_k: int | Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    centered, directions, most = x - bias, F.normalize(decoder), min(decoder.shape)
    activations = centered @ encoder.T + encoder_bias
    z = keep_top(activations, k, most).relu()
    error = centered - z @ directions
    revived = torch.where(dead, keep_top(torch.where(dead, activations, -torch.inf), aux_k, most), 0)
    left = error.detach() - revived @ directions
    return error.square().mean(1), dead.any() * left.square().mean(1), (z > 0).any(0)
