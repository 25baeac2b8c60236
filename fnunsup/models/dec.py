"""Deep embedded clustering (Xie, Girshick and Farhadi, 2016), on top of a trained autoencoder.

Codes get soft assignments q_ij ∝ 1 / (1 + ‖z_i − c_j‖²). The encoder and the centres minimise KL(p ‖ q)
against the sharper targets p_ij ∝ q_ij² / f_j, where f_j is the mean of q_ij over the data.

The targets are held still for an interval of steps. No table of them is stored: they come from a frozen copy of
the encoder and the centres. A minibatch cannot supply f, so that is exact at the start, and then moves toward
each batch's mean by the batch's share of the rows. It remembers about an epoch, and is exact for a full batch.

The metrics are "kl", "confidence" (the largest q of a row), and "error" if the decoder is trained too.
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives, _columns, nn, optim, random, tree
from fnunsup._numerics import Scalar, cast
from fnunsup.data.arrays import as_array
from fnunsup.data.augment import Augmentation
from fnunsup.models import autoencoder, kmeans
from fnunsup.models._autoencoder_nets import check_data
from fnunsup.models._inputs import (
    augmented,
    blockwise,
    check_augmentations,
    scaled_floats,
)
from fnunsup.objectives.clustering import expected_log_ratio
from fnunsup.objectives.reconstruction import reconstruction_error
from fnunsup.objectives.soft_clustering import sharpened_targets, student_assignments
from fnunsup.random import Key
from fnunsup.train.descent import descend
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree, summarized

Model = autoencoder.Model


@summarized
class Params(NamedTuple):
    """The functions of `autoencoder` take these too. `algorithm` fills `buffers` with the source of its targets."""

    encoder: Tree
    decoder: Tree
    centers: Float[Tensor, "k latent"]
    buffers: Tree = ()


@_columns.matched("pretrained", "x")
@_columns.fitted_on("x")
def init(model: Model, key: Key, pretrained: autoencoder.Params, x: Any, k: int, **options: Any) -> Params:
    """A trained autoencoder, with the centres that k-means finds among its codes. `options` go to `kmeans.fit`."""
    codes = autoencoder.encode(model, pretrained, x).flatten(1)
    return Params(pretrained.encoder, pretrained.decoder, kmeans.fit(key, codes, k, **options).centers)


@_columns.matched("params", "x")
def probabilities(model: Model, params: Params, x: Any) -> Float[Tensor, "rows k"]:
    """The soft assignments q."""
    return blockwise(
        lambda x: _log_q(model, params.encoder, params.centers, scaled_floats(model, x)).exp(), as_array(x, "x")
    )


def assign(model: Model, params: Params, x: Any) -> Tensor:
    """The cluster of each row: that of the centre nearest to its code."""
    return probabilities(model, params, x).argmax(1)


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    interval: Scalar = 140,
    augment: Augmentation | None = None,
    reconstruction: Scalar | None = None,
) -> Algorithm:
    """Refine the `params` from `init`. Targets come from the clean rows, with the encoder in inference mode.

    Args:
        interval: The steps for which the targets are held still.
        augment: `fn(key, x)`. The changed rows are trained toward the targets of the clean ones (Guo et al., 2018).
        reconstruction: The weight of the autoencoder's error (Guo et al., 2017). Without one the decoder is left
            as it was, and no longer matches the encoder.
    """
    _checks.within("interval", interval, 1)
    check_augmentations(augment=augment)
    if reconstruction is not None:
        _checks.within("reconstruction", reconstruction, 0)

    def scored(params: Params, x: Tensor, targets: Tensor, *keys: Key | None) -> tuple[Tensor, Info, Params]:
        code, encoder = nn.forward(model.encoder, params.encoder, x, keys[0])
        losses = -expected_log_ratio(student_assignments(params.centers, code.flatten(1)), targets)
        confidence = student_assignments(params.centers.detach(), code.detach().flatten(1)).amax(1).exp()
        info, decoder = {"kl": losses, "confidence": confidence}, params.decoder
        if reconstruction is not None:
            output, decoder = nn.forward(model.decoder, decoder, code, keys[1])
            info["error"] = reconstruction_error(output, x, model.loss)
            losses = losses + cast(reconstruction, losses) * info["error"]
        return losses, info, params._replace(encoder=encoder, decoder=decoder)

    def loss(params: Params, key: Key, x: Tensor) -> tuple[Tensor, Info, Params]:
        augment_key, *keys = random.split(key, 3)
        x, old, live = scaled_floats(model, x), params.buffers, (params.encoder, params.centers)
        due = old["age"] >= interval
        frozen = tree.map(lambda new, kept: torch.where(due, new.detach(), kept), live, old["frozen"])
        log_q = _log_q(model, frozen[0], frozen[1], x)
        share = (_collectives.total_rows(len(x)) / old["rows"].double()).clamp(max=1)
        frequencies = torch.lerp(old["frequencies"], _collectives.all_gather(log_q).double().exp().mean(0), share)
        params = params._replace(
            buffers={**old, "frozen": frozen, "age": torch.where(due, 0, old["age"]) + 1, "frequencies": frequencies}
        )
        return scored(params, augmented(augment, augment_key, x), sharpened_targets(log_q, frequencies), *keys)

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        check_data(model, x, "held_out")
        x = scaled_floats(model, x)
        encoder, centers = params.buffers["frozen"]
        targets = sharpened_targets(_log_q(model, encoder, centers, x), params.buffers["frequencies"])
        return scored(params, x, targets, None, None)[1]

    wrt = ("encoder", "centers") if reconstruction is None else None
    descent = descend(loss, None, optimizer, wrt=wrt, evaluate=evaluate)

    def start(key: Key, data: Tensor, params: Params | None = None) -> State:
        if not isinstance(params, Params):
            raise TypeError("DEC refines a trained autoencoder; pass params=dec.init(model, key, pretrained, x, k)")
        check_data(model, data, "data")
        buffers = {
            "frozen": tree.map(torch.clone, (params.encoder, params.centers)),
            "age": torch.full((), 0, device=key.device),
            "rows": torch.full((), len(data), device=key.device),
            # In float32, a small batch's share of a large data set would be lost to rounding.
            "frequencies": probabilities(model, params, data).double().mean(0),
        }
        return descent.init(key, data, params._replace(buffers=buffers))

    return descent._replace(init=start)


def _log_q(model: Model, encoder: Tree, centers: Tensor, x: Tensor) -> Tensor:
    return student_assignments(centers, model.encoder.apply(encoder, x).flatten(1))
