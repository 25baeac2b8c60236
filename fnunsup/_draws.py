"""Torch's own random functions with their numbers from a key, for `random.sample` and `nn.from_module`.

No draw reads a value or loops until it succeeds, so all of them work under `vmap` and in a trace.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from fnunsup import _checks, _operators, random
from fnunsup._numerics import Scalar, widen
from fnunsup._patches import Patches
from fnunsup.random import Key

_TRIES = 8  # of a gamma draw. Each fails less than one time in 20, so all of them once in 10¹⁰.

PATCHES = Patches(
    {
        # An autograd.Function of the old kind, which torch.func refuses.
        "torch.distributions.dirichlet:_Dirichlet.apply": torch._sample_dirichlet,
        # Without its loop that draws a matrix again if rounding made it singular.
        "torch.distributions.wishart:Wishart.rsample": lambda self, sample_shape=(), max_try_correction=None: (
            self._bartlett_sampling(torch.Size(sample_shape))
        ),
    }
)


def sample(key: Key, distribution: Distribution, shape: Sequence[int]) -> Tensor:
    if not isinstance(distribution, Distribution):
        raise TypeError(f"`distribution` must be one of torch.distributions, not {type(distribution).__name__}")
    with PATCHES.applied(), Draws(key) as draws:
        result = (distribution.rsample if distribution.has_rsample else distribution.sample)(torch.Size(shape))
    return draws.read(result)


class Draws(TorchFunctionMode):
    """Gives each draw inside it the next key. The stand-ins' arguments have torch's names, since callers use them."""

    def __init__(self, key: Key | None) -> None:
        super().__init__()
        self.own_key, self._draws = key, 0
        self._moved: dict[int, tuple[Tensor, Tensor]] = {}  # by `id`, a tensor and the one that stands for it
        self._outdated: set[Any] = set()  # storages that missed a write
        self._sampled = False  # from a gamma or categorical distribution, after which torch's own code needs help

    @property
    def position(self) -> tuple[int, bool]:
        """Setting it back repeats the draws since."""
        return self._draws, self._sampled

    @position.setter
    def position(self, position: tuple[int, bool]) -> None:
        self._draws, self._sampled = position

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, *self.current(args, kwargs or {}))

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _STAND_INS:
            return _STAND_INS[func](self, *args, **kwargs)
        if _is_random(name := getattr(func, "__name__", "")):
            raise ValueError(f"`{name}` would use torch's global random numbers, and has no keyed form")
        return func(*args, **kwargs)

    def current(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        def read(x: Any) -> Any:  # not by `tree.map`, which would make a plain tuple of a torch.Size
            if isinstance(x, Tensor):
                return self.read(x)
            return type(x)(map(read, x)) if type(x) in (list, tuple) else x

        return read(args), {name: read(x) for name, x in kwargs.items()}

    def latest(self, x: Tensor) -> Tensor:
        """`x` after the writes so far."""
        while id(x) in self._moved:
            x = self._moved[id(x)][1]
        if self._outdated and storage(x) in self._outdated:
            raise ValueError(
                "the module writes values that differ by run into a view of a tensor that all runs share; "
                "use the operation's result, without `inplace`"
            )
        return x

    def read(self, x: Tensor) -> Tensor:
        """As the code inside sees it."""
        return self.latest(x)

    def write(self, target: Tensor, value: Tensor) -> Tensor:
        """`target.copy_(value)`, which vmap refuses if only the value differs by run."""
        if _checks.plain(target).ndim >= _checks.plain(value).ndim:
            return target.copy_(value)
        self._outdated.add(storage(target))
        self._moved[id(target)] = target, value
        return value

    def key(self, generator: Any = None) -> Key:
        if generator is not None:
            raise ValueError("the state of a `generator` is not in the params; leave it out, and the draw uses the key")
        if self.own_key is None:
            raise ValueError(
                "the module draws random numbers even in inference; pass `apply` a key, "
                "or draw only if `self.training`, as with F.dropout's `training=self.training`"
            )
        self._draws += 1
        return random.fold_in(self.own_key, self._draws)

    def draw(
        self, draw: Callable[..., Tensor], shape: Any, *, dtype: Any = None, device: Any = None, **options: Any
    ) -> Tensor:
        generator = options.pop("generator", None)
        if any(options.get(name) not in (None, False) for name in ("out", "requires_grad")):
            raise ValueError("a draw from the key takes neither `out` nor `requires_grad`; leave them out")
        dtype = dtype or torch.get_default_dtype()
        if dtype.is_complex:
            parts = (draw(self.key(generator), shape, dtype=dtype.to_real()) for _ in range(2))
            return (torch.complex(*parts) * (0.5**0.5 if draw is random.normal else 1)).to(device=device)
        if not dtype.is_floating_point:
            raise TypeError(f"`rand` and `randn` give floating-point numbers, not {dtype}")
        return draw(self.key(generator), shape, dtype=dtype).to(device=device)

    def unit(self, shape: Sequence[int], like: Tensor, generator: Any = None) -> Tensor:
        """Uniform in float64, so that an inverse distribution function reaches far into its tails."""
        return self.draw(random.uniform, shape, dtype=torch.float64, device=like.device, generator=generator)

    def bernoulli(self, input: Tensor, p: float | Tensor | None = None, *, generator: Any = None) -> Tensor:
        p = input if p is None else p
        if _checks.anywhere(torch.as_tensor((p < 0) | (p > 1))):
            raise ValueError("the probabilities of `bernoulli` must be in [0, 1]")
        return random.bernoulli(self.key(generator).to(input.device), p, input.shape).to(input.dtype)

    def normal(self, mean: Scalar = 0.0, std: Scalar = 1.0, size: Any = None, **options: Any) -> Tensor:
        if given := [x for x in (mean, std) if isinstance(x, Tensor)]:
            size = torch.broadcast_shapes(*(x.shape for x in given))
            options |= {"dtype": given[0].dtype, "device": given[0].device}
        _checks.within("std", std, 0)
        return (mean + std * self.draw(random.normal, size, **options)).detach()  # as in torch

    def normal_(self, input: Tensor, mean: float = 0.0, std: float = 1.0, **options: Any) -> Tensor:
        return self.write(input, self.normal(mean, std, input.shape, dtype=input.dtype, device=input.device, **options))

    def uniform_(self, input: Tensor, low: float = 0.0, /, to: float = 1.0, **options: Any) -> Tensor:
        low = options.pop("from", low)
        unit = self.draw(random.uniform, input.shape, dtype=input.dtype, device=input.device, **options)
        return self.write(input, low + (to - low) * unit)

    def exponential_(self, input: Tensor, lambd: float = 1.0, *, generator: Any = None) -> Tensor:
        return self.write(input, (self.unit(input.shape, input, generator).log() / -lambd).to(input.dtype))

    def cauchy_(self, input: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Any = None) -> Tensor:
        angle = math.pi * (self.unit(input.shape, input, generator) - 0.5)
        return self.write(input, (median + sigma * angle.tan()).to(input.dtype))

    def gamma(self, input: Tensor, generator: Any = None) -> Tensor:
        self._sampled, value = True, _log_gamma(self.key(generator), input).exp().to(input.dtype)
        return _Reparameterized.apply(value.clamp(min=torch.finfo(input.dtype).tiny), input, _gamma_slope)

    def dirichlet(self, input: Tensor, generator: Any = None) -> Tensor:
        limits = torch.finfo(input.dtype)
        value = _log_gamma(self.key(generator), input).softmax(-1).to(input.dtype)
        value = value.clamp(limits.tiny, 1 - limits.eps / 2)
        moving = _Reparameterized.apply(value, input, _dirichlet_slope)
        return moving - value * (moving - value).sum(-1, keepdim=True)  # what one share gains, all lose

    def multinomial(
        self, input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None
    ) -> Tensor:
        self._sampled, weights = True, input.detach().double()
        if _checks.anywhere((weights < 0).any(-1) | ((weights != 0).sum(-1) < (1 if replacement else num_samples))):
            raise ValueError("`multinomial` needs weights that are not negative, and enough that are above 0")
        if not replacement:
            return (weights / -self.unit(input.shape, input, generator).log()).topk(num_samples).indices
        # In the shape that a Categorical gives it, whose first axis may be the rows of a batch.
        shape = (*([num_samples] if num_samples > 1 else []), *input.shape[:-1])
        unit = self.unit(shape, input, generator).reshape(num_samples, *input.shape[:-1]).movedim(0, -1)
        totals = weights.cumsum(-1) + torch.zeros_like(unit[..., :1])  # one for each run, or the search would warn
        found = torch.searchsorted(totals, (unit * totals[..., -1:]).contiguous())
        return found.clamp(max=input.shape[-1] - 1)  # for the NaN of a failed run

    def poisson(self, input: Tensor, generator: Any = None) -> Tensor:
        return _poisson(self.unit(input.shape, input, generator), input.detach().double())[0].to(input.dtype)

    def binomial(self, count: Tensor, prob: Tensor, generator: Any = None) -> Tensor:
        unit = self.unit(count.shape, count, generator)
        return _binomial(unit, count.detach().double(), prob.detach().double())[0].to(count.dtype)

    def gumbel_softmax(
        self, logits: Tensor, tau: Scalar = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
    ) -> Tensor:
        noise = -(-self.unit(logits.shape, logits).log()).log()
        soft = ((logits + noise.to(logits.dtype)) / tau).softmax(dim)
        if not hard:
            return soft
        return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) + (soft - soft.detach())

    def one_hot(self, tensor: Tensor, num_classes: int = -1) -> Tensor:
        """Torch's reads the values to check them, which fails on drawn classes."""
        if not self._sampled or num_classes < 0:
            return F.one_hot(tensor, num_classes)
        return torch.zeros_like(tensor)[..., None].expand(*tensor.shape, num_classes).scatter(-1, tensor[..., None], 1)

    def new(self, input: Tensor, *args: Any, **options: Any) -> Tensor:
        """Torch's gives one tensor for all runs, in which a Multinomial could not count."""
        is_shape = self._sampled and args and isinstance(args[0], torch.Size)
        return input.new_zeros(*args, **options) if is_shape else input.new(*args, **options)

    def clamp_(self, input: Tensor, *args: Any, **options: Any) -> Tensor:
        """Torch's has no batching rule."""
        if not self._sampled:
            return input.clamp_(*args, **options)
        return self.write(input, input.clone().clamp(*args, **options))


