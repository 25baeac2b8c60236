"""The masked autoencoder for images (He et al., 2022).

The encoder gets a random few of an image's patches and nothing of the others. The decoder gets its outputs, with
a trained token in each gap, and the "loss" is the mean squared error over the hidden pixels.

A mask is given as `visible`: the numbers of the patches that are kept, [rows, count], in reading order from 0.

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> images, model = fu.random.uniform(key, (16, 1, 8, 8)), vit((1, 8, 8), patch=2, width=16, depth=1, heads=2)
>>> run = fu.fit(key, algorithm(model, fu.optim.adam()), images, steps=3, progress=False)
>>> encode(model, run.params, images).shape
torch.Size([16, 16])
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fnunsup import _checks, nn, optim, random
from fnunsup.data.arrays import as_array
from fnunsup.data.augment import Augmentation
from fnunsup.models._shared.inputs import augmented, blockwise, check_augmentations, scaled_floats
from fnunsup.objectives.pretext import masked_mse
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.engine.step import on_device_of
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
    """A vision transformer as the encoder, and another as the decoder.

    Args:
        shape, patch, divide_by: As in `Model`.
        width, depth: The width of the encoder and its number of blocks.
        heads: The number of attention heads in both.
        decoder_width, decoder_depth: The same for the decoder, which is by default as wide as the encoder.
        **layers: Options of `nn.transformer`.
    """
    decoder_width = width if decoder_width is None else decoder_width
    encoder = nn.transformer(width, depth, heads, **layers)
    decoder = nn.transformer(decoder_width, decoder_depth, heads, **layers)
    return Model(encoder, decoder, shape, patch, width, decoder_width, divide_by)


def init(model: Model, key: Key) -> Params:
    """Fresh params. The positions are trained, and start as a sinusoidal embedding of the row and column."""
    grid = _grid(model)
    nets = [net.init(k) for net, k in zip(_nets(model), random.split(key, 5), strict=True)]
    positions, decoder_positions = (
        _sinusoidal_embedding(*grid, w, key.device) for w in (model.width, model.decoder_width)
    )
    return Params._make([*nets, positions, decoder_positions, torch.zeros_like(decoder_positions[0])])


def choose_visible(model: Model, key: Key, n: int, rate: float = 0.75) -> Int[Tensor, "n count"]:
    """A uniformly random mask for each image, as the numbers of its visible patches.

    Args:
        n: The number of images.
        rate: The share of the patches to hide.
    """
    patches = _patch_count(model)
    return random.bits(key, (n, patches)).argsort(1)[:, : _visible_count(patches, "rate", rate)]


def loss(
    model: Model, params: Params, key: Key, batch: Tensor, *, rate: float = 0.75, augment: Augmentation | None = None
) -> tuple[Tensor, Info, Params]:
    """The loss of each image under a random mask, and the networks' new state.

    Args:
        batch: The images.
        rate, augment: As in `algorithm`.
    """
    augment_key, mask_key, *layer_keys = random.split(on_device_of(key, batch), 4)
    x = augmented(augment, augment_key, _scaled(model, batch))
    losses, params = _errors(model, params, x, choose_visible(model, mask_key, len(x), rate), *layer_keys)
    return losses, {}, params


def evaluate(model: Model, params: Params, key: Key, data: Any, *, rate: float = 0.75) -> Info:
    """The loss of each image under a random mask, in inference mode.

    Args:
        data: The images.
        rate: The share of the patches to hide.
    """
    x = _scaled(model, as_array(data, "held_out"))
    visible = choose_visible(model, on_device_of(key, x), len(x), rate)
    return {"loss": _errors(model, params, x, visible, None, None)[0]}


def _errors(model: Model, params: Params, x: Tensor, visible: Tensor, *keys: Key | None) -> tuple[Tensor, Params]:
    patches = nn.patchify(x, model.patch)
    prediction, params = _forward(model, params, patches, visible, *keys)
    return masked_mse(prediction, patches, _hidden(visible, patches.shape[1])), params


def _forward(
    model: Model, params: Params, patches: Tensor, visible: Tensor, encoder_key: Key | None, decoder_key: Key | None
) -> tuple[Tensor, Params]:
    """The predicted pixels of all patches from the `visible` ones, and the networks' new state."""
    embedding, _, bridge, _, head = _nets(model)
    kept = patches.gather(1, visible[..., None].expand(-1, -1, patches.shape[2]))
    tokens = embedding.apply(params.embedding, kept) + torch.nn.functional.embedding(visible, params.positions)
    features, encoder = nn.forward(model.encoder, params.encoder, tokens, encoder_key)
    features = bridge.apply(params.bridge, features)
    gaps = params.mask_token.expand(*patches.shape[:2], -1)
    tokens = gaps.scatter(1, visible[..., None].expand_as(features), features)
    output, decoder = nn.forward(model.decoder, params.decoder, tokens + params.decoder_positions, decoder_key)
    return head.apply(params.head, output), params._replace(encoder=encoder, decoder=decoder)


def encode(model: Model, params: Params, x: Any) -> Float[Tensor, "rows width"]:
    """The encoder's mean output over all patches, with nothing hidden.

    Args:
        x: The images.
    """

    def features(x: Tensor) -> Tensor:
        tokens = _nets(model)[0].apply(params.embedding, nn.patchify(_scaled(model, x), model.patch))
        return model.encoder.apply(params.encoder, tokens + params.positions).mean(1)

    return blockwise(features, as_array(x, "x"))


