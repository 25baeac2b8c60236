"""MoCo (He et al., 2020): tell an example's other view from a queue of earlier keys.

One view gives the query q. A moving average of the network turns the other into the key k, and the loss is
−log [exp(cos(q, k)/τ) / Σₙ exp(cos(q, n)/τ)] over k and the queue. The data is `x`, or `(x, groups)` with an
integer for each row: keys of a query's own group are not its negatives. Without groups, a row's group is a hash
of its values, so that its own old keys are left out.

Batch statistics would mark a query and its key with the same batch, and a network may learn to match that mark.
So keys are made in inference mode, with running statistics from earlier batches. With `splits`, they are
instead shuffled among parts of the batch, as the paper shuffles them among devices.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _collectives, nn, objectives, optim, random, tree
from fnunsup._numerics import Scalar
from fnunsup.models import _encoders, _siamese
from fnunsup.models._encoders import encode
from fnunsup.models._siamese import Views
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, mean_gradient
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized

__all__ = ["Model", "Params", "algorithm", "encode", "init", "loss", "push", "with_head"]

_NO_GROUP = torch.iinfo(torch.int64).min


class Model(NamedTuple):
    """As `simclr.Model`, with a `queue` of that many codes, each of the head's `width`."""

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
    """As `simclr.with_head`, with a `queue` of that many keys."""
    head = _siamese.with_head(encoder, features, hidden=hidden, width=width, divide_by=divide_by).head
    return Model(encoder, head, width, _checks.count("queue", queue), divide_by)


def init(model: Model, key: Key) -> Params:
    """The queue starts as random directions that belong to no group."""
    online, size = _encoders.init(model, key), _checks.count("queue", model.queue)
    buffers = _siamese.start_target(online, key)
    dtype = next(x.dtype for x in tree.leaves(buffers) if x.is_floating_point())
    queue = random.normal(random.fold_in(key, 0), (size, model.width), dtype=dtype)
    return Params(*online, {**buffers, "queue": queue, "groups": torch.full((size,), _NO_GROUP, device=key.device)})


def push(queue: Tensor, rows: Tensor) -> Tensor:
    """The newest `len(queue)` entries once `rows` have joined, however many those are."""
    return torch.cat([queue[len(rows) :], rows[-len(queue) :].to(queue.dtype)])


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
    """The loss of each row, the "similarity" and "spread" of its codes, and the new state, with the keys queued."""
    x, groups = _siamese.grouped(batch)
    view_key, query_key, target_key = random.split(key, 3)
    first, second = _siamese.views(model, augment, view_key, x)
    splits = _checks.count("splits", splits) if training else 1  # inference takes no statistics from the batch
    if splits > 1:
        _collectives.refuse("MoCo with `splits` above 1")
    if splits > len(x):
        raise ValueError(f"`splits` is {splits}, but the batch has {len(x)} rows; lower it")
    queries, online = _in_parts(model, params, first, query_key if training else None, splits)
    keys, target = _keys(model, params.buffers["target"], second, target_key if training else None, splits)
    if keys.shape[1:] != (model.width,):
        raise ValueError(f"the model's `width` is {model.width}, but its head gives codes of shape {tuple(keys.shape)}")
    queue, queued = params.buffers["queue"], params.buffers["groups"]
    groups = _hashed_rows(x) if groups is None else groups
    losses = objectives.info_nce(queries, keys, queue, temperature, groups=groups, negative_groups=queued)
    queue, queued = push(queue, _collectives.all_gather(keys)), push(queued, _collectives.all_gather(groups))
    buffers = {**params.buffers, "target": target, "queue": queue, "groups": queued}
    return losses, _siamese.agreement(queries, keys), Params(*online, buffers)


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
    """Train on two views from `augment`. After each step the target keeps the share `decay`, a number or a schedule.

    With `splits` above 1, keys are made in training mode. Queries pass in that many consecutive parts of the batch,
    and keys are dealt into as many like cards, so a key shares its batch-norm statistics with only 1 / `splits` of
    the rows that its query does.
    """
    _checks.within("temperature", temperature, 0, open_low=True)
    _checks.count("splits", splits)

    def moco(params: Params, key: Key, batch: Tree, training: bool = True) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment, temperature=temperature, splits=splits, training=training)

    online = _siamese.descent(moco, None, optimizer, augment, gradient)
    return _siamese.with_target(online, lambda key, data: init(model, key), decay)


def _keys(model: Model, target: Tree, x: Tensor, key: Key | None, splits: int) -> tuple[Tensor, Tree]:
    """The keys, and the target with running statistics of its own: the online network's do not fit its weights."""
    if splits == 1:
        keys = _siamese.project(model, target, x, None)[0]
        stateful = key is not None and (model.encoder.update or model.head.update)
        return keys, _siamese.project(model, target, x, key)[1] if stateful else target
    dealt = torch.cat([torch.arange(i, len(x), splits, device=x.device) for i in range(splits)])
    keys, target = _in_parts(model, target, x[dealt], key, splits)
    return keys[dealt.argsort()], target


def _hashed_rows(x: Tensor) -> Tensor:
    """The sum of each row's words times random numbers, in 64 bits. A step is not told which rows it has."""
    words = x.detach().flatten()
    if x.is_floating_point():
        words = words.contiguous().view(torch.int16 if x.itemsize == 2 else torch.int32)
    words = words.long().view(len(x), -1)
    factors = random.split(random.key(torch.zeros((), dtype=torch.int64, device=x.device)), words.shape[1])
    return (words * factors).sum(1)


def _in_parts(model: Model, params: Tree, x: Tensor, key: Key | None, parts: int) -> tuple[Tensor, _encoders.Params]:
    codes = []
    for i, rows in enumerate(x.tensor_split(parts)):
        own, params = _siamese.project(model, params, rows, None if key is None else random.fold_in(key, i))
        codes.append(own)
    return torch.cat(codes), params
