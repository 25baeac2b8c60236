"""Deep embedded clustering (Xie, Girshick and Farhadi, 2016), on top of a trained autoencoder.

Codes get soft assignments q_ij ∝ 1 / (1 + ‖z_i − c_j‖²). The encoder and the centres minimise KL(p ‖ q)
against the sharper targets p_ij ∝ q_ij² / f_j, where f_j is the mean of q_ij over the data.

A minibatch cannot supply f, so it is kept in the params: exact at the start, and then moved toward each batch's
mean by the batch's share of the rows. It remembers about an epoch, and without minibatches it is the paper's f.

The metrics are "kl", "confidence" (the largest q of a row), and "error" if the decoder is trained too.
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, nn, optim, random
from fnunsup._numerics import Scalar, cast
from fnunsup.models import autoencoder, kmeans
from fnunsup.models._blockwise import blockwise, checked
from fnunsup.models._changes import Change, changed, check_changes
from fnunsup.objectives.reconstruction import reconstruction_error
from fnunsup.objectives.soft_clustering import cluster_kl, sharpened_targets, student_assignments
from fnunsup.random import Key
from fnunsup.train.descent import descend
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree

Model = autoencoder.Model


class Params(NamedTuple):
    """The functions of `autoencoder` take these too. `buffers` holds the "frequencies" f and the count of "rows"."""

    encoder: Tree
    decoder: Tree
    centers: Float[Tensor, "k latent"]
    buffers: dict[str, Tensor]


def init(model: Model, pretrained: autoencoder.Params, key: Key, x: Any, k: int, **options: Any) -> Params:
    """A trained autoencoder, with the centres that k-means finds among its codes. `options` go to `kmeans.fit`."""
    codes = autoencoder.encode(model, pretrained, x).flatten(1)
    centers = kmeans.fit(key, codes, k, **options).centers
    q = blockwise(lambda z: student_assignments(centers, z).exp(), codes, width=k)
    return Params(pretrained.encoder, pretrained.decoder, centers, _buffers(q))


def probabilities(model: Model, params: Params, x: Any) -> Float[Tensor, "rows k"]:
    """The soft assignments q."""
    return blockwise(lambda x: _log_q(model, params, autoencoder.scaled(model, x)).exp(), checked(x))


def assign(model: Model, params: Params, x: Any) -> Tensor:
    """The cluster of each row: that of the centre nearest to its code."""
    return probabilities(model, params, x).argmax(1)


def algorithm(
    model: Model, optimizer: optim.Optimizer, *, augment: Change | None = None, reconstruction: Scalar | None = None
) -> Algorithm:
    """Refine the `params` from `init`. Targets come from the clean rows, with the encoder in inference mode.

    Args:
        augment: `fn(key, x)`. The changed rows are trained toward the targets of the clean ones (Guo et al., 2018).
        reconstruction: The weight of the autoencoder's error (Guo et al., 2017). Without one the decoder is left
            as it was, and no longer matches the encoder.
    """
    check_changes(augment=augment)
    if reconstruction is not None:
        _checks.within("reconstruction", reconstruction, 0)

    def loss(params: Params, key: Key, x: Tensor) -> tuple[Tensor, Info, Params]:
        augment_key, encoder_key, decoder_key = random.split(key, 3)
        x = autoencoder.scaled(model, x)
        log_q = _log_q(model, params, x).detach()
        rows, frequencies = params.buffers["rows"], params.buffers["frequencies"]
        share = (len(x) / rows.to(frequencies.dtype)).clamp(max=1)
        frequencies = frequencies + share * (log_q.exp().to(frequencies.dtype).mean(0) - frequencies)
        x = changed(augment, augment_key, x)
        code, encoder = nn.forward(model.encoder, params.encoder, x, encoder_key)
        losses = cluster_kl(params.centers, code.flatten(1), sharpened_targets(log_q, frequencies))
        info, decoder = {"kl": losses, "confidence": log_q.amax(1).exp()}, params.decoder
        if reconstruction is not None:
            output, decoder = nn.forward(model.decoder, decoder, code, decoder_key)
            info["error"] = reconstruction_error(output, x, model.loss)
            losses = losses + cast(reconstruction, losses) * info["error"]
        return losses, info, Params(encoder, decoder, params.centers, {"frequencies": frequencies, "rows": rows})

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        _checks.one_array("held_out", x)
        code = model.encoder.apply(params.encoder, x := autoencoder.scaled(model, x))
        log_q = student_assignments(params.centers, code.flatten(1))
        targets = sharpened_targets(log_q, params.buffers["frequencies"])
        info = {"kl": cluster_kl(params.centers, code.flatten(1), targets), "confidence": log_q.amax(1).exp()}
        if reconstruction is not None:
            info["error"] = reconstruction_error(model.decoder.apply(params.decoder, code), x, model.loss)
        return info

    wrt = ("encoder", "centers") if reconstruction is None else None
    descent = descend(loss, None, optimizer, wrt=wrt, evaluate=evaluate)

    def start(key: Key, data: Tensor, params: Params | None = None) -> State:
        if not isinstance(params, Params):
            raise TypeError(
                "DEC refines a trained autoencoder; pass params=dec.init(model, pretrained_params, key, x, k)"
            )
        autoencoder.check_data(model, data, "data")
        # Taken afresh, since the data need not be those that `init` saw.
        return descent.init(key, data, params._replace(buffers=_buffers(probabilities(model, params, data))))

    return descent._replace(init=start)


def _log_q(model: Model, params: Params, x: Tensor) -> Tensor:
    return student_assignments(params.centers, model.encoder.apply(params.encoder, x).flatten(1))


def _buffers(q: Tensor) -> dict[str, Tensor]:
    # In float32, a small batch's share of a large data set would be lost to rounding.
    return {"frequencies": q.double().mean(0), "rows": torch.full((), len(q), device=q.device)}
