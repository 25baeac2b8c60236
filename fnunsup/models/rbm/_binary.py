"""The two ways in which `fit` trains a binary machine: by the exact gradient, and by persistent chains.

Each layer gets a last unit that is always 1, and the others are centred, on the mean of the data or on ½. So one
matrix θ, [visible + 1, hidden + 1], holds all params, and the energy is −vᵀθh. The gradient of the log-likelihood is
the mean of v·hᵀ over the data, less that over the machine's own states.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import optim, random
from fnunsup._sizes import check_room
from fnunsup.models._shared import binary_states, lbfgs
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State

_MAX_EXACT_WORK = 1 << 21  # inputs to units in an exact gradient; beyond it the chains are faster
_QUANTILES = 1 << 17  # of the logistic distribution, so a unit's chance of being on is right to 4e-6


def joined(weights: Tensor, visible_bias: Tensor, hidden_bias: Tensor) -> Tensor:
    return torch.cat([torch.cat([weights, visible_bias[:, None]], 1), F.pad(hidden_bias, (0, 1))[None]])


def parts(theta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return theta[:-1, :-1].contiguous(), theta[:-1, -1].contiguous(), theta[-1, :-1].clone()


def exact_pays(x: Tensor, hidden: int) -> bool:
    smaller, larger = sorted((x.shape[1], hidden))
    work = (larger << min(smaller, 64)) + len(x) * hidden * (1 + x.shape[1] / 64)
    return work <= _MAX_EXACT_WORK and binary_states.is_binary(x)


def fitted_exactly(start: Tensor, x: Tensor, mean: Tensor, steps: int) -> Tensor:
    """θ after L-BFGS. The machine's own mean is a sum over all states of its smaller layer."""
    rows, visible, hidden = *x.shape, start.shape[1] - 1
    smaller, centers = min(visible, hidden), _centers(start, mean)
    check_room(2 * (rows + 2**smaller) * (visible + hidden), x.device, "the exact gradient", "pass `exact=False`")
    own, other = centers if smaller == visible else centers[::-1]
    v, states = _units(x.to(start), centers[0]), _units(binary_states.all_states(smaller, start), own)
    # Without a prior it would rule out the rows that it has not seen. More hidden units each need less weight.
    variance = 36 / min(max(hidden, 6), 36)
    decay = F.pad(start.new_full((visible, hidden), 1 / (variance * max(rows, 150))), (0, 1, 0, 1))

    def summed_out(inputs: Tensor, center: Tensor) -> tuple[Tensor, Tensor]:
        """log Z·p for each state of a layer, and the other layer's means, from that layer's [units, states] inputs."""
        logs = F.softplus(inputs[:-1]).sum(0).add_(inputs[-1]).addmv_(inputs.T, center, alpha=-1)
        return logs, _means(inputs, center)

    @torch.inference_mode()
    def loss_and_slope(theta: Tensor) -> tuple[float, Tensor]:
        logs, h = summed_out(theta.T @ v.T, centers[1])
        table, means = summed_out((theta.T if smaller == visible else theta) @ states.T, other)
        model, pull = means.mul_(table.softmax(0)) @ states, decay * theta
        slope = torch.addmm((model if smaller == visible else model.T) + pull.T, h, v, alpha=-1 / rows).T
        return float(table.logsumexp(0)) - float(logs.mean()) + float(pull.flatten() @ theta.flatten()) / 2, slope

    return lbfgs.minimum(loss_and_slope, start, steps, tol=1e-6)


def persistent(
    key: Key, start: Tensor, chains: Tensor, mean: Tensor, optimizer: optim.Optimizer, k: int, *, draws: bool
) -> Algorithm:
    """Persistent CD as in `rbm.algorithm`, at a fraction of its cost. It `draws` from data that holds probabilities.

    A unit is on if its input plus logistic noise is positive. Fresh noise for every unit would be most of a step, so
    each chain takes a random stretch of one long, shuffled list of quantiles.
    """
    centers, widths = _centers(start, mean), [n - 1 for n in start.shape]
    quantiles = ((random.permutation(key, _QUANTILES).double() + 0.5) / _QUANTILES).logit().to(start)
    quantiles = quantiles[torch.arange(_QUANTILES + max(widths), device=key.device) % _QUANTILES]

    def init(key: Key, data: Tensor, params: Any = None) -> State:
        return State(start, (chains, optimizer.init({"theta": start})))

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        (theta, (v, moments)), (data_key, chain_key) = state, random.split(key)
        weights = theta[:-1, :-1]
        biases = theta[:-1, -1].addmv(theta[:-1], centers[1], alpha=-1), theta[-1, :-1] - centers[0] @ theta[:, :-1]
        stretches = random.bits(chain_key, (2, k * len(v))) & _QUANTILES - 1
        noise = (
            quantiles.unfold(0, len(bias), 1).index_select(0, own).add_(bias).split(len(v))
            for own, bias in zip(stretches, biases, strict=True)
        )
        for of_visible, of_hidden in zip(*noise, strict=True):
            h = torch.addmm(of_hidden, v, weights).gt_(0)
            v = torch.addmm(of_visible, h, weights.T).gt_(0)

        x = (random.bernoulli(data_key, batch) if draws else batch).to(theta)
        both = _units(torch.cat([x, v]), centers[0])
        shares = torch.cat([theta.new_full((len(x),), -1 / len(x)), theta.new_full((len(v),), 1 / len(v))])
        slope = both.T @ _means(theta.T @ both.T, centers[1]).mul_(shares).T
        updates, moments = optimizer.update({"theta": slope}, moments, {"theta": theta})
        return State(theta + updates["theta"], (v, moments)), {}

    return Algorithm(init, step)


def _centers(theta: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    return F.pad(mean.to(theta), (0, 1)), F.pad(torch.full_like(theta[0, 1:], 0.5), (0, 1))


def _units(states: Tensor, center: Tensor) -> Tensor:
    return F.pad(states, (0, 1), value=1) - center


def _means(inputs: Tensor, center: Tensor) -> Tensor:
    """Those of a layer's centred units, in place of their [units, states] `inputs`."""
    inputs.sigmoid_()[-1] = 1
    return inputs.sub_(center[:, None])