def storage(x: Tensor) -> torch.UntypedStorage | None:
    """What a tensor shares with its views."""
    return _checks.plain(x).untyped_storage() if x.layout == torch.strided else None


def _log_gamma(key: Key, concentration: Tensor) -> Tensor:
    """The logarithms of gamma draws, which do not underflow, by the method of Marsaglia and Tsang (2000)."""
    alpha, keys = torch.atleast_1d(concentration.detach().double()), random.split(key.to(concentration.device), 3)
    x = random.normal(keys[0], (*alpha.shape, _TRIES), dtype=torch.float64)
    u = random.uniform(keys[1], x.shape, dtype=torch.float64)
    d = torch.where(alpha < 1, alpha + 1, alpha)[..., None] - 1 / 3
    log_v = 3 * (x / (9 * d).sqrt()).log1p()  # NaN, and so rejected, where v is negative
    accepted = u.log() < x.square() / 2 + d * (log_v - log_v.expm1())
    first = accepted.to(torch.uint8).argmax(-1, keepdim=True)
    logs = (d.log() + torch.where(accepted, log_v, 0).gather(-1, first))[..., 0]
    shrinking = random.uniform(keys[2], alpha.shape, dtype=torch.float64).log() / alpha
    return (logs + torch.where(alpha < 1, shrinking, 0)).view(concentration.shape)


