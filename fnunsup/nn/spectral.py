"""Spectral normalisation (Miyato et al., 2018)."""

import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup._numerics import widen
from fnunsup.nn.net import Net, forward, from_update
from fnunsup.random import Key
from fnunsup.tree import Tree

_INFERENCE_ITERATIONS = 15


def spectral_norm(net: Net, *, iterations: int = 1) -> Net:
    """`net` with each weight divided by its largest singular value. A zero weight stays zero.

    A weight is a leaf of two or more axes whose name ends in "weight", read as a matrix of its first axis
    by the rest. Its singular vector starts exact, and each training pass follows it by `iterations` of the
    power method. Inference takes 15 more, which bring it close for most weights that were set by hand.
    The params are {"net": those of `net`, "buffers": the vectors}.
    """
    iterations = _checks.count("iterations", iterations)

    def init(key: Key) -> Tree:
        params = net.init(key)
        matrices = [widen(weight).flatten(1) for weight in _weights(params).values()]
        if not matrices:
            raise ValueError("`net` has nothing to normalise: no leaf named 'weight' with two or more axes")
        vectors = [torch.linalg.svd(matrix, full_matrices=False).U[:, 0].clone() for matrix in matrices]
        return {"net": params, "buffers": vectors}

    def update(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        weights, scaled, vectors = _weights(params["net"]), {}, []
        for (path, weight), vector in zip(weights.items(), params["buffers"], strict=True):
            scaled[path], vector = _normalized(weight, vector, _INFERENCE_ITERATIONS if key is None else iterations)
            vectors.append(vector)
        y, new = forward(net, tree.replace(params["net"], scaled), x, key)
        return y, {"net": tree.replace(new, weights), "buffers": vectors}

    return from_update(init, update, stateful=True)


def _weights(params: Tree) -> dict[str, Tensor]:
    return {
        path: leaf
        for path, leaf in tree.paths(params).items()
        if path.endswith("weight") and leaf.ndim > 1 and "buffers" not in path.split("/")
    }


def _normalized(weight: Tensor, left: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """The weight over its largest singular value, and the new left singular vector."""
    matrix = widen(weight).flatten(1)
    fixed = matrix.detach()  # at the singular vectors the value is stationary, so they need no gradient
    for _ in range(iterations):
        right = _unit(left @ fixed, 0)
        left = _unit(fixed @ right, left)  # a zero vector would never recover
    largest = left @ matrix @ right
    return (weight / torch.where(largest == 0, 1, largest)).to(weight.dtype), left


def _unit(vector: Tensor, otherwise: Tensor | float) -> Tensor:
    length = torch.linalg.vector_norm(vector)
    return torch.where(length == 0, otherwise, vector / length)
