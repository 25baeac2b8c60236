"""An encoder that is trained for its features, and a head that gives it a task to learn from."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from fnunsup import _checks, _columns, nn, random
from fnunsup.data.arrays import as_array
from fnunsup.models._shared.inputs import blockwise, scaled
from fnunsup.random import Key
from fnunsup.tree import Tree, summarized

ROWS_AT_ONCE = 256


class Model(NamedTuple):
    """The encoder gives the features [n, features]. The head maps them to what the loss sees.

    Data is divided by `divide_by` before it is augmented, so that uint8 images need no float copy: use 255.
    """

    encoder: nn.Net
    head: nn.Net
    divide_by: float = 1


@summarized
class Params(NamedTuple):
    """The weights and state of the two networks."""

    encoder: Tree
    head: Tree


class Networks(Protocol):
    """Any `Model` with these fields."""

    @property
    def encoder(self) -> nn.Net: ...
    @property
    def head(self) -> nn.Net: ...
    @property
    def divide_by(self) -> float: ...


def init(model: Networks, key: Key) -> Params:
    """Fresh params of the encoder and the head."""
    check_model(model)
    encoder_key, head_key = random.split(key)
    return Params(model.encoder.init(encoder_key), model.head.init(head_key))


@_columns.matched("params", "x")
def encode(model: Networks, params: Tree, x: Any) -> Tensor:
    """The encoder's features, without augmentation or head, in inference mode.

    Args:
        x: The examples, in the units of the training data.
    """
    return blockwise(
        lambda x: model.encoder.apply(params.encoder, scaled(model, x)), as_array(x, "x"), rows=ROWS_AT_ONCE
    )


def encoder_params(encoder: nn.Net, key: Key, params: Tree) -> Tree:
    """The params of `encoder`, given either those or the whole params of a method."""
    return params.encoder if hasattr(params, "encoder") and not hasattr(encoder.init(key), "encoder") else params


def on_features(features: int, outputs: int, **options: Any) -> nn.Net:
    """A head's first layer: `nn.linear`, with an error that blames `features` and not the data."""
    layer = nn.linear(_checks.count("features", features), outputs, **options)

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        if x.shape[-1] != features:
            raise ValueError(f"`features` is {features}, but the encoder gives {tuple(x.shape)}; pass its width")
        return layer.apply(params, x)

    return layer._replace(apply=apply)


def checked_encoder(encoder: nn.Net) -> nn.Net:
    if not isinstance(encoder, nn.Net):
        raise TypeError(f"`encoder` must be a Net, not {type(encoder).__name__}; wrap a module with nn.from_module")
    return encoder


def check_model(model: Networks) -> None:
    if not hasattr(model, "head"):
        raise TypeError(
            f"`model` must be a Model, not a {type(model).__name__}; make one with `with_head(encoder, ...)`"
        )