def _gamma_slope(value: Tensor, concentration: Tensor) -> Tensor:
    return torch._standard_gamma_grad(concentration, value)


def _dirichlet_slope(value: Tensor, concentration: Tensor) -> Tensor:
    return torch._dirichlet_grad(value, concentration, concentration.sum(-1, keepdim=True).expand_as(value))


class _Reparameterized(torch.autograd.Function):
    """A draw, whose derivative by its concentration is `slope(value, concentration)`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, concentration: Tensor, slope: Callable[..., Tensor]) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *saved, ctx.slope = inputs
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient * _Slope.apply(ctx.slope, *ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, _: Any, tangent: Tensor, __: Any) -> Tensor:
        return tangent * _Slope.apply(ctx.slope, *ctx.saved_tensors)


class _Slope(torch.autograd.Function):
    """Torch's kernels for those slopes have no batching rule."""

    @staticmethod
    def forward(slope: Callable[..., Tensor], value: Tensor, concentration: Tensor) -> Tensor:
        return slope(widen(value), widen(concentration)).to(value.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is differentiated."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        raise NotImplementedError("as in torch, a gamma, beta or Dirichlet draw has no second derivative")

    @staticmethod
    def vmap(info: Any, axes: Any, slope: Any, *args: Tensor) -> tuple[Tensor, int]:
        runs = [x[None] if axis is None else x.movedim(axis, 0) for x, axis in zip(args, axes[1:], strict=True)]
        return _Slope.apply(slope, *torch.broadcast_tensors(*runs)), 0


def _quantiles(name: str, unit: Tensor, *parameters: Tensor) -> list[Tensor]:
    import scipy.stats

    found = getattr(scipy.stats, name).ppf(*(x.numpy(force=True) for x in (unit, *parameters)))
    return [torch.as_tensor(found, device=unit.device).contiguous()]


_poisson = _operators.per_run(
    "poisson",
    lambda unit, rate: _quantiles("poisson", unit, rate),
    lambda unit, rate: [unit.new_empty(unit.shape)],
    what="a Poisson draw",
)
_binomial = _operators.per_run(
    "binomial",
    lambda unit, count, p: _quantiles("binom", unit, count, p),
    lambda unit, count, p: [unit.new_empty(unit.shape)],
    what="a binomial draw",
)


def _sized(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def stand_in(draws: Draws, *shape: Any, size: Any = None, **options: Any) -> Tensor:
        return draws.draw(draw, size or (shape[0] if len(shape) == 1 else shape), **options)

    return stand_in


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def stand_in(draws: Draws, input: Tensor, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        return draws.draw(draw, input.shape, dtype=dtype or input.dtype, device=device or input.device, **options)

    return stand_in


@functools.cache
def _is_random(name: str) -> bool:
    name = name.partition(".")[0]  # an operator's overload
    if name.removesuffix("_with_indices") in _DRAWING_INSIDE:
        return True
    if name.startswith("__") or not hasattr(torch.ops.aten, name):
        return False
    packet = getattr(torch.ops.aten, name)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags for overload in overloads)


_DRAWING_INSIDE = {
    *("fractional_max_pool2d", "fractional_max_pool3d", "kaiming_uniform_"),
    *("lobpcg", "pca_lowrank", "svd_lowrank"),
}
_STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.rand: _sized(random.uniform),
    torch.randn: _sized(random.normal),
    torch.rand_like: _like(random.uniform),
    torch.randn_like: _like(random.normal),
    torch.bernoulli: Draws.bernoulli,
    Tensor.bernoulli: Draws.bernoulli,
    Tensor.bernoulli_: lambda draws, x, p=0.5, **options: draws.write(x, draws.bernoulli(x, p, **options)),
    torch.normal: Draws.normal,
    Tensor.normal_: Draws.normal_,
    Tensor.uniform_: Draws.uniform_,
    Tensor.exponential_: Draws.exponential_,
    Tensor.cauchy_: Draws.cauchy_,
    torch._standard_gamma: Draws.gamma,
    torch._sample_dirichlet: Draws.dirichlet,
    torch.multinomial: Draws.multinomial,
    Tensor.multinomial: Draws.multinomial,
    torch.poisson: Draws.poisson,
    torch.binomial: Draws.binomial,
    F.gumbel_softmax: Draws.gumbel_softmax,
    F.one_hot: Draws.one_hot,
    Tensor.new: Draws.new,
    Tensor.clamp_: Draws.clamp_,
}
