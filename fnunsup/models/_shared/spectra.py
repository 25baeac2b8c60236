"""The leading eigenvectors of a large matrix, from its products with a few vectors at a time.

Vectors are rows here, and a `product` maps rows v to v·M for a symmetric M with no negative eigenvalue.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import random
from fnunsup._numerics import cholesky
from fnunsup.data.sparse import Matrix, Sparse
from fnunsup.random import Key
from fnunsup.train.backends import cpu

Product: TypeAlias = Callable[[Tensor], Tensor]

_STRONG = 1e-4  # the share of the largest eigenvalue, down to which the others keep enough digits
_FILTERS = 30  # after which the eigenvalues lie too close for subspace iteration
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


def gram_eigenpairs(x: Matrix, k: int, tol: float) -> tuple[Tensor, Tensor]:
    """At least `k` of the largest eigenvalues of xᵀ·x, falling, and their vectors, for float64 `x` of about norm 1.

    The vectors are right to about `tol`. Since xᵀ·x drowns weak directions in the rounding of strong ones, each round
    keeps only the strong ones, and the next works on what is orthogonal to them.
    """
    size, product = x.shape[1], gram_product(x)
    if size > 4 * k + (1000 if isinstance(x, Tensor) else 400):
        with cpu.fast_products(), torch.autocast(x.device.type, enabled=False):
            if pairs := _in_float32(x, k, tol):
                return pairs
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


def gram_product(x: Matrix) -> Product:
    """The product with xᵀ·x."""
    transposed = x.T
    width = max(32, (1 << 23) // x.shape[0])  # so that a tall `x` gives no large temporary

    def product(v: Tensor) -> Tensor:
        parts = [transposed @ (x @ part.T) for part in v.split(width)]
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).T

    return product


def _in_float32(x: Matrix, k: int, tol: float) -> tuple[Tensor, Tensor] | None:
    """Subspace iteration with Chebyshev filters, or None if float32 is not accurate enough.

    A sparse product in float32 costs little more for many vectors than for few, and less than a step of Lanczos.
    """
    width, rough = 16 * math.ceil((1.5 * k + 10) / 16), gram_product(x.to(torch.float32))
    start = random.uniform(random.key(0, device=x.device), (x.shape[1], width), dtype=torch.float32)
    basis = rough(start.sub_(0.5).T).T  # vectors are columns here, as the products have them
    worst, enough = math.inf, False
    for _ in range(_FILTERS):
        image = rough(basis.T).T
        if not (found := _ritz(basis.T, image.T)) or found[0][-1] <= 1e-6 * found[0][0]:
            return None
        values, turn = found[0], found[1].T.float()
        basis, image = basis @ turn, image @ turn
        errors = torch.addcmul(image, basis, values.float(), value=-1).square_().sum(0).sqrt() / values
        stalled, worst = errors[:k].max() > 0.8 * worst, float(errors[:k].max())
        if worst < (100 * tol if stalled else 10 * tol if enough else tol / 2):  # rounding may hide the last gains
            return _corrected(basis[:, : k + 6].double().T, gram_product(x), k, tol)
        # A degree more raises each direction by e to its rate. Too much of a strong one would swamp the weak ones.
        rates = (2 * values / values[-1] - 1).acosh().clamp(min=1e-3)
        needed = ((errors[:k] * 4 / tol).log() / rates[:k]).max()
        room = min(max(1e4 * worst, 1), 100)  # its rounding errors must stay below what is left to gain
        safe = ((room / errors.clamp(1e-7, 1)).log() / (2 * values * (1 + errors) / values[-1] - 1).acosh()).min()
        degree, scale = max(1, int(min(float(needed) + 1, float(safe), 16))), 2 / float(values[-1])
        before, basis, enough = basis, image.mul_(scale).sub_(basis), bool(degree >= needed)
        for _ in range(degree - 1):
            before, basis = basis, rough(basis.T).T.mul_(2 * scale).sub_(basis, alpha=2).sub_(before)
    return None


def _corrected(basis: Tensor, product: Product, k: int, tol: float) -> tuple[Tensor, Tensor] | None:
    """The first `k` eigenpairs within `basis`, which a few more products may improve, or None if they do not."""
    for _ in range(10):
        if not (found := _ritz(basis, image := product(basis))):
            return None
        values, turn = found
        vectors, basis = turn[:k] @ basis, turn / values[:, None] @ image
        if ((basis[:k] - vectors).norm(dim=1) < 2 * tol).all():
            return values[:k], vectors
    return None


def _ritz(basis: Tensor, image: Tensor) -> tuple[Tensor, Tensor] | None:
    """The eigenvalues within the span of `basis`, and the matrix that turns it into their vectors. None if singular."""
    identity = torch.eye(len(basis), dtype=torch.float64, device=basis.device)
    whitening = torch.linalg.solve_triangular(cholesky((basis @ basis.T).double()), identity, upper=False)
    if not (small := whitening @ (basis @ image.T).double() @ whitening.T).isfinite().all():
        return None
    values, turn = _falling(small)
    return values, turn @ whitening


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

    It starts from the orthonormal block `new`, and holds at most `most` vectors. It ends at an overflow.
    """
    (block, size), held = new.shape, 0
    basis, small = new.new_empty(most, size), new.new_zeros(most, most)
    for step in range(steps):
        last, held = slice(held, held + block), held + block
        basis[last] = new
        image = product(new).double()
        small[last, :held] = image @ basis[:held].T
        rest = torch.addmm(image, small[last, :held], basis[:held], alpha=-1)
        if not rest.sum().isfinite():
            return
        # Singular vectors keep the strong directions apart, so that their rounding errors stay out of the weak ones.
        new = torch.linalg.svd(rest.T, full_matrices=False).U.T
        coupling = rest @ new.T
        new = torch.linalg.qr(torch.addmm(new, new @ basis[:held].T, basis[:held], alpha=-1).T).Q.T
        full = held + block > most
        if held < count + block or (step % 2 and not full):
            continue
        values, turn = _falling(small[:held, :held])
        errors = (turn[:count, last] @ coupling).norm(dim=1)
        yield values[:count], errors, functools.partial(torch.mm, turn[:count], basis[:held])
        if full:
            kept = count + (most - count) // 3
            basis[:kept] = turn[:kept] @ basis[:held]
            small[:kept, :kept], held = values[:kept].diag(), kept


def _first_block(rows: int, size: int, device: torch.device | str, seed: int = 0) -> Tensor:
    return subspace_iteration(random.key(seed, device=device), lambda v: v, rows, size, passes=1)


def _falling(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues, the largest first, and their vectors. It reads the lower triangle."""
    values, vectors = torch.linalg.eigh(matrix)
    return values.flip(0), vectors.T.flip(0)


def is_orthonormal(rows: Tensor) -> bool:
    return bool((rows @ rows.T - torch.eye(len(rows), device=rows.device)).abs().max() < 1e-9)
