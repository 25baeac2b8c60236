"""CLIP (Radford et al., 2021) and SigLIP (Zhai et al., 2023): two towers embed two modalities in one space.

The data is `(first, second)`, such as images and their captions, and each may be any tree that its tower takes. With
sᵢⱼ = cos(first tower(aᵢ), second tower(bⱼ)) / τ, the softmax loss of pair i is the mean of −log softmaxⱼ(sᵢⱼ) and
−log softmaxⱼ(sⱼᵢ) at j = i. The sigmoid loss is −log σ(sᵢᵢ + b) − Σⱼ≠ᵢ log σ(−sᵢⱼ − b). Both τ and b are learned.
With `(first, second, groups)`, rows that have the same integer in `groups` are not each other's negatives.

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> x, model = fu.random.normal(key, (64, 10)), Model(fu.nn.mlp([6, 16, 8]), fu.nn.mlp([4, 16, 8]))
>>> run = fu.fit(key, algorithm(model, fu.optim.adam()), (x[:, :6], x[:, 6:]), steps=3, progress=False)
>>> encode(model, run.params, x[:, 6:], tower="second").shape
torch.Size([64, 8])
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _columns, metrics, nn, objectives, optim, random, tree
from fnunsup._numerics import Scalar, float_dtype, map_rows, widen
from fnunsup.data import as_tensors
from fnunsup.data._features import in_fitted_order
from fnunsup.data.augment import Augmentation
from fnunsup.models._shared import siamese
from fnunsup.models._shared.encoders import ROWS_AT_ONCE
from fnunsup.models._shared.inputs import augmented, check_augmentations, scaled
from fnunsup.objectives._arguments import unit_rows
from fnunsup.random import Key
from fnunsup.train.composition import alternate, map_params
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized

__all__ = ["Model", "Params", "algorithm", "encode", "evaluate", "init", "loss"]

Augment: TypeAlias = Augmentation | tuple[Augmentation | None, Augmentation | None] | None

_TOWERS = "first", "second"
_TEMPERATURES = {"softmax": 0.07, "sigmoid": 0.1}  # at which the papers start


class Model(NamedTuple):
    """Each tower maps its modality to embeddings, [n, width], of the same width.

    Attributes:
        loss: "softmax" for CLIP, or "sigmoid" for SigLIP.
        temperature: τ at the start, by default 0.07 for the softmax and 0.1 for the sigmoid.
        bias: b at the start. Only the sigmoid loss uses it.
        divide_by: The first modality is divided by it. Use 255 for uint8 images.
    """

    first: nn.Net
    second: nn.Net
    loss: str = "softmax"
    temperature: Scalar | None = None
    bias: Scalar = -10.0
    divide_by: float = 1


@summarized
class Params(NamedTuple):
    """The weights and state of the towers, log(1 / τ), and b."""

    first: Tree
    second: Tree
    log_scale: Tensor
    bias: Tensor


def init(model: Model, key: Key) -> Params:
    """Fresh params of the towers, and the model's starting temperature and bias."""
    _check_model(model)
    first_key, second_key = random.split(key)
    towers = model.first.init(first_key), model.second.init(second_key)
    dtype = next((float_dtype(x) for x in tree.leaves(towers) if x.is_floating_point()), torch.float32)
    temperature = _TEMPERATURES[model.loss] if model.temperature is None else model.temperature
    zero = torch.zeros((), dtype=torch.float64, device=key.device)
    return Params(*towers, -(zero + temperature).log().to(dtype), (zero + model.bias).to(dtype))


def encode(model: Model, params: Params, x: Any, *, tower: str = "first") -> Tensor:
    """Embeddings of length 1, in inference mode. The product of two is their cosine.

    Args:
        x: Examples of one modality, in the form and units of the training data.
        tower: "first" or "second", whichever takes that modality.
    """
    _checks.choice("tower", tower, _TOWERS)
    columns = _columns.names_of(params) if tower == "first" else _columns.condition_of(params)

    def embed(x: Tree) -> Tensor:
        return unit_rows(widen(_embed(model, params, tower, x, None)[0]))

    return map_rows(embed, as_tensors(_columns.aligned(x, columns), "x"), ROWS_AT_ONCE)


def loss(
    model: Model, params: Params, key: Key, batch: Tree, *, augment: Augment = None
) -> tuple[Tensor, Info, Params]:
    """The loss of each pair, its "similarity" and "spread", the "temperature", and the towers' new state.

    Args:
        batch: `(first, second)` or `(first, second, groups)`.
        augment: As in `algorithm`.
    """
    first, second, groups = _parts(batch)
    (first_key, second_key), (first_view, second_view) = random.split(key), _views(augment)
    z1, new_first = _embed(model, params, "first", first, first_key, first_view)
    z2, new_second = _embed(model, params, "second", second, second_key, second_view)
    losses = _losses(model, params, z1, z2, groups)
    info = {**siamese.agreement(z1, z2), "temperature": (-params.log_scale.detach()).exp()}
    return losses, info, params._replace(first=new_first, second=new_second)


