"""MoCo (He et al., 2020): pick an example's other view out of a queue of earlier keys.

One view gives the query q. The target network, a moving average of the online one, turns the other into the key k.
The loss is −log [exp(cos(q, k)/τ) / Σₙ exp(cos(q, n)/τ)] over k and the queue. The data is `x`, or `(x, groups)` with
an integer for each row: keys of a query's own group are not its negatives. Without groups, a row's group is a hash
of its values, so that its own old keys are left out.

If a query and its key share batch-norm statistics, a network can learn to match those instead of the content.
So keys are made in inference mode, with running statistics from earlier batches. With `splits`, they are
instead shuffled among parts of the batch, as the paper shuffles them among devices.

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> x, model = fu.random.normal(key, (64, 10)), with_head(fu.nn.mlp([10, 16, 8]), 8, queue=256)
>>> training = algorithm(model, fu.optim.adam(), fu.data.augment.jitter(0.1))
>>> run = fu.fit(key, training, x, steps=3, progress=False)
>>> encode(model, run.params, x).shape
torch.Size([64, 8])
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _collectives, nn, objectives, optim, random, tree
from fnunsup._numerics import Scalar
from fnunsup.models._shared import encoders, siamese
from fnunsup.models._shared.encoders import encode
from fnunsup.models._shared.siamese import Views
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.train.composition import alternate, map_params
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized

__all__ = ["Model", "Params", "algorithm", "encode", "init", "loss", "push", "with_head"]

_NO_GROUP = torch.iinfo(torch.int64).min


class Model(NamedTuple):
    """As `simclr.Model`, with a `queue` of that many keys, each of the head's `width`."""

    encoder: nn.Net
    head: nn.Net
    width: int
    queue: int = 4096
    divide_by: float = 1


@summarized
class Params(NamedTuple):
    """`buffers` has the "target" encoder and head, their "steps", and the "queue", oldest first, with its "groups"."""

    encoder: Tree
    head: Tree
    buffers: Tree


def with_head(
    encoder: nn.Net, features: int, *, hidden: int = 256, width: int = 128, queue: int = 4096, divide_by: float = 1
) -> Model:
    """An encoder with a projection head, and a queue.

    Args:
        encoder, features, hidden, width, divide_by: As in `simclr.with_head`.
        queue: How many earlier keys serve as negatives.
    """
    head = siamese.with_head(encoder, features, hidden=hidden, width=width, divide_by=divide_by).head
    return Model(encoder, head, width, _checks.count("queue", queue), divide_by)


def init(model: Model, key: Key) -> Params:
    """Fresh params. The target equals the online network, and the queue holds random directions of no group."""
    online, size = encoders.init(model, key), _checks.count("queue", model.queue)
    buffers = siamese.start_target(online, key)
    dtype = next(x.dtype for x in tree.leaves(buffers) if x.is_floating_point())
    queue = random.normal(random.fold_in(key, 0), (size, model.width), dtype=dtype)
    return Params(*online, {**buffers, "queue": queue, "groups": torch.full((size,), _NO_GROUP, device=key.device)})


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tree,
    augment: Views,
    *,
    temperature: Scalar = 0.2,
    splits: int = 1,
    training: bool = True,
) -> tuple[Tensor, Info, Params]:
    """The loss of each row, the "similarity" and "spread" of its embeddings, and the new state, with the keys queued.

    Args:
        batch: `x`, or `(x, groups)`.
        augment, temperature, splits: As in `algorithm`.
        training: False puts the networks in inference mode.
    """
    x, groups = siamese.grouped(batch)
    view_key, query_key, target_key = random.split(key, 3)
    first, second = siamese.views(model, augment, view_key, x)
    splits = _checks.count("splits", splits) if training else 1  # inference takes no statistics from the batch
    if splits > 1:
        _collectives.refuse("MoCo with `splits` above 1")
    if splits > len(x):
        raise ValueError(f"`splits` is {splits}, but the batch has {len(x)} rows; lower it")
    queries, online = _in_parts(model, params, first, query_key if training else None, splits)
    keys, target = _keys(model, params.buffers["target"], second, target_key if training else None, splits)
    if keys.shape[1:] != (model.width,):
        raise ValueError(f"the model's `width` is {model.width}, but its head gives the shape {tuple(keys.shape)}")
    queue, queued = params.buffers["queue"], params.buffers["groups"]
    groups = _hashed_rows(x) if groups is None else groups
    losses = objectives.info_nce(queries, keys, queue, temperature, groups=groups, negative_groups=queued)
    queue, queued = push(queue, _collectives.all_gather(keys)), push(queued, _collectives.all_gather(groups))
    buffers = {**params.buffers, "target": target, "queue": queue, "groups": queued}
    return losses, siamese.agreement(queries, keys), Params(*online, buffers)


