"""The grid of an image's patches: its size, its positions, and the masks over it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fnunsup import _checks


def grid(shape: Sequence[int], patch: int) -> tuple[int, int]:
    """The number of patches down and across."""
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise ValueError(f"`shape` must be that of one image, (channels, height, width), not {shape}")
    _, height, width = (_checks.count("shape", size) for size in shape)
    if height % _checks.count("patch", patch) or width % patch:
        raise ValueError(f"`patch` must divide the height {height} and the width {width}, but is {patch}")
    return height // patch, width // patch


def count(shape: Sequence[int], patch: int) -> int:
    return math.prod(grid(shape, patch))


def hidden(visible: Tensor, patches: int) -> Tensor:
    """[rows, patches]: True at each patch whose number is not in `visible`."""
    return visible.new_ones(len(visible), patches, dtype=torch.bool).scatter(1, visible.long(), False)


def check_visible(visible: Tensor, rows: int, patches: int) -> None:
    if visible.shape[:-1] != (rows,) or visible.is_floating_point() or visible.dtype == torch.bool:
        raise ValueError(f"`visible` must be patch numbers [{rows}, count], not {visible.dtype} {[*visible.shape]}")
    if _checks.anywhere((visible.long() < 0) | (visible.long() >= patches)):
        raise ValueError(f"`visible` must hold patch numbers from 0 to {patches - 1}")


def visible_count(patches: int, name: str, rate: float) -> int:
    """How many patches are left when `rate` of them, rounded, are hidden."""
    if isinstance(rate, Tensor):
        raise TypeError(f"`{name}` sets a shape, so it must be a Python number; in a sweep, put it in `static`")
    _checks.within(name, rate, 0, 1)
    hidden = round(rate * patches)
    if not 0 < hidden < patches:
        raise ValueError(f"`{name}`={rate} hides {hidden} of {patches} patches; some must be hidden and some visible")
    return patches - hidden


def waves(down: int, across: int, width: int, device: torch.device) -> Tensor:
    """[patches, width]: the sine and cosine of the row, then of the column, at each of `width`/4 frequencies.

    The periods run from 3 patches to twice the side, so that every feature varies over a grid of any size.
    """
    places = torch.cartesian_prod(*(torch.arange(n, dtype=torch.float64, device=device) for n in (down, across)))
    feature = torch.arange(width, device=device)
    periods = 3 * (2 * max(down, across) / 3) ** ((feature // 4).double() / max(1, (width - 1) // 4))
    angles = places[:, feature // 2 % 2] * (2 * math.pi / periods) + (feature % 2).double() * (math.pi / 2)
    return angles.sin().to(torch.get_default_dtype())
