"""Deep embedded clustering (Xie, Girshick and Farhadi, 2016), on top of a trained autoencoder.

Embeddings z get soft assignments q_ij ∝ 1 / (1 + ‖z_i − c_j‖²). The encoder and the centres minimise KL(p ‖ q)
against the sharper targets p_ij ∝ q_ij² / f_j, where the cluster frequency f_j is the mean of q_ij over the data.

The targets are held fixed for an interval of steps. No table of them is stored: they come from a frozen copy of
the encoder and the centres. A minibatch cannot supply f, so f is exact at the start, and then moves toward each
batch's mean by the batch's share of the rows. It averages over about an epoch, and is exact for a full batch.

The metrics are "kl", "confidence" (the largest q of a row), and "error" if the decoder is trained too.

>>> import fnunsup as fu
>>> key, model = fu.random.key(0), autoencoder.mlp(4, [], 2)
>>> x = fu.random.normal(key, (40, 4)) + 10 * (torch.arange(40) < 10)[:, None]
>>> pretrained = fu.fit(key, autoencoder.algorithm(model, fu.optim.adam()), x, steps=3, progress=False).params
>>> start = init(model, key, pretrained, x, k=2, restarts=1)
>>> run = fu.fit(key, algorithm(model, fu.optim.adam()), x, params=start, steps=3, progress=False)
>>> sorted(assign(model, run.params, x).bincount().tolist())
[10, 30]
"""

from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives, _columns, nn, optim, random, tree
from fnunsup._numerics import Scalar, cast
from fnunsup.data.arrays import as_array
from fnunsup.data.augment import Augmentation
from fnunsup.models import autoencoder, kmeans
from fnunsup.models._shared.inputs import augmented, blockwise, check_augmentations, scaled_floats
from fnunsup.objectives.clustering import expected_log_ratio, sharpened_targets, student_assignments
from fnunsup.objectives.reconstruction import reconstruction_error
from fnunsup.random import Key
from fnunsup.train.descent import descend
from fnunsup.train.engine.step import on_device_of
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
    """A trained autoencoder, with the centres that k-means finds among its embeddings.

    Args:
        pretrained: The params of the trained autoencoder.
        x: The examples to cluster.
        k: The number of clusters.
        **options: Those of `kmeans.fit`.
    """
    embeddings = autoencoder.encode(model, pretrained, x).flatten(1)
    return Params(pretrained.encoder, pretrained.decoder, kmeans.fit(key, embeddings, k, **options).centers)


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tensor,
    *,
    interval: Scalar = 140,
    augment: Augmentation | None = None,
    reconstruction: Scalar | None = None,
) -> tuple[Tensor, Info, Params]:
    """The training loss of each row, its parts, and the new state of the networks and the targets.

    The params from `init` hold no frozen copy yet, so their targets come from themselves and from `batch` alone.

    Args:
        batch: The examples.
        interval, augment, reconstruction: As in `algorithm`.
    """
    augment_key, *layer_keys = random.split(on_device_of(key, batch), 3)
    x = scaled_floats(model, batch)
    log_q, frequencies, buffers = _target_source(model, params, x, interval)
    x, targets = augmented(augment, augment_key, x), sharpened_targets(log_q, frequencies)
    return _scored(model, params._replace(buffers=buffers), x, targets, reconstruction, *layer_keys)


def _target_source(model: Model, params: Params, x: Tensor, interval: Scalar) -> tuple[Tensor, Tensor, Tree]:
    """log q under the frozen copy, which is renewed every `interval` steps, the frequencies f, and the new buffers."""
    old, live = params.buffers, (params.encoder, params.centers)
    if not old:
        log_q = _log_q(model, params.encoder, params.centers, x).detach()
        return log_q, _batch_frequencies(log_q), old
    due = old["age"] >= interval
    frozen = tree.map(lambda new, kept: torch.where(due, new.detach(), kept), live, old["frozen"])
    log_q = _log_q(model, frozen[0], frozen[1], x)
    share = (_collectives.total_rows(len(x)) / old["rows"].double()).clamp(max=1)
    frequencies = torch.lerp(old["frequencies"], _batch_frequencies(log_q), share)
    age = torch.where(due, 0, old["age"]) + 1
    return log_q, frequencies, {**old, "frozen": frozen, "age": age, "frequencies": frequencies}


