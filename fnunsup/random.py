"""Random numbers as pure functions of a key.

A key is an int64 scalar tensor. The generator is SplitMix64 (Steele, Lea and Flood, 2014) used as a
counter-based one: element i of a draw is output number `key ^ i` of its sequence. That takes only
integer tensor operations, so the bits are the same eager, under `vmap` and compiled.

Use a key once: draw from it, or derive new keys with `split` and `fold_in`.

>>> first, second = split(key(0))
>>> normal(first, (2, 3)).shape
torch.Size([2, 3])
"""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fnunsup import _checks, _collectives, _operators
from fnunsup._numerics import Scalar, concatenated

Key: TypeAlias = Tensor
Shape: TypeAlias = int | Sequence[int]


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


# A round multiplies by the first number, then XORs with a shift by the second.
ROUNDS = (_signed(0x9E3779B97F4A7C15), 30), (_signed(0xBF58476D1CE4E5B9), 27), (_signed(0x94D049BB133111EB), 31)
# With the mask that makes the shift logical. As Python numbers they would become tensors at every use.
_OPERANDS = [torch.tensor([factor, n, (1 << (64 - n)) - 1], device="cpu").unbind() for factor, n in ROUNDS]
# Digits of pi, which send each use of one key to a distant part of the sequence.
_SEED, _SPLIT, _FOLD = 0x243F6A8885A308D3, 0x13198A2E03707344, 0x452821E638D01377
_SEEDS = range(-(2**32), 2**32)  # the numbers that people choose, and one key in two billion
_PIECE = 1 << 15  # words


def key(seed: int | Tensor, *, device: torch.device | str | None = None) -> Key:
    """The key of an integer seed. Draws are made on the key's device.

    Args:
        seed: Any integer of 64 bits.
        device: By default the CPU.
    """
    return _marked(_splitmix(torch.as_tensor(_word("seed", seed), device=device) ^ _SEED))


def seed_of(key: Key) -> int:
    """The seed whose key this is. Every key has one, since each stage of the generator can be undone."""
    word = int(checked(key)) % 2**64
    for factor, places in reversed(ROUNDS):
        word = (word ^ word >> places ^ word >> 2 * places) * pow(factor, -1, 2**64) % 2**64
    return _signed(word ^ _SEED)


def split(key: Key, n: int = 2) -> Key:
    """`n` independent keys, stacked. The first ones do not depend on `n`."""
    return _marked(_stream(checked(key) ^ _SPLIT, _checks.count("n", n, minimum=0)))


def fold_in(key: Key, i: int | Tensor) -> Key:
    """An independent key for the integer `i`, or one for each element of an integer tensor."""
    return _marked(_splitmix(checked(key) ^ _FOLD ^ _word("i", i)))


def bits(key: Key, shape: Shape = ()) -> Tensor:
    """64 random bits for each element, as int64."""
    # XOR, not addition: Inductor miscompiles a product that is linear in `arange` and overflows.
    return _splitmix(checked(key) ^ _positions(key, shape))


def uniform(
    key: Key, shape: Shape = (), *, low: Scalar = 0.0, high: Scalar = 1.0, dtype: torch.dtype | None = None
) -> Tensor:
    """Uniform between `low` and `high`. On the default interval it is never 0 or 1.

    Args:
        shape: A length, or a sequence of them.
        low, high: Numbers, or tensors that broadcast against `shape`.
        dtype: By default torch's default dtype.
    """
    dtype = dtype or torch.get_default_dtype()
    digits = -round(math.log2(torch.finfo(dtype).eps))
    # Midpoints of 2**digits cells are exact in `dtype`, so none rounds to an end.
    unit = (_shift(bits(key, shape), 64 - digits).to(dtype) + 0.5) * 2.0**-digits
    return (low + (high - low) * unit).to(dtype)


