"""The masked autoencoder for images (He et al., 2022).

The encoder gets a random few of an image's patches and nothing of the others. The decoder gets its outputs, with
a trained token in each gap, and the "loss" is the mean squared error over the hidden pixels.

A mask is given as `visible`: the numbers of the patches that are kept, [rows, count], in reading order from 0.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fnunsup import _checks, nn, optim, random
from fnunsup.models import _patches
from fnunsup.models._blockwise import blockwise, checked
from fnunsup.models._changes import Change, changed, check_changes
from fnunsup.objectives.pretext import masked_mse
from fnunsup.random import Key
from fnunsup.train.descent import descend
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized


class Model(NamedTuple):
    """For images of `shape` (channels, height, width), cut into squares of side `patch`.

    `encoder` keeps the shape [n, visible, width], and `decoder` the shape [n, patches, decoder_width].
    Each batch is divided by `divide_by`, so that uint8 images need no float copy: use 255.
    """

    encoder: nn.Net
    decoder: nn.Net
    shape: Sequence[int]
    patch: int
    width: int
    decoder_width: int
    divide_by: float = 1


@summarized
class Params(NamedTuple):
    """`embedding` takes patches to the encoder, `bridge` its outputs to the decoder, and `head` those to pixels."""

    embedding: Tree
    encoder: Tree
    bridge: Tree
    decoder: Tree
    head: Tree
    positions: Float[Tensor, "patches width"]
    decoder_positions: Float[Tensor, "patches decoder_width"]
    mask_token: Float[Tensor, " decoder_width"]


def vit(
    shape: Sequence[int],
    patch: int,
    width: int,
    depth: int,
    heads: int,
    *,
    decoder_width: int | None = None,
    decoder_depth: int = 1,
    divide_by: float = 1,
    **layers: Any,
) -> Model:
    """Two transformers; the decoder is by default as wide as the encoder. `layers` are options of `nn.transformer`."""
    decoder_width = width if decoder_width is None else decoder_width
    _checks.within("divide_by", divide_by, 0, open_low=True)
    encoder = nn.transformer(width, depth, heads, **layers)
    decoder = nn.transformer(decoder_width, decoder_depth, heads, **layers)
    return Model(encoder, decoder, shape, patch, width, decoder_width, divide_by)


def init(model: Model, key: Key) -> Params:
    """Positions are trained, from sines and cosines of the row and column."""
    grid = _patches.grid(model.shape, model.patch)
    nets = [net.init(k) for net, k in zip(_nets(model), random.split(key, 5), strict=True)]
    positions, decoder_positions = (_patches.waves(*grid, w, key.device) for w in (model.width, model.decoder_width))
    return Params._make([*nets, positions, decoder_positions, torch.zeros_like(decoder_positions[0])])


def choose_visible(model: Model, key: Key, n: int, rate: float = 0.75) -> Int[Tensor, "n count"]:
    """For each of `n` images, the patches that are left when a uniform choice of `rate` of them is hidden."""
    patches = _count(model)
    return random.bits(key, (n, patches)).argsort(1)[:, : _patches.visible_count(patches, "rate", rate)]


def hidden_pixels(model: Model, visible: Tensor) -> Bool[Tensor, "rows channels height width"]:
    """True at each pixel that `visible` leaves out."""
    return _images(model, _hidden(model, visible)[..., None].expand(-1, -1, model.shape[0] * model.patch**2))


def encode(model: Model, params: Params, x: Any) -> Float[Tensor, "rows width"]:
    """The encoder's mean output over all patches, with nothing hidden."""

    def features(x: Tensor) -> Tensor:
        tokens = _nets(model)[0].apply(params.embedding, nn.patchify(_scaled(model, x), model.patch))
        return model.encoder.apply(params.encoder, tokens + params.positions).mean(1)

    return blockwise(features, checked(x))


