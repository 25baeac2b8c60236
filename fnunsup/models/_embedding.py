"""What MDS and t-SNE share: params that are a point for each row."""

from typing import Any

import torch
from torch import Tensor

from fnunsup.data import as_matrix
from fnunsup.models._shared.axes import fix_signs


def oriented(y: Tensor) -> Tensor:
    """`y` centred and turned to its principal axes, each with its farthest point on the positive side."""
    y = y - y.mean(0)
    return fix_signs(torch.linalg.eigh(y.T @ y).eigenvectors.flip(1).T @ y.T).T.contiguous()


def points_of(given: Any, name: str) -> Tensor:
    """The `embedding` of params, or bare coordinates."""
    return as_matrix(given.embedding if isinstance(given, tuple) and hasattr(given, "embedding") else given, name)


def start_from(embedding: Any, rows: int, k: int, name: str) -> Tensor:
    y = as_matrix(embedding, name)
    if y.shape != (rows, k):
        raise ValueError(f"`{name}` has shape {tuple(y.shape)}; it needs {k} coordinates for each of the {rows} rows")
    return y.double()