def reconstruct(model: Model, params: Params, x: Any, visible: Any) -> Tensor:
    """The images, over `divide_by`, with the model's prediction in place of each hidden patch.

    Args:
        x: The images.
        visible: A mask for each, as `choose_visible` gives it.
    """
    x, visible = as_array(x, "x"), as_array(visible, "visible")
    _check_visible(visible, len(x), _patch_count(model))

    def filled(x: Tensor, visible: Tensor) -> Tensor:
        x = _scaled(model, x)
        prediction, _ = _forward(model, params, nn.patchify(x, model.patch), visible, None, None)
        return torch.where(hidden_pixels(model, visible), _images(model, prediction), x)

    return blockwise(filled, x, visible.to(x.device, torch.long))


def hidden_pixels(model: Model, visible: Tensor) -> Bool[Tensor, "rows channels height width"]:
    """True at each pixel that a mask hides.

    Args:
        visible: A mask for each image, as `choose_visible` gives it.
    """
    hidden = _hidden(visible, _patch_count(model))
    return _images(model, hidden[..., None].expand(-1, -1, model.shape[0] * model.patch**2))


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    rate: float = 0.75,
    held_out_rate: float | None = None,
    augment: Augmentation | None = None,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Gradient descent on `loss`.

    Args:
        optimizer: One of `fu.optim`.
        rate: The share of the patches to hide. It sets the length of the encoder's input, so sweep it in `static`.
        held_out_rate: The share for held-out data, by default `rate`. Fix it to compare several rates on one task.
        augment: `fn(key, x)`, applied before the mask.
        gradient: Replaces the mean gradient, as in `descend`.

    >>> import fnunsup as fu
    >>> training = algorithm(vit((1, 4, 4), 2, 8, 1, 1), fu.optim.adam(), rate=0.5)
    >>> sorted(fu.unroll(fu.random.key(0), training, torch.ones(2, 1, 4, 4), steps=1)[1])
    ['loss']
    """
    held_out_rate = rate if held_out_rate is None else held_out_rate
    patches = _patch_count(model)
    _visible_count(patches, "rate", rate)
    _visible_count(patches, "held_out_rate", held_out_rate)
    check_augmentations(augment=augment)

    def mae(params: Params, key: Key, batch: Tensor) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, rate=rate, augment=augment)

    held_out = partial(evaluate, model, rate=held_out_rate)
    return descend(mae, lambda key, data: init(model, key), optimizer, gradient=gradient, evaluate=held_out)


def _nets(model: Model) -> tuple[nn.Net, ...]:
    pixels, width, narrow = model.shape[0] * model.patch**2, model.width, model.decoder_width
    return nn.linear(pixels, width), model.encoder, nn.linear(width, narrow), model.decoder, nn.linear(narrow, pixels)


def _sinusoidal_embedding(down: int, across: int, width: int, device: torch.device) -> Tensor:
    """[patches, width]: the sine and cosine of the row, then of the column, at each of `width`/4 frequencies.

    The periods run from 3 patches to twice the side, so that every feature varies over a grid of any size.
    """
    places = torch.cartesian_prod(*(torch.arange(n, dtype=torch.float64, device=device) for n in (down, across)))
    feature = torch.arange(width, device=device)
    periods = 3 * (2 * max(down, across) / 3) ** ((feature // 4).double() / max(1, (width - 1) // 4))
    angles = places[:, feature // 2 % 2] * (2 * math.pi / periods) + (feature % 2).double() * (math.pi / 2)
    return angles.sin().to(torch.get_default_dtype())


def _scaled(model: Model, x: Tensor) -> Tensor:
    _checks.one_array("data", x)
    if x.shape[1:] != tuple(model.shape):
        raise ValueError(f"the model was built for images of `shape` {tuple(model.shape)}, not {tuple(x.shape[1:])}")
    return scaled_floats(model, x)


def _images(model: Model, patches: Tensor) -> Tensor:
    return nn.unpatchify(patches, model.patch, (model.shape[1], model.shape[2]))


def _grid(model: Model) -> tuple[int, int]:
    """The number of patches down and across."""
    shape, patch = model.shape, model.patch
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise ValueError(f"`shape` must be that of one image, (channels, height, width), not {shape}")
    _, height, width = (_checks.count("shape", size) for size in shape)
    if height % _checks.count("patch", patch) or width % patch:
        raise ValueError(f"`patch` must divide the height {height} and the width {width}, but is {patch}")
    return height // patch, width // patch


def _patch_count(model: Model) -> int:
    return math.prod(_grid(model))


def _visible_count(patches: int, name: str, rate: float) -> int:
    """How many patches are left when `rate` of them, rounded, are hidden."""
    if isinstance(rate, Tensor):
        raise TypeError(f"`{name}` sets a shape, so it must be a Python number; in a sweep, put it in `static`")
    _checks.within(name, rate, 0, 1)
    hidden = round(rate * patches)
    if not 0 < hidden < patches:
        raise ValueError(f"`{name}`={rate} hides {hidden} of {patches} patches; some must be hidden and some visible")
    return patches - hidden


def _hidden(visible: Tensor, patches: int) -> Tensor:
    """[rows, patches]: True at each patch whose number is not in `visible`."""
    return visible.new_ones(len(visible), patches, dtype=torch.bool).scatter(1, visible.long(), False)


def _check_visible(visible: Tensor, rows: int, patches: int) -> None:
    if visible.shape[:-1] != (rows,) or visible.is_floating_point() or visible.dtype == torch.bool:
        raise ValueError(f"`visible` must be patch numbers [{rows}, count], not {visible.dtype} {[*visible.shape]}")
    if _checks.anywhere((visible.long() < 0) | (visible.long() >= patches)):
        raise ValueError(f"`visible` must hold patch numbers from 0 to {patches - 1}")
