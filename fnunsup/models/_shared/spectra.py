"""The leading eigenvectors of a large matrix, from its products with a few vectors at a time.

Vectors are rows here, and a `product` maps rows v to v·M for a symmetric M with no negative eigenvalue.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import random
from fnunsup._numerics import cholesky
from fnunsup.data.sparse import Centered, Sparse
from fnunsup.random import Key
from fnunsup.train.backends import cpu

Product: TypeAlias = Callable[[Tensor], Tensor]

_STRONG = 1e-4  # the share of the largest eigenvalue, down to which the others keep enough digits
_NULL = 1e-28  # an eigenvalue that is only rounding, where all add up to about 1


def subspace_iteration(key: Key, product: Product, count: int, size: int, passes: int) -> Tensor:
    """`count` orthonormal rows that nearly span the leading eigenvectors (Halko, Martinsson and Tropp, 2011)."""
    basis = random.normal(key, (size, count), dtype=torch.float64)
    for _ in range(passes):
        basis = torch.linalg.qr(product(basis.T).T).Q
    return basis.T


def rough_svd(key: Key, x: Tensor | Sparse, k: int) -> tuple[Tensor, Tensor, Tensor]:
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
    for values, errors, vectors in _lanczos(product, _first_block(block, size, "cpu"), count, most, size // block + 16):
        # A block finds no more copies of an eigenvalue than it has rows, so gaps are taken across half a block.
        allowed = tol * (values[:k] - values[count - k :])
        rounding = noise + 1e-15 * values[0]
        allowed = torch.where(values[:k] <= rounding, 2 * rounding, allowed)  # beyond the rank any vector will do
        if allowed.min() <= rounding:
            return None
        if (errors[:k] < allowed).all():
            return (values, found) if is_orthonormal(found := vectors()) else None
    return None


def gram_eigenpairs(x: Tensor | Centered, k: int, tol: float) -> tuple[Tensor, Tensor]:
    """At least `k` of the largest eigenvalues of xᵀ·x, falling, and their vectors, for float64 `x` of about norm 1.

    The vectors are right to about `tol`. Since xᵀ·x drowns weak directions in the rounding of strong ones, each round
    keeps only the strong ones, and the next works on what is orthogonal to them.
    """
    size, product = x.shape[1], gram_product(x)
    if size > 4 * k + (1000 if isinstance(x, Tensor) else 400) and (found := _in_float32(x, k, tol)):
        return found
    small, values = size <= 12 * k + 1000, torch.zeros(0, dtype=torch.float64, device=x.device)
    vectors = weak = values.new_zeros(0, size)
    while len(values) < k:
        if not small:
            own, found = _orthogonal_to(vectors, product, k - len(values))
        elif len(values):
            own, turn = _falling(weak @ product(weak).T)
            found = turn @ weak
        else:
            own, found = _falling(x.T @ x if isinstance(x, Tensor) else x.gram())
        strong = int((own >= _STRONG * own[0]).sum()) if own[0] > _NULL else len(own)
        values, vectors, weak = torch.cat([values, own[:strong]]), torch.cat([vectors, found[:strong]]), found[strong:]
    return values.clamp(min=0), vectors


def gram_product(x: Tensor | Centered) -> Product:
    """The product with xᵀ·x."""
    transposed = x.T
    width = max(16, (1 << 22) // x.shape[0])  # so that a tall `x` gives no large temporary

    def product(v: Tensor) -> Tensor:
        return torch.cat([product(part) for part in v.split(width)]) if len(v) > width else (transposed @ (x @ v.T)).T

    return product


def _in_float32(x: Tensor | Centered, k: int, tol: float) -> tuple[Tensor, Tensor] | None:
    """Lanczos in float32, which is several times faster, or None if it is not accurate enough."""
    size, block = x.shape[1], 8 * (1 + k // 128)
    count, most, first = k + block // 2, 2 * k + max(7 * block, k), _first_block(block, size, x.device).float()
    with cpu.fast_products() if k >= 64 or isinstance(x, Tensor) else contextlib.nullcontext():
        for values, errors, vectors in _lanczos(gram_product(x.to(torch.float32)), first, count, most, size):
            gaps = values[:k] - values[count - k :]  # as in `block_lanczos`
            if gaps.min() <= 1e-6 * values[0]:
                return None
            if (errors[:k] < torch.maximum(tol * gaps, 2e-7 * values[:k])).all():
                return _corrected(vectors().double(), gram_product(x), k, tol)
    return None


def _corrected(basis: Tensor, product: Product, k: int, tol: float) -> tuple[Tensor, Tensor] | None:
    """The first `k` eigenpairs within a nearly orthonormal `basis`, which a few more products may improve, or None."""
    for _ in range(4):
        image = product(basis := _orthonormal(basis, quick=True))
        values, turn = _falling((basis @ image.T).nan_to_num())
        vectors, basis = turn[:k] @ basis, turn / values[:, None] @ image
        if ((basis[:k] - vectors).norm(dim=1) < 2 * tol).all():
            return values[:k], vectors
    return None


def _orthogonal_to(known: Tensor, product: Product, k: int) -> tuple[Tensor, Tensor]:
    """The next `k` eigenpairs after the `known` vectors. With `k` rows in a block, no tie can hide one."""
    block, size = max(k, 8), known.shape[1]
    noise = _first_block(block, size, known.device, seed=len(known) + 1)

    def rest(v: Tensor) -> Tensor:
        return v - v @ known.T @ known

    def deflated(v: Tensor) -> Tensor:
        image, shuffled = rest(rest(product(rest(v)))), noise.copy_(noise.roll(1, 1))
        return image + (1e-15 * image.norm() + 1e-3 * _NULL) * shuffled  # new directions, once the rank is used up

    first = _first_block(block, size, known.device)
    for values, errors, vectors in _lanczos(deflated, first, k, 9 * block, size):
        if errors.max() <= 1e-13 * values[0] + _NULL:
            return values, vectors()
    raise ValueError(f"the leading {k} variances of `x` are too nearly equal to tell apart; use pca.fit_randomized")


def _lanczos(
    product: Product, new: Tensor, count: int, most: int, steps: int
) -> Iterator[tuple[Tensor, Tensor, Callable[[], Tensor]]]:
    """Ever better estimates of `count` eigenvalues, the lengths of their residuals, and a function for their vectors.

    It starts from the orthonormal block `new`, and holds at most `most` vectors of its dtype. It ends at an overflow.
    """
    (block, size), rough = new.shape, new.dtype == torch.float32
    basis, small = new.new_empty(most, size), new.new_zeros(most, most, dtype=torch.float64)
    held = coupled = 0
    for step in range(steps):
        last, held = slice(held, held + block), held + block
        basis[last] = new
        # But for rounding, the image is orthogonal to all blocks before the last two.
        image, near = product(new).to(basis.dtype).contiguous(), slice(coupled if rough else 0, held)
        small[last, near] = overlaps = image @ basis[near].T
        rest, coupled = torch.addmm(image, overlaps, basis[near], alpha=-1), last.start
        if not rest.sum().isfinite():
            return
        # Singular vectors keep the strong directions apart, so that their rounding errors stay out of the weak ones.
        new = rest if rough else torch.linalg.svd(rest.T, full_matrices=False).U.T
        new = _orthonormal(torch.addmm(new, new @ basis[:held].T, basis[:held], alpha=-1), quick=rough)
        full = held + block > most
        if held < count + block or (step % (2 + count // 8 if rough else 2) and not full):
            continue
        values, turn = _falling(small[:held, :held])
        errors, turn = (turn[:count, last] @ (rest @ new.T).double()).norm(dim=1), turn.to(basis.dtype)
        yield values[:count], errors, functools.partial(torch.mm, turn[:count], basis[:held])
        if full:
            kept = count + (most - count) // 3
            basis[:kept] = turn[:kept] @ basis[:held]
            small.zero_().diagonal()[:kept], held, coupled = values[:kept], kept, 0


def _first_block(rows: int, size: int, device: torch.device | str, seed: int = 0) -> Tensor:
    return subspace_iteration(random.key(seed, device=device), lambda v: v, rows, size, passes=1)


def _orthonormal(rows: Tensor, *, quick: bool = False) -> Tensor:
    """By QR, or if `quick` by Cholesky's factor, which needs rows that are far from dependent."""
    if not quick:
        return torch.linalg.qr(rows.T).Q.T
    identity = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    return torch.linalg.solve_triangular(cholesky(rows @ rows.T), identity, upper=False) @ rows


def _falling(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues, the largest first, and their vectors. It reads the lower triangle."""
    values, vectors = torch.linalg.eigh(matrix)
    return values.flip(0), vectors.T.flip(0)


def is_orthonormal(rows: Tensor) -> bool:
    return bool((rows @ rows.T - torch.eye(len(rows), device=rows.device)).abs().max() < 1e-9)
