"""Masked token prediction, the pretraining task of BERT (Devlin et al., 2019).

A share of each row's tokens is replaced by a mask symbol, and the model minimises the cross-entropy at those
positions alone. Unlike in BERT, a chosen token is always replaced, so none reaches the network.

The metrics are "loss", in nats per hidden token, and "accuracy".

>>> import fnunsup as fu
>>> tokens, model = torch.arange(4).repeat(8, 3), cnn(vocabulary=4, width=16, dilations=[1])
>>> run = fu.fit(fu.random.key(0), algorithm(model, fu.optim.adam()), tokens, steps=3, progress=False)
>>> encode(model, run.params, tokens).shape
torch.Size([8, 12, 16])
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fnunsup import _checks, _columns, nn, optim, random
from fnunsup._numerics import Scalar, row_blocks
from fnunsup.data.arrays import as_array
from fnunsup.models._shared.inputs import blockwise, rows_at_once, with_check
from fnunsup.objectives.pretext import masked_cross_entropy, masked_mean
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized


class Model(NamedTuple):
    """`encoder` is any net from embeddings [n, time, width] to features of that shape.

    Tokens are integers below `vocabulary`; the mask symbol is the next one. The token `pad` is never hidden.
    """

    encoder: nn.Net
    vocabulary: int
    width: int
    pad: int | None = None


@summarized
class Params(NamedTuple):
    """The token `embedding`, the `encoder`, and the linear `head` from features to logits."""

    embedding: Tree
    encoder: Tree
    head: Tree


def cnn(
    vocabulary: int, width: int, dilations: Sequence[int] = (1, 1, 2, 4), *, kernel: int = 3, pad: int | None = None
) -> Model:
    """A stack of residual convolutions. It sees (kernel − 1)/2 · Σ dilations tokens on each side.

    Args:
        vocabulary, width, pad: As in `Model`.
        dilations: That of each convolution.
        kernel: Their size, which must be odd.
    """
    if _checks.count("kernel", kernel) % 2 == 0:
        raise ValueError(f"`kernel` must be odd, to keep the length, not {kernel}")
    dilations = _checks.widths("dilations", dilations)
    blocks = [nn.residual(nn.conv1d(width, width, kernel, dilation=d), nn.gelu) for d in dilations]
    return Model(nn.sequential(lambda x: x.mT.contiguous(), *blocks, lambda x: x.mT), vocabulary, width, pad)


def transformer(
    vocabulary: int, length: int, width: int, depth: int, heads: int, *, pad: int | None = None, **layers: Any
) -> Model:
    """A transformer with trained positions.

    Args:
        vocabulary, width, pad: As in `Model`.
        length: The most tokens in a row.
        depth, heads: The numbers of blocks and of attention heads.
        **layers: Options of `nn.transformer`.
    """
    encoder = nn.sequential(nn.positions(length, width), nn.transformer(width, depth, heads, **layers))
    return Model(encoder, vocabulary, width, pad)


def init(model: Model, key: Key) -> Params:
    """Fresh params."""
    return Params(*(net.init(k) for net, k in zip(_nets(model), random.split(key, 3), strict=True)))


def choose_hidden(model: Model, key: Key, tokens: Any, rate: Scalar = 0.15) -> Bool[Tensor, "rows time"]:
    """A uniformly random mask, which is True at the positions to hide.

    Each row hides a fixed count, since rows in which chance hid nothing would dilute the mean loss.

    Args:
        tokens: Integer tokens [rows, time].
        rate: The share to hide of a row's tokens that are not padding. The count is rounded, and at least one.
    """
    _checks.within("rate", rate, 0, 1, open_low=True)
    tokens = _checked(model, tokens)
    key = on_device_of(key, tokens)
    real = torch.ones_like(tokens, dtype=torch.bool) if model.pad is None else tokens.long() != model.pad
    ranks = torch.where(real, random.uniform(key, tokens.shape, dtype=torch.float64), 2).argsort(1).argsort(1)
    # In float32, as a `grid` value is, so that a sweep and a single fit round alike.
    counts = real.sum(1, keepdim=True).float() * torch.as_tensor(rate, dtype=torch.float32, device=tokens.device)
    return real & (ranks < counts.round().clamp(min=1))


def loss(model: Model, params: Params, key: Key, batch: Tensor, *, rate: Scalar = 0.15) -> tuple[Tensor, Info, Params]:
    """The loss and accuracy of each row under a random mask, and the encoder's new state.

    Args:
        batch: Integer tokens [rows, time].
        rate: The share of each row to hide.
    """
    mask_key, encoder_key = random.split(key)
    return _scored(model, params, batch, choose_hidden(model, mask_key, batch, rate), encoder_key)


@_columns.matched("params", "data")
def evaluate(model: Model, params: Params, key: Key, data: Any, *, rate: Scalar = 0.15) -> Info:
    """The loss and accuracy of each row under a random mask, in inference mode.

    Args:
        data: Integer tokens [rows, time].
        rate: The share of each row to hide.
    """
    tokens = _checked(model, data, "held_out")
    losses, info, _ = _scored(model, params, tokens, choose_hidden(model, key, tokens, rate), None)
    return {"loss": losses, **info}


def _scored(
    model: Model, params: Params, tokens: Tensor, hidden: Tensor, key: Key | None
) -> tuple[Tensor, Info, Params]:
    output, params = _forward(model, params, tokens, hidden, key)
    losses = masked_cross_entropy(output, tokens, hidden)
    right = output.argmax(2) == tokens.long()
    return losses, {"accuracy": masked_mean(right.to(losses.dtype), hidden)}, params


def _forward(
    model: Model, params: Params, tokens: Tensor, hidden: Tensor, key: Key | None = None
) -> tuple[Tensor, Params]:
    embedding, _, head = _nets(model)
    embedded = embedding.apply(params.embedding, torch.where(hidden, model.vocabulary, tokens.long()))
    features, encoder = nn.forward(model.encoder, params.encoder, embedded, key)
    if features.shape != embedded.shape:
        raise ValueError(f"`encoder` must keep the shape {tuple(embedded.shape)}, but gave {tuple(features.shape)}")
    return head.apply(params.head, features), params._replace(encoder=encoder)


@_columns.matched("params", "tokens")
def encode(model: Model, params: Params, tokens: Any) -> Float[Tensor, "rows time width"]:
    """The features of each position, with nothing hidden.

    Args:
        tokens: Integer tokens [rows, time].
    """

    def features(tokens: Tensor) -> Tensor:
        return model.encoder.apply(params.encoder, _nets(model)[0].apply(params.embedding, tokens))

    tokens = _checked(model, tokens)
    return blockwise(features, tokens, rows=_rows_at_once(model, tokens))


@_columns.matched("params", "tokens", "hidden")
def logits(model: Model, params: Params, tokens: Any, hidden: Any) -> Float[Tensor, "rows time vocabulary"]:
    """The logits at each position under a mask. The model is trained only at the hidden positions.

    Args:
        tokens: Integer tokens [rows, time].
        hidden: A boolean mask of the same shape, True where a token is hidden.
    """
    tokens, hidden = _masked(model, tokens, hidden)
    return blockwise(lambda *own: _forward(model, params, *own)[0], tokens, hidden, rows=_rows_at_once(model, tokens))


@_columns.matched("params", "tokens", "hidden")
def fill(model: Model, params: Params, tokens: Any, hidden: Any) -> Int[Tensor, "rows time"]:
    """`tokens` with each hidden one replaced by the model's likeliest.

    Args:
        tokens, hidden: As in `logits`.
    """

    def filled(tokens: Tensor, hidden: Tensor) -> Tensor:
        return torch.where(hidden, _forward(model, params, tokens, hidden)[0].argmax(2), tokens.long())

    tokens, hidden = _masked(model, tokens, hidden)
    return blockwise(filled, tokens, hidden, rows=_rows_at_once(model, tokens))


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    rate: Scalar = 0.15,
    held_out_rate: Scalar | None = None,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Gradient descent on `loss`.

    Args:
        optimizer: One of `fu.optim`.
        rate: The share of each row to hide.
        held_out_rate: The share for held-out data, by default `rate`. Fix it to compare several rates on one task.
        gradient: Replaces the mean gradient, as in `descend`.

    >>> import fnunsup as fu
    >>> training = algorithm(cnn(4, 8, [1]), fu.optim.adam(), rate=0.5)
    >>> sorted(fu.unroll(fu.random.key(0), training, torch.arange(4).repeat(2, 2), steps=1)[1])
    ['accuracy', 'loss']
    """
    held_out_rate = rate if held_out_rate is None else held_out_rate
    _checks.within("rate", rate, 0, 1, open_low=True)
    _checks.within("held_out_rate", held_out_rate, 0, 1, open_low=True)

    def masked_tokens(params: Params, key: Key, batch: Tensor) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, rate=rate)

    def held_out(params: Params, key: Key, data: Tensor) -> Info:
        return evaluate(model, params, key, _scorable(model, data, "held_out"), rate=held_out_rate)

    descent = descend(
        masked_tokens, lambda key, data: init(model, key), optimizer, gradient=gradient, evaluate=held_out
    )
    return with_check(descent, lambda data: _scorable(model, data, "data"))


