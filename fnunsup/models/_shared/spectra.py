"""The leading eigenvectors of a large matrix, from its products with a few vectors at a time.

Vectors are rows here, and a `product` maps rows v to v·M for a symmetric M with no negative eigenvalue.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import random
from fnunsup.random import Key

Product: TypeAlias = Callable[[Tensor], Tensor]


def subspace_iteration(key: Key, product: Product, count: int, size: int, passes: int) -> Tensor:
    """`count` orthonormal rows that nearly span the leading eigenvectors (Halko, Martinsson and Tropp, 2011)."""
    basis = random.normal(key, (size, count), dtype=torch.float64)
    for _ in range(passes):
        basis = torch.linalg.qr(product(basis.T).T).Q
    return basis.T


def rough_svd(key: Key, x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `k` largest singular values of float64 `x` and their left and right vectors, well enough for a start."""
    if len(x) < x.shape[1]:
        values, right, left = rough_svd(key, x.T, k)
        return values, left, right
    basis = subspace_iteration(key, lambda v: v @ x.T @ x, min(k + 6, x.shape[1]), x.shape[1], passes=2)
    left, values, right = torch.linalg.svd((basis @ x.T).T, full_matrices=False)
    return values[:k], left.T[:k], right[:k] @ basis


def lanczos_sizes(k: int) -> tuple[int, int, int]:
    """For `k` eigenvectors: how many `block_lanczos` returns, multiplies at a time, and holds at most."""
    block = 16 * (1 + k // 64)
    return k + block // 2, block, 2 * k + 7 * block


def block_lanczos(product: Product, k: int, size: int, tol: float, noise: float) -> tuple[Tensor, Tensor] | None:
    """The largest eigenvalues, falling, and their vectors, by block Lanczos with thick restarts (Wu and Simon, 2000).

    It returns a few more than `k`, and their span holds the first `k` to within `tol`. It gives None where it cannot:
    if many eigenvalues above 0 tie, or lie closer together than rounding errors of size `noise` allow.
    It needs a CPU.
    """
    count, block, most = lanczos_sizes(k)
    basis, small = torch.empty(most, size, dtype=torch.float64), torch.zeros(most, most, dtype=torch.float64)
    new, held = subspace_iteration(random.key(0, device="cpu"), lambda v: v, block, size, passes=1), 0
    for step in range(size // block + 16):
        last, held = slice(held, held + block), held + block
        basis[last] = new
        image = product(new).double()
        small[last, :held] = image @ basis[:held].T
        rest = torch.addmm(image, small[last, :held], basis[:held], alpha=-1)
        if not rest.sum().isfinite():
            return None
        # Singular vectors keep the strong directions apart, so that their rounding errors stay out of the weak ones.
        new = torch.linalg.svd(rest.T, full_matrices=False).U.T
        coupling = rest @ new.T
        new = torch.linalg.qr(torch.addmm(new, new @ basis[:held].T, basis[:held], alpha=-1).T).Q.T
        full = held + block > most
        if held < count + block or (step % 2 and not full):
            continue
        values, vectors = (part.flip(-1) for part in torch.linalg.eigh(small[:held, :held]))
        # A block finds no more copies of an eigenvalue than it has rows, so gaps are taken across half a block.
        allowed = tol * (values[:k] - values[count - k : count])
        rounding = noise + 1e-15 * values[0]
        allowed = torch.where(values[:k] <= rounding, 2 * rounding, allowed)  # beyond the rank any vector will do
        if allowed.min() <= rounding:
            return None
        if ((vectors[last, :k].T @ coupling).norm(dim=1) < allowed).all():
            found = vectors[:, :count].T @ basis[:held]
            return (values[:count], found) if is_orthonormal(found) else None
        if full:
            kept = count + (most - count) // 3
            basis[:kept] = vectors[:, :kept].T @ basis[:held]
            small[:kept, :kept], held = values[:kept].diag(), kept
    return None


def is_orthonormal(rows: Tensor) -> bool:
    return bool((rows @ rows.T - torch.eye(len(rows), device=rows.device)).abs().max() < 1e-9)