def normal(key: Key, shape: Shape = (), *, dtype: torch.dtype | None = None) -> Tensor:
    """Standard normal, by the Box-Muller transform.

    Args:
        shape: A length, or a sequence of them.
        dtype: By default torch's default dtype.
    """
    if math.prod(_sizes(shape)) > 32 * _PIECE and checked(key).is_cpu and _checks.untransformed(key):
        positions = _positions(key, shape)  # in pieces, whose temporaries stay in the cache
        pieces = (_box_muller(_splitmix(key ^ piece), dtype) for piece in positions.view(-1).split(2 * _PIECE))
        return concatenated(pieces, positions.numel()).view(positions.shape)
    return _box_muller(bits(key, shape), dtype)


def _box_muller(words: Tensor, dtype: torch.dtype | None) -> Tensor:
    # Kernels differ in the last digit of log and cos; in float64 that is lost when rounding to float32.
    radius = (-2 * ((_shift(words, 32).double() + 0.5) * 2.0**-32).log()).sqrt()
    angle = ((words & 0xFFFFFFFF).double() + 0.5) * (math.pi * 2.0**-32)
    return (radius * angle.cos()).to(dtype or torch.get_default_dtype())


def bernoulli(key: Key, p: Scalar = 0.5, shape: Shape | None = None) -> Tensor:
    """True with probability `p`, in the shape of `p` unless one is given."""
    if shape is None:
        shape = p.shape if isinstance(p, Tensor) else ()
    is_large = math.prod(_sizes(shape)) >= _PIECE
    if is_large and checked(key).is_cpu and _checks.readable() and not getattr(p, "ndim", 0):
        return _below(
            key, torch.as_tensor(_bound(p), dtype=torch.float64, device="cpu").detach(), _positions(key, shape)
        )[0]
    return _shift(bits(key, shape), 12).double() < _bound(p)


def randint(key: Key, shape: Shape, low: int | Tensor, high: int | Tensor) -> Tensor:
    """Integers from `low` up to, but not including, `high`."""
    _checks.within("high - low", high - low, 1, 2**48)  # beyond that the remainder has a visible bias
    return low + _shift(bits(key, shape), 1) % (high - low)


def categorical(key: Key, logits: Tensor, shape: Shape | None = None) -> Tensor:
    """Indices into the last axis of `logits`, by the Gumbel-max trick.

    `shape` is that of the result, and the other axes of `logits` broadcast to it.
    """
    sizes = logits.shape[:-1] if shape is None else shape if isinstance(shape, Sequence) else [shape]
    noise = uniform(key, (*sizes, logits.shape[-1]), dtype=torch.float64)
    return (logits.expand_as(noise) - (-noise.log()).log()).argmax(-1)


def permutation(key: Key, n: int) -> Tensor:
    """The integers below `n` in random order."""
    return _stream(checked(key), _checks.count("n", n, minimum=0)).argsort()


def sample(key: Key, distribution: torch.distributions.Distribution, shape: Shape = ()) -> Tensor:
    """A draw from one of `torch.distributions`: its `rsample`, which has gradients, or if it has none its `sample`.

    Args:
        distribution: Any but `VonMises`, whose sampler loops until it succeeds.
        shape: The number of draws, or their shape. It goes before the shape of the distribution.

    >>> sample(key(0), torch.distributions.Dirichlet(torch.ones(3)), 5).shape
    torch.Size([5, 3])
    """
    from fnunsup import _draws  # which is built on this module

    return _draws.sample(checked(key), distribution, _sizes(shape))


def _sizes(shape: Shape) -> list[int]:
    return [_checks.count("shape", n, minimum=0) for n in (shape if isinstance(shape, Sequence) else [shape])]


def _positions(key: Key, shape: Shape) -> Tensor:
    return _collectives.draw_positions(_sizes(shape), key.device)


def _bound(p: Scalar) -> Scalar:
    """A float64 `uniform` is below `p` where its 52 bits are below this."""
    return (p.double() if isinstance(p, Tensor) else float(p)) * 2.0**52 - 0.5


