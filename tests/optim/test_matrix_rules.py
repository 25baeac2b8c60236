import pytest
import torch

from fnunsup import optim, tree
from tests.helpers import assert_close, normal
from tests.optim.test_parts import gradient, trained

SHAPES = {"tall": (7, 3), "wide": (2, 5), "kernel": (9, 2, 2, 1), "bias": (4,)}
PARAMS = {name: normal(i, *shape).double() for i, (name, shape) in enumerate(SHAPES.items())}


def by_torch(outputs_first, adjust_lr="original", **settings):
    def as_torch(x):
        return x.T if x.ndim == 2 and not outputs_first else x.flatten(1) if x.ndim > 2 else x

    params = tree.map(torch.clone, PARAMS)
    *matrices, bias = views = [as_torch(p) for p in params.values()]
    peers = torch.optim.Muon(matrices, adjust_lr_fn=adjust_lr, **settings), torch.optim.Adam([bias], settings["lr"])
    for step in range(8):
        for view, g in zip(views, gradient(params, step).values(), strict=True):
            view.grad = as_torch(g)
        for peer in peers:
            peer.step()
    return params


@pytest.mark.parametrize("outputs_first", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"nesterov": False, "momentum": 0.5, "weight_decay": 0, "ns_steps": 3}, {"adjust_lr": "match_rms_adamw"}],
)
def test_muon_is_torchs_apart_from_its_rounding_to_bfloat16(outputs_first, settings, monkeypatch):
    ours = trained(optim.muon(0.02, outputs_first=outputs_first, **settings), PARAMS)[0]
    assert_close(ours, by_torch(outputs_first, lr=0.02, **settings), rtol=0, atol=5e-3)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert_close(ours, by_torch(outputs_first, lr=0.02, **settings), rtol=1e-9, atol=1e-10)


def test_muon_tells_the_outputs_by_the_bias_and_else_follows_torch():
    weight, bias = PARAMS["tall"], torch.ones(7).double()
    params = {"module": {"weight": weight, "bias": bias}, "ours": {"weight": weight.T, "bias": bias}, "bare": weight}
    default, as_torch = optim.muon(0.02), optim.muon(0.02, outputs_first=True)
    updates = default.update(params, default.init(params), params)[0]
    wanted = as_torch.update(weight, as_torch.init(weight), weight)[0]
    assert_close([updates["module"]["weight"], updates["ours"]["weight"].T, updates["bare"]], [wanted] * 3)


def test_lars_follows_its_equations():
    start = PARAMS | {"zero": torch.zeros(2, 2).double()}
    params, velocity = dict(start), dict.fromkeys(start, 0)
    for step in range(8):
        for name, g in gradient(params, step).items():
            w = params[name]
            if w.ndim > 1:
                g = g + 0.3 * w
                g = g * (0.02 * w.norm() / g.norm() if w.any() else 1)
            velocity[name] = 0.8 * velocity[name] + g
            params[name] = w - 0.01 * (step + 1) * velocity[name]
    optimizer = optim.lars(lambda n: 0.01 * (n.double() + 1), momentum=0.8, weight_decay=0.3, trust_coefficient=0.02)
    assert_close(trained(optimizer, start)[0], params, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (
            lambda a, **settings: optim.muon(ns_coefficients=(a, -4.775, 2.0315), **settings),
            {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.2, "eps": 5.0, "a": 3.4},
        ),
        (optim.lars, {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.2, "trust_coefficient": 0.1}),
    ],
)
def test_every_number_may_be_batched(make, settings):
    params = tree.map(torch.Tensor.float, PARAMS)
    grid = {name: torch.tensor([value, value / 2], dtype=torch.float64) for name, value in settings.items()}
    batched = torch.func.vmap(lambda own: trained(make(**own), params))(grid)
    alone = [trained(make(**{name: value / n for name, value in settings.items()}), params) for n in (1, 2)]
    assert_close(batched, tree.stack(alone))


@pytest.mark.parametrize("optimizer", [optim.muon(1.0, weight_decay=0), optim.lars(1.0)])
def test_the_step_ignores_the_size_of_the_gradient_and_is_zero_without_one(optimizer):
    weight, g = normal(0, 4, 3), normal(1, 4, 3)
    zero, usual, huge = (optimizer.update(size * g, optimizer.init(weight), weight)[0] for size in (0, 1, 1e30))
    assert not zero.any()
    assert_close(huge, usual, atol=1e-5)