def push(queue: Tensor, rows: Tensor) -> Tensor:
    """The newest `len(queue)` entries once `rows` have joined.

    Args:
        queue: The entries, oldest first.
        rows: The new entries, which may be more than the queue holds.
    """
    return torch.cat([queue[len(rows) :], rows[-len(queue) :].to(queue.dtype)])


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    augment: Views,
    *,
    temperature: Scalar = 0.2,
    decay: Rate = 0.99,
    splits: int = 1,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """A gradient step on `loss`, and then a step of the target network toward the online one.

    Args:
        optimizer: One of `fu.optim`.
        augment: `fn(key, x)`, which makes a view, or a pair of such functions, one for each view.
        temperature: τ. A lower one gives more weight to the nearest negatives.
        decay: The share of its weights that the target keeps at each step, a number or a schedule.
        splits: Above 1, keys are made in training mode. Queries pass in that many consecutive parts of the batch,
            and keys in as many interleaved parts, so a key shares its batch-norm statistics with only 1 / `splits`
            of the rows that its query does.
        gradient: Replaces the mean gradient, as in `descend`.

    >>> import fnunsup as fu
    >>> model, views = with_head(fu.nn.linear(4, 4), 4), fu.data.augment.jitter(0.1)
    >>> training = algorithm(model, fu.optim.adam(), views, splits=2)
    >>> sorted(fu.unroll(fu.random.key(0), training, torch.eye(4), steps=1)[1])
    ['loss', 'similarity', 'spread']
    """
    _checks.within("temperature", temperature, 0, open_low=True)
    _checks.count("splits", splits)
    siamese.check_views(augment)
    if not callable(decay):
        _checks.share("decay", decay)

    def moco(params: Params, key: Key, batch: Tree, training: bool = True) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment, temperature=temperature, splits=splits, training=training)

    def follow(params: Params, key: Key, batch: Tree) -> Params:
        return siamese.update_target(params, decay)

    return alternate(
        lambda key, data: init(model, key),
        descent=descend(siamese.by_row(moco), None, optimizer, gradient=gradient),
        average=map_params(follow),
        prefix=False,
        evaluate=siamese.held_out(moco),
    )


def _keys(model: Model, target: Tree, x: Tensor, key: Key | None, splits: int) -> tuple[Tensor, Tree]:
    """The keys, and the target with running statistics of its own: the online network's do not fit its weights."""
    if splits == 1:
        keys = siamese.embed(model, target, x, None)[0]
        stateful = key is not None and (model.encoder.update or model.head.update)
        return keys, siamese.embed(model, target, x, key)[1] if stateful else target
    interleaved = torch.cat([torch.arange(i, len(x), splits, device=x.device) for i in range(splits)])
    keys, target = _in_parts(model, target, x[interleaved], key, splits)
    return keys[interleaved.argsort()], target


def _in_parts(model: Model, params: Tree, x: Tensor, key: Key | None, parts: int) -> tuple[Tensor, encoders.Params]:
    """The embeddings of `x` in consecutive parts, each with its own batch statistics, and the networks' new state."""
    embeddings = []
    for i, rows in enumerate(x.tensor_split(parts)):
        own, params = siamese.embed(model, params, rows, None if key is None else random.fold_in(key, i))
        embeddings.append(own)
    return torch.cat(embeddings), params


def _hashed_rows(x: Tensor) -> Tensor:
    """A 64-bit hash of each row, which stands in for its index: a step is not told which rows it has."""
    words = x.detach().flatten()
    if x.is_floating_point():
        words = words.contiguous().view(torch.int16 if x.itemsize == 2 else torch.int32)
    words = words.long().view(len(x), -1)
    factors = random.split(random.key(torch.zeros((), dtype=torch.int64, device=x.device)), words.shape[1])
    return (words * factors).sum(1)