def _below_in_pieces(key: Key, bound: Tensor, positions: Tensor) -> list[Tensor]:
    """A large `bernoulli`. Its pieces stay in the cache, and NumPy's unsigned integers take a third fewer passes."""
    if not 0 < float(bound) <= 2**52 - 1:
        return [torch.full_like(positions, float(bound) > 0, dtype=torch.bool)]
    limit, word = np.uint64(math.ceil(bound) << 12), np.uint64(int(key) % 2**64)
    rounds = [(np.uint64(factor % 2**64), np.uint64(places)) for factor, places in ROUNDS]
    counters = positions.numpy().ravel().view(np.uint64)
    below, spare = np.empty(len(counters), bool), np.empty(_PIECE, np.uint64)
    for start in range(0, len(counters), _PIECE):
        z = counters[start : start + _PIECE] ^ word
        for factor, places in rounds:
            z *= factor
            z ^= np.right_shift(z, places, out=spare[: len(z)])
        np.less(z, limit, out=below[start : start + _PIECE])
    return [torch.from_numpy(below.reshape(positions.shape))]


_below = _operators.per_run(
    "bernoulli",
    _below_in_pieces,
    lambda key, bound, positions: [torch.empty_like(positions, dtype=torch.bool)],
    what="`bernoulli`",
)


def _stream(key: Key, count: int) -> Tensor:
    """`bits` that never stand for rows of a batch."""
    return _splitmix(key ^ torch.arange(count, device=key.device))


def _splitmix(counter: Tensor) -> Tensor:
    """In a trace it is one operator, for which `train.compilation` gives Inductor the code."""
    return _mixed(counter) if get_proxy_mode() is None else torch.ops.fnunsup_random.splitmix(counter)


def _mixed(z: Tensor) -> Tensor:
    for factor, places, mask in _OPERANDS:
        z = z * factor
        z = z.bitwise_xor_((z >> places).bitwise_and_(mask))
    return z


_library = torch.library.Library("fnunsup_random", "DEF")
_library.define("splitmix(Tensor counter) -> Tensor", tags=[torch.Tag.pointwise])
_library.impl("splitmix", _mixed, "CompositeExplicitAutograd")
torch.library.register_vmap("fnunsup_random::splitmix", lambda _, axes, z: (_splitmix(z), axes[0]), lib=_library)


def _shift(words: Tensor, places: int) -> Tensor:
    """A logical right shift; torch's is arithmetic."""
    return (words >> places).bitwise_and_((1 << (64 - places)) - 1)


def _word(name: str, value: int | Tensor) -> int | Tensor:
    if isinstance(value, Tensor) and not value.is_floating_point():
        return value.long()
    if isinstance(value, Integral) and -(2**63) <= int(value) < 2**64:
        return _signed(int(value))
    raise TypeError(f"`{name}` must be an integer of at most 64 bits, not {value!r}")


def checked(key: Key) -> Key:
    """`key` itself, or an error if it is not one key."""
    if not isinstance(key, Tensor) or key.dtype != torch.int64:
        raise TypeError(f"`key` must come from fu.random.key(seed), split or fold_in, not be {key!r}")
    if key.ndim:
        raise ValueError(f"`key` is a stack of keys, shape {tuple(key.shape)}; take one, or vmap over them")
    if _checks.readable() and not hasattr(_checks.plain(key).untyped_storage(), "holds_keys"):
        _refuse_seeds(_checks.plain(key))
        _marked(key)
    return key


def _refuse_seeds(words: Tensor) -> None:
    """Keys that differ only in their low bits give the same numbers in another order."""
    values = [] if words.is_meta else words.flatten().tolist()
    seeds = [value for value in values if value in _SEEDS]
    # Among the keys of many runs one may be small by chance, and alone it does no harm.
    if seeds and len(seeds) >= min(2, len(values)):
        raise ValueError(
            f"`key` is the plain number {seeds[0]}, and such numbers give the same draws in another order; "
            f"make a key of it with fu.random.key({seeds[0]}), or with fu.random.fold_in(key, {seeds[0]})"
        )


def _marked(keys: Key) -> Key:
    """`checked` does not read marked keys or views of them, so it neither waits for a GPU nor refuses one by chance."""
    if _checks.readable():
        _checks.plain(keys).untyped_storage().holds_keys = True  # type: ignore[attr-defined]
    return keys
