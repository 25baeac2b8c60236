from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

from fnunsup import optim, tree
from tests.helpers import assert_close, assert_equal, normal

PARAMS = {"w": normal(0, 3, 2, dtype=torch.float64), "b": normal(1, 2, dtype=torch.float64)}
STEPS = 20


def gradient(params, step):
    return {name: p**3 + normal(step, *p.shape, dtype=p.dtype) for name, p in params.items()}


def ours(optimizer, params=PARAMS):
    state, path = optimizer.init(params), []
    for step in range(STEPS):
        updates, state = optimizer.update(gradient(params, step), state, params)
        params = optim.apply_updates(params, updates)
        path.append(params)
    return path


def theirs(make, clip=lambda params: None, schedule=None):
    params = tree.map(torch.clone, PARAMS)
    optimizer, path = make(list(params.values())), []
    scheduler = schedule and schedule(optimizer)
    for step in range(STEPS):
        for name, g in gradient(params, step).items():
            params[name].grad = g
        clip(params.values())
        optimizer.step()
        if scheduler:
            scheduler.step()
        path.append(tree.map(torch.clone, params))
    return path


RULES = [
    (optim.sgd, SGD, {"lr": 0.05}),
    (optim.sgd, SGD, {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}),
    (partial(optim.sgd, nesterov=True), partial(SGD, nesterov=True), {"lr": 0.02, "momentum": 0.8}),
    (optim.adam, Adam, {}),
    (optim.adam, lambda p, b1, b2, **s: Adam(p, betas=(b1, b2), **s), {"lr": 0.1, "b1": 0.5, "b2": 0.9, "eps": 0.01}),
    (optim.adamw, AdamW, {}),
    (optim.adamw, AdamW, {"lr": 0.1, "weight_decay": 0.3}),
    (optim.rmsprop, RMSprop, {}),
    (optim.rmsprop, RMSprop, {"lr": 0.01, "alpha": 0.8, "eps": 0.01, "momentum": 0.6}),
]


@pytest.mark.parametrize(("make", "peer", "settings"), RULES)
def test_agrees_with_torch_step_for_step(make, peer, settings):
    assert_close(ours(make(**settings)), theirs(partial(peer, **settings)), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("make", "peer", "settings"), [rule for rule in RULES if rule[2]])
def test_every_rate_may_be_batched_and_leaves_the_dtype_alone(make, peer, settings):
    params = tree.map(torch.Tensor.float, PARAMS)
    for name, value in settings.items():
        values = torch.tensor([value, value / 2], dtype=torch.float64)
        batched = torch.func.vmap(lambda v, name=name: ours(make(**{**settings, name: v}), params)[-1])(values)
        assert_close(batched, tree.stack([ours(make(**{**settings, name: v}), params)[-1] for v in values.tolist()]))


@pytest.mark.parametrize(
    ("clip", "peer"),
    [
        (optim.clip_by_global_norm, torch.nn.utils.clip_grad_norm_),
        (optim.clip_by_value, torch.nn.utils.clip_grad_value_),
    ],
)
def test_clipping_in_a_chain(clip, peer):
    limits = torch.tensor([0.5, 2.5], dtype=torch.float64)
    got = torch.func.vmap(lambda limit: ours(optim.chain(clip(limit), optim.sgd(0.05, momentum=0.5))))(limits)
    wanted = [
        theirs(partial(SGD, lr=0.05, momentum=0.5), lambda p, limit=limit: peer(p, limit)) for limit in (0.5, 2.5)
    ]
    assert_close(got, tree.stack(wanted), rtol=1e-5)


def test_clipping_survives_zero_and_huge_gradients():
    clip = optim.clip_by_global_norm(1.0)
    assert clip.update(torch.zeros(2), (), None)[0].tolist() == [0, 0]
    assert clip.update(torch.tensor([3e30, 4e30]), (), None)[0].tolist() == pytest.approx([0.6, 0.8])


def test_cosine_agrees_with_torchs_scheduler():
    schedule = partial(lr_scheduler.CosineAnnealingLR, T_max=STEPS, eta_min=0.01)
    assert_close(
        ours(optim.adamw(optim.cosine(0.1, STEPS, end=0.01))),
        theirs(partial(AdamW, lr=0.1), schedule=schedule),
        1e-9,
        1e-12,
    )


def test_schedules_at_known_points():
    counts = torch.tensor([0, 5, 10, 60, 110, 999])
    assert optim.warmup_cosine(2.0, 10, 110, end=0.5)(counts).tolist() == pytest.approx([0, 1, 2, 1.25, 0.5, 0.5])
    assert optim.warmup(3.0, 0)(0) == 3
    swept = torch.func.vmap(lambda steps: optim.warmup_cosine(1.0, steps, 20)(5))(torch.tensor([0, 10]))
    assert swept.tolist() == pytest.approx([0.5 + 0.5**1.5, 0.5])


def first_update(optimizer, p, g):
    return optimizer.update(g, optimizer.init(p), p)[0]


@pytest.mark.parametrize("optimizer", [optim.adam(), optim.rmsprop()])
def test_a_zero_gradient_in_half_precision_gives_no_update(optimizer):
    assert first_update(optimizer, torch.ones(1).half(), torch.zeros(1).half()) == 0


def test_weight_decay_comes_before_the_step():
    one = torch.ones(1)
    assert one + first_update(optim.adamw(0.1, weight_decay=0.5), one, one) == pytest.approx(0.85)


def test_updates_change_no_argument():
    optimizer = optim.chain(optim.clip_by_value(1), optim.adamw(0.1), optim.rmsprop(momentum=0.5))
    arguments = gradient(PARAMS, 0), optimizer.init(PARAMS), PARAMS
    before = tree.map(torch.clone, arguments)
    optimizer.update(*arguments)
    assert_equal(arguments, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.adam(-1), "`lr`"),
        (lambda: optim.adam("1e-3"), "`lr` must be a number"),
        (lambda: optim.adam(float("nan")), "`lr` must be a number"),
        (lambda: optim.adam(b2=1), "`b2`"),
        (lambda: optim.clip_by_global_norm(0), "`max_norm`"),
        (lambda: optim.warmup_cosine(1, 20, 10), "warmup_steps"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
