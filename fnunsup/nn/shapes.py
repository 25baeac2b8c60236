"""Layers without params that pool or rearrange their input."""

from collections.abc import Callable

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fnunsup import _checks
from fnunsup.nn import _functional, _layout
from fnunsup.nn._arguments import floating
from fnunsup.nn.net import Net, activation


def max_pool(size: int) -> Net:
    """The maximum of each `size` steps of a signal, or each `size` × `size` square of an image. A remainder is cut."""
    return _pool("max_pool", F.max_pool2d, size)


def avg_pool(size: int) -> Net:
    """As `max_pool`, with the mean."""
    return _pool("avg_pool", F.avg_pool2d, size)


def _global_mean(x: Tensor) -> Tensor:
    if x.ndim < 3:
        raise ValueError(f"`global_avg_pool` takes [n, channels, ...] with axes to average, not {tuple(x.shape)}")
    return _functional.spatial_mean(floating(x))


global_avg_pool = activation(_global_mean)
flatten = activation(lambda x: (_layout.usual(x) if _layout.in_use() else x).flatten(1))


def unflatten(*shape: int) -> Net:
    """From [n, features] to [n, *shape]."""
    sizes = [_checks.count("shape", size) for size in shape]
    return activation(lambda x: x.unflatten(-1, sizes))


def patchify(x: Tensor, patch: int) -> Tensor:
    """Images [n, channels, height, width] as [n, patches, channels · patch²], the patches in reading order."""
    patch = _checks.count("patch", patch)
    if x.ndim != 4 or x.shape[2] % patch or x.shape[3] % patch:
        raise ValueError(
            f"`x` must be [n, channels, height, width] with sides that `patch`={patch} divides, not {tuple(x.shape)}"
        )
    return rearrange(x, "n c (h p) (w q) -> n (h w) (c p q)", p=patch, q=patch)


def unpatchify(patches: Tensor, patch: int, size: int | tuple[int, int]) -> Tensor:
    """The inverse of `patchify`, for images whose `size` is (height, width), or one number for both."""
    patch = _checks.count("patch", patch)
    height, width = size if isinstance(size, tuple | list) else (size, size)
    rows, columns = _checks.count("size", height) / patch, _checks.count("size", width) / patch
    if rows % 1 or columns % 1 or patches.shape[1:-1] != (rows * columns,) or patches.shape[-1] % patch**2:
        raise ValueError(
            f"`patches` of shape {tuple(patches.shape)} are not {height} × {width} images cut with `patch`={patch}"
        )
    return rearrange(patches, "n (h w) (c p q) -> n c (h p) (w q)", h=int(rows), p=patch, q=patch)


def _pool(name: str, pool: Callable[..., Tensor], size: int) -> Net:
    size = _checks.count("size", size)

    def pooled(x: Tensor) -> Tensor:
        return pool(x, size) if x.ndim == 4 else pool(x.unsqueeze(2), (1, size)).squeeze(2)

    def apply(x: Tensor) -> Tensor:
        if x.ndim not in (3, 4):
            raise ValueError(
                f"`{name}` takes [n, channels, time] or [n, channels, height, width], not {tuple(x.shape)}"
            )
        return _functional.channelwise(pooled, floating(x))

    return activation(apply)
