"""Layer norm over the last axis, and group norm and batch norm over [n, channels, ...]."""

import math

import torch
from torch import Tensor

from fnunsup import _checks, _collectives
from fnunsup._numerics import Scalar, cast, widen
from fnunsup.nn import _standardize
from fnunsup.nn._arguments import check_channels, check_width, planes
from fnunsup.nn._standardize import OverBatch, OverGroups, standardize
from fnunsup.nn.net import Net, from_update
from fnunsup.random import Key
from fnunsup.tree import Tree


def layer_norm(features: int, *, eps: float = 1e-5, dtype: torch.dtype | None = None) -> Net:
    """Standardise the last axis, then apply a trained scale and bias.

    Args:
        features: The length of the last axis.
        eps: Added to the variance.
        dtype: That of the params, by default torch's default dtype.
    """
    features = _checks.count("features", features)

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        check_width("layer_norm", x, features)
        x = widen(x)
        centered = x - x.mean(-1, keepdim=True)
        standard = centered * (centered.square().mean(-1, keepdim=True) + eps).rsqrt()
        return standard.to(params["scale"].dtype) * params["scale"] + params["bias"]

    return Net(lambda key: _scale_and_bias(key, features, dtype), apply)


def fused_layer_norm(features: int, dtype: torch.dtype | None) -> Net:
    """`layer_norm` in one kernel. That one is written out so that per-example gradients can see through it."""

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        check_width("transformer", x, features)
        return _standardize.layer_norm(x.to(params["scale"].dtype), (features,), params["scale"], params["bias"])

    return Net(lambda key: _scale_and_bias(key, features, dtype), apply)


def channel_layer_norm(channels: int, dtype: torch.dtype | None) -> Net:
    """`layer_norm` of the channels at each position."""
    norm = layer_norm(channels, dtype=dtype)
    return Net(norm.init, lambda params, x, key=None: norm.apply(params, x.movedim(1, -1)).movedim(-1, 1))


def group_norm(groups: int, channels: int, *, eps: float = 1e-5, dtype: torch.dtype | None = None) -> Net:
    """Standardise each example's groups of channels, then scale and shift each channel (Wu and He, 2018).

    Args:
        groups: The number of groups, which must divide `channels`.
        channels: The length of axis 1.
        eps: Added to the variance.
        dtype: That of the params, by default torch's default dtype.
    """
    groups, channels = _checks.count("groups", groups), _checks.count("channels", channels)
    if channels % groups:
        raise ValueError(f"`groups` must divide the {channels} channels, but is {groups}")

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        check_channels("group_norm", x, channels)
        if x.shape[1:].numel() == groups:
            raise ValueError(
                f"`group_norm` has one value in each group for data of shape {tuple(x.shape)}, "
                "which it would turn into 0; use fewer `groups`"
            )
        scale, bias = params["scale"], params["bias"]
        return standardize(OverGroups(eps, channels // groups), x.to(scale.dtype), scale, bias)[0]

    return Net(lambda key: _scale_and_bias(key, channels, dtype), apply)


def default_group_norm(channels: int, dtype: torch.dtype | None) -> Net:
    """Up to 8 groups of at least 4 channels, so that a 1 × 1 map still has something to standardise."""
    return group_norm(math.gcd(channels // 4, 8) if channels % 4 == 0 else 1, channels, dtype=dtype)


def batch_norm(channels: int, *, momentum: Scalar = 0.1, eps: float = 1e-5, dtype: torch.dtype | None = None) -> Net:
    """Standardise each channel over the batch, then scale and shift it (Ioffe and Szegedy, 2015).

    With a key it uses the batch's statistics, and `update` moves the running ones under "buffers"
    towards them by `momentum`, as `torch.nn.BatchNorm2d` does. Without a key it uses the running ones.

    Args:
        channels: The length of axis 1.
        eps: Added to the variance.
        dtype: That of the params, by default torch's default dtype.
    """
    channels = _checks.count("channels", channels)
    _checks.share("momentum", momentum)

    def init(key: Key) -> Tree:
        params = _scale_and_bias(key, channels, dtype)
        ones = widen(params["scale"])  # a moving average stalls in half precision
        return {**params, "buffers": {"mean": torch.zeros_like(ones), "variance": torch.ones_like(ones)}}

    def update(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        check_channels("batch_norm", x, channels)
        scale, bias, running = params["scale"], params["bias"], params["buffers"]
        if key is None:
            return with_statistics(x, running["mean"], running["variance"], scale, bias, eps).to(scale.dtype), params
        y, batch = with_own_statistics(x.to(scale.dtype), scale, bias, eps)
        moved = {name: old + cast(momentum, old) * (batch[name] - old) for name, old in running.items()}
        return y, {**params, "buffers": moved}

    return from_update(init, update, stateful=True)


def with_own_statistics(x: Tensor, scale: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, dict[str, Tensor]]:
    """Batch norm in training, and the mean and unbiased variance of each channel."""
    if _collectives.is_shared():
        return _with_statistics_of_all_ranks(x, scale, bias, eps)
    if x.numel() < 2 * x.shape[1]:
        raise ValueError(
            f"batch norm needs more than one value per channel in training, but got a batch of shape {tuple(x.shape)}; "
            "use a larger `batch_size`, or group norm"
        )
    y, mean, variance = standardize(OverBatch(eps), x, scale, bias)
    return y, {"mean": mean, "variance": variance}


def _with_statistics_of_all_ranks(
    x: Tensor, scale: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, dict[str, Tensor]]:
    by_channel = widen(x).movedim(1, 0).flatten(1)
    total, count = _collectives.psum((by_channel.sum(1), torch.full_like(by_channel[0, 0], by_channel.shape[1])))
    mean = total / count
    squares = _collectives.psum((by_channel - mean[:, None]).square().sum(1))
    y = with_statistics(x, mean, squares / count, scale, bias, eps)
    return y.to(x.dtype), {"mean": mean, "variance": squares / (count - 1)}


def with_statistics(x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Batch norm in inference."""
    factor = scale * (variance + eps).rsqrt()
    return torch.addcmul(planes(bias, x), x - planes(mean, x), planes(factor, x))


def _scale_and_bias(key: Key, size: int, dtype: torch.dtype | None) -> Tree:
    scale = torch.ones(size, dtype=dtype, device=key.device)
    return {"scale": scale, "bias": torch.zeros_like(scale)}