def _scored(
    model: Model,
    params: Params,
    x: Tensor,
    targets: Tensor,
    reconstruction: Scalar | None,
    encoder_key: Key | None = None,
    decoder_key: Key | None = None,
) -> tuple[Tensor, Info, Params]:
    """KL(targets ‖ q) of scaled rows, plus any reconstruction error. Without keys it is in inference mode."""
    z, encoder = nn.forward(model.encoder, params.encoder, x, encoder_key)
    losses = -expected_log_ratio(student_assignments(params.centers, z.flatten(1)), targets)
    confidence = student_assignments(params.centers.detach(), z.detach().flatten(1)).amax(1).exp()
    info, decoder = {"kl": losses, "confidence": confidence}, params.decoder
    if reconstruction is not None:
        output, decoder = nn.forward(model.decoder, decoder, z, decoder_key)
        info["error"] = reconstruction_error(output, x, model.loss)
        losses = losses + cast(reconstruction, losses) * info["error"]
    return losses, info, params._replace(encoder=encoder, decoder=decoder)


@_columns.matched("params", "x")
def probabilities(model: Model, params: Params, x: Any) -> Float[Tensor, "rows k"]:
    """The soft assignments q.

    Args:
        x: The examples.
    """
    return blockwise(
        lambda x: _log_q(model, params.encoder, params.centers, scaled_floats(model, x)).exp(), as_array(x, "x")
    )


def assign(model: Model, params: Params, x: Any) -> Tensor:
    """The cluster of each row: that of the centre nearest to its embedding.

    Args:
        x: The examples.
    """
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
        optimizer: One of `fu.optim`.
        interval: The number of steps for which the targets are held fixed.
        augment: `fn(key, x)`. The changed rows are trained toward the targets of the clean ones (Guo et al., 2018).
        reconstruction: The weight of the autoencoder's error (Guo et al., 2017). Without one the decoder is left
            as it was, and no longer matches the encoder.

    >>> import fnunsup as fu
    >>> key, x, model = fu.random.key(0), torch.eye(4), autoencoder.mlp(4, [], 2)
    >>> start = init(model, key, autoencoder.init(model, key), x, k=2, restarts=1)
    >>> sorted(fu.unroll(key, algorithm(model, fu.optim.adam(), reconstruction=1.0), x, params=start, steps=1)[1])
    ['confidence', 'error', 'kl', 'loss']
    """
    _checks.within("interval", interval, 1)
    check_augmentations(augment=augment)
    if reconstruction is not None:
        _checks.within("reconstruction", reconstruction, 0)

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        autoencoder.check_data(model, x, "held_out")
        x = scaled_floats(model, x)
        encoder, centers = params.buffers["frozen"]
        targets = sharpened_targets(_log_q(model, encoder, centers, x), params.buffers["frequencies"])
        return _scored(model, params, x, targets, reconstruction)[1]

    wrt = ("encoder", "centers") if reconstruction is None else None
    objective = partial(loss, model, interval=interval, augment=augment, reconstruction=reconstruction)
    descent = descend(update_wrapper(objective, loss), None, optimizer, wrt=wrt, evaluate=evaluate)

    def start(key: Key, data: Tensor, params: Params | None = None) -> State:
        if not isinstance(params, Params):
            raise TypeError("DEC refines a trained autoencoder; pass params=dec.init(model, key, pretrained, x, k)")
        autoencoder.check_data(model, data, "data")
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


def _batch_frequencies(log_q: Tensor) -> Tensor:
    return _collectives.all_gather(log_q).double().exp().mean(0)