def _nets(model: Model) -> tuple[nn.Net, nn.Net, nn.Net]:
    vocabulary, width = _checks.count("vocabulary", model.vocabulary), _checks.count("width", model.width)
    if model.pad is not None and _checks.count("pad", model.pad, 0) >= vocabulary:
        raise ValueError(f"`pad` must be a token, from 0 to {vocabulary - 1}, not {model.pad}")
    return nn.embedding(vocabulary + 1, width), model.encoder, nn.linear(width, vocabulary)


def _rows_at_once(model: Model, tokens: Tensor) -> int:
    """Fewer rows for a large vocabulary, since each token gets a logit for every word of it."""
    return rows_at_once(tokens.shape[1] * max(16, model.vocabulary // 16))


def _masked(model: Model, tokens: Any, hidden: Any) -> tuple[Tensor, Tensor]:
    tokens, hidden = _checked(model, tokens), as_array(hidden, "hidden")
    _checks.same_shape(tokens=tokens, hidden=hidden)
    if hidden.dtype != torch.bool:
        raise TypeError(f"`hidden` must be boolean, True where a token is hidden, not {hidden.dtype}")
    return tokens, hidden


def _scorable(model: Model, tokens: Any, name: str) -> Any:
    """`tokens`, or an error if a row has nothing but padding, and so nothing to predict."""
    checked = _checked(model, tokens, name)
    if (pad := model.pad) is None or not _checks.readable():
        return tokens
    for block in row_blocks(checked):
        if _checks.anywhere(block.long().eq(pad).all(1)):
            raise ValueError(
                f"`{name}` has rows of nothing but `pad`, whose loss and accuracy of 0 would lower the means; "
                f"drop them, as with {name}[({name} != {pad}).any(1)]"
            )
    return tokens


def _checked(model: Model, tokens: Any, name: str = "tokens") -> Tensor:
    tokens = as_array(tokens, name)
    if tokens.ndim != 2 or tokens.is_floating_point():
        raise ValueError(f"`{name}` must be integer tokens [rows, time], not {tokens.dtype} {tuple(tokens.shape)}")
    for block in row_blocks(_checks.plain(tokens)) if _checks.readable() else ():
        low, high = block.long().aminmax()
        if low < 0 or high >= model.vocabulary:
            raise ValueError(
                f"`{name}` has the token {low if low < 0 else high}, outside a `vocabulary` of {model.vocabulary}"
            )
    return tokens