def evaluate(model: Model, params: Params, key: Key, data: Tree, *, recall_at: Sequence[int] = (1, 5, 10)) -> Info:
    """The loss, "similarity" and "spread" of each pair in inference mode, and the recalls among all the pairs.

    Those are "recall@1/first_to_second", "recall@1/second_to_first" and their mean, "recall@1", and so on.

    Args:
        data: `(first, second)` or `(first, second, groups)`.
        recall_at: As in `algorithm`.
    """
    counts = _counts(recall_at)
    first, second, groups = _parts(as_tensors(in_fitted_order(data, params, "data"), "held_out"))
    z1, z2 = encode(model, params, first), encode(model, params, second, tower="second")
    info = {"loss": _losses(model, params, z1, z2, groups), **siamese.agreement(z1, z2)}
    recalls = metrics.recall_at_k(z1, z2, counts, groups=groups) if counts else ()
    for k, there, back in zip(counts, *recalls, strict=True):
        name = f"recall@{k}"
        info |= {name: (there + back) / 2, f"{name}/first_to_second": there, f"{name}/second_to_first": back}
    return info


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    augment: Augment = None,
    min_temperature: Scalar = 0.01,
    recall_at: Sequence[int] = (1, 5, 10),
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """A gradient step on `loss`, after which the temperature is clamped.

    Args:
        optimizer: One of `fu.optim`.
        augment: `fn(key, x)` for the first modality, or a tuple of a function or None for each.
        min_temperature: The least τ. The default is CLIP's, and 0 sets no limit.
        recall_at: Each k of the held-out recall@k. Its time grows with the square of the held-out rows.
        gradient: Replaces the mean gradient, as in `descend`.

    >>> import fnunsup as fu
    >>> training = algorithm(Model(fu.nn.linear(4, 2), fu.nn.embedding(4, 2), "sigmoid"), fu.optim.adam())
    >>> sorted(fu.unroll(fu.random.key(0), training, (torch.eye(4), torch.arange(4)), steps=1)[1])
    ['loss', 'similarity', 'spread', 'temperature']
    """
    _check_model(model)
    _checks.within("min_temperature", min_temperature, 0)
    for view in _views(augment):
        check_augmentations(augment=view)

    def clamp(params: Params, key: Key, batch: Tree) -> Params:
        # Within the loss, a clamp would leave a scale that has passed the limit with no gradient to bring it back.
        most = -(torch.zeros_like(params.log_scale) + min_temperature).log().to(params.log_scale.dtype)
        return params._replace(log_scale=params.log_scale.minimum(most))

    return alternate(
        lambda key, data: init(model, key),
        descent=descend(partial(loss, model, augment=augment), None, optimizer, gradient=gradient),
        clamp=map_params(clamp),
        prefix=False,
        evaluate=partial(evaluate, model, recall_at=_counts(recall_at)),
    )


def _embed(
    model: Model, params: Params, tower: str, x: Tree, key: Key | None, augment: Augmentation | None = None
) -> tuple[Tensor, Tree]:
    """One tower's embeddings and its new state. Without a key it is in inference mode."""
    if tower == "first" and model.divide_by != 1:
        if not isinstance(x, Tensor):
            raise TypeError(f"`divide_by` needs the first modality to be one array, not a {type(x).__name__}")
        x = scaled(model, x)
    if key is not None:
        view_key, key = random.split(key)
        x = augmented(augment, view_key, x)
    z, new = nn.forward(getattr(model, tower), getattr(params, tower), x, key)
    if z.ndim != 2:
        raise ValueError(f"the {tower} tower must give [n, width], not {tuple(z.shape)}; end it with a pooling")
    return z, new


def _losses(model: Model, params: Params, z1: Tensor, z2: Tensor, groups: Tensor | None) -> Tensor:
    _checks.choice("loss", model.loss, _TEMPERATURES)
    if z1.shape[1] != z2.shape[1]:
        raise ValueError(
            f"the towers must give embeddings of one width, not {z1.shape[1]} and {z2.shape[1]}; end each in nn.linear"
        )
    # The objectives would refuse a temperature that has underflowed to 0, and so stop the other runs too.
    temperature = (-params.log_scale).exp()
    temperature = torch.where(temperature > 0, temperature, torch.nan)
    if model.loss == "sigmoid":
        return objectives.siglip(z1, z2, temperature, params.bias, groups=groups)
    return objectives.clip(z1, z2, temperature, groups=groups)


def _parts(data: Tree) -> tuple[Tree, Tree, Tensor | None]:
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise TypeError(
            f"the data must be the tuple (first, second) or (first, second, groups), not this {type(data).__name__}"
        )
    return data[0], data[1], data[2] if len(data) == 3 else None


def _views(augment: Augment) -> tuple[Augmentation | None, Augmentation | None]:
    if isinstance(augment, list) or (isinstance(augment, tuple) and len(augment) != 2):
        raise TypeError("`augment` must be a function, or a tuple of one for each modality; chain several with compose")
    return augment if isinstance(augment, tuple) else (augment, None)


def _counts(recall_at: Sequence[int]) -> list[int]:
    if not isinstance(recall_at, Sequence):
        raise TypeError(f"`recall_at` must be a list, such as [1, 5], not {type(recall_at).__name__}")
    return [_checks.count("recall_at", k) for k in recall_at]


def _check_model(model: Model) -> None:
    for tower in _TOWERS:
        if not isinstance(net := getattr(model, tower), nn.Net):
            raise TypeError(f"`{tower}` must be a Net, not {type(net).__name__}; wrap a module with nn.from_module")
    _checks.choice("loss", model.loss, _TEMPERATURES)
    _checks.within("bias", model.bias, -torch.inf, open_low=True)
    if model.temperature is not None:
        _checks.within("temperature", model.temperature, 0, open_low=True)