def reconstruct(model: Model, params: Params, x: Any, visible: Any) -> Tensor:
    """The images, over `divide_by`, with the model's prediction in place of each hidden patch."""
    x, visible, patches = checked(x), checked(visible, "visible"), _count(model)
    if visible.shape[:-1] != (len(x),) or visible.is_floating_point() or visible.dtype == torch.bool:
        raise ValueError(f"`visible` must be patch numbers [{len(x)}, count], not {visible.dtype} {[*visible.shape]}")
    if _checks.readable() and not 0 <= _checks.plain(visible).min() <= _checks.plain(visible).max() < patches:
        raise ValueError(f"`visible` must hold patch numbers from 0 to {patches - 1}")

    def filled(x: Tensor, visible: Tensor) -> Tensor:
        x = _scaled(model, x)
        prediction, _ = _forward(model, params, nn.patchify(x, model.patch), visible, None, None)
        return torch.where(hidden_pixels(model, visible), _images(model, prediction), x)

    return blockwise(filled, x, visible.to(x.device, torch.long))


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    rate: float = 0.75,
    held_out_rate: float | None = None,
    augment: Change | None = None,
) -> Algorithm:
    """Train with `rate` of the patches hidden. Fix `held_out_rate` to compare several rates on one task.

    A rate sets the length of the encoder's input, so it is swept in `static`. `augment` is `fn(key, x)`.
    """
    held_out_rate = rate if held_out_rate is None else held_out_rate
    _patches.visible_count(_count(model), "rate", rate)
    _patches.visible_count(_count(model), "held_out_rate", held_out_rate)
    check_changes(augment=augment)

    def scored(params: Params, x: Tensor, visible: Tensor, *keys: Key | None) -> tuple[Tensor, Info, Params]:
        patches = nn.patchify(x, model.patch)
        prediction, params = _forward(model, params, patches, visible, *keys)
        return masked_mse(prediction, patches, _hidden(model, visible)), {}, params

    def loss(params: Params, key: Key, x: Tensor) -> tuple[Tensor, Info, Params]:
        augment_key, mask_key, *keys = random.split(key, 4)
        x = changed(augment, augment_key, _scaled(model, x))
        return scored(params, x, choose_visible(model, mask_key, len(x), rate), *keys)

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        x = _scaled(model, x)
        return {"loss": scored(params, x, choose_visible(model, key, len(x), held_out_rate), None, None)[0]}

    return descend(loss, lambda key, data: init(model, key), optimizer, evaluate=evaluate)


def _forward(
    model: Model, params: Params, patches: Tensor, visible: Tensor, encoder_key: Key | None, decoder_key: Key | None
) -> tuple[Tensor, Params]:
    embedding, _, bridge, _, head = _nets(model)
    kept = patches.gather(1, visible[..., None].expand(-1, -1, patches.shape[2]))
    tokens = embedding.apply(params.embedding, kept) + torch.nn.functional.embedding(visible, params.positions)
    features, encoder = nn.forward(model.encoder, params.encoder, tokens, encoder_key)
    features = bridge.apply(params.bridge, features)
    gaps = params.mask_token.expand(*patches.shape[:2], -1)
    tokens = gaps.scatter(1, visible[..., None].expand_as(features), features)
    output, decoder = nn.forward(model.decoder, params.decoder, tokens + params.decoder_positions, decoder_key)
    return head.apply(params.head, output), params._replace(encoder=encoder, decoder=decoder)


def _nets(model: Model) -> tuple[nn.Net, ...]:
    pixels, width, narrow = model.shape[0] * model.patch**2, model.width, model.decoder_width
    return nn.linear(pixels, width), model.encoder, nn.linear(width, narrow), model.decoder, nn.linear(narrow, pixels)


def _scaled(model: Model, x: Tensor) -> Tensor:
    _checks.one_array("data", x)
    if x.shape[1:] != tuple(model.shape):
        raise ValueError(f"the model was built for images of `shape` {tuple(model.shape)}, not {tuple(x.shape[1:])}")
    return x / model.divide_by


def _images(model: Model, patches: Tensor) -> Tensor:
    return nn.unpatchify(patches, model.patch, (model.shape[1], model.shape[2]))


def _hidden(model: Model, visible: Tensor) -> Tensor:
    return visible.new_ones(len(visible), _count(model), dtype=torch.bool).scatter(1, visible.long(), False)


def _count(model: Model) -> int:
    return math.prod(_patches.grid(model.shape, model.patch))
