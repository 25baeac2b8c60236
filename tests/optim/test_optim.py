from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

import fnunsup as fu
from fnunsup import optim, tree
from fnunsup.optim.optimizer import _rounding_error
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


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda n: optim.warmup_cosine(1.0, 2, 2 + n), [0, 0.5, 0, 0]),
        (lambda n: optim.warmup_cosine(1.0, 2 + n, 2, end=0.25), [0, 0.5, 0.25, 0.25]),
        (lambda n: optim.warmup_cosine(1.0, n, 2), [1, 0.5, 0, 0]),
        (lambda n: optim.warmup_cosine(1.0, n, n, end=0.25), [0.25] * 4),
        (lambda n: optim.warmup(optim.linear(4, 1, n), 2), [0, 2, 1, 1]),
        (lambda n: optim.warmup(optim.warmup(optim.cosine(4, n, end=1), n), 2), [0, 2, 1, 1]),
        (lambda n: optim.warmup(optim.warmup(optim.cosine(4, n, end=1), 2), 1), [0, 0, 2, 1]),
        (lambda n: optim.linear(0, 1, n), [1] * 4),
    ],
)
def test_an_empty_phase_is_skipped_and_changes_no_other(make, expected):
    counts = torch.arange(4)
    assert make(0)(counts).tolist() == pytest.approx(expected)
    for empty in torch.zeros(2), torch.zeros(2, dtype=torch.int64):
        assert torch.func.vmap(lambda n: make(n)(counts))(empty)[1].tolist() == pytest.approx(expected)


def test_an_empty_phase_beside_others_in_a_grid():
    swept = torch.func.vmap(lambda steps: optim.warmup_cosine(1.0, 2, steps)(torch.arange(4)))(torch.tensor([2, 4]))
    assert_close(swept, torch.tensor([[0, 0.5, 0, 0], [0, 0.5, 1, 0.5]]).double())


HALVES = [torch.bfloat16, torch.float16]
OWN_RULE = optim.Optimizer(lambda params: (), lambda grads, state, params: (tree.map(lambda g: -1e-4 * g, grads), ()))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "optimizer",
    [
        optim.sgd(1e-4),
        optim.sgd(2e-5, momentum=0.9, nesterov=True, weight_decay=0.1),
        optim.adamw(2e-4, weight_decay=0.5),
        optim.rmsprop(1e-4, momentum=0.5),
        optim.chain(optim.clip_by_global_norm(1.0), optim.adam(2e-4)),
        optim.chain(optim.chain(optim.adam(1e-3)), optim.clip_by_value(2e-4)),
        optim.chain(OWN_RULE),
    ],
    ids=lambda optimizer: optimizer.description[:20],
)
def test_half_precision_params_follow_float32_ones(optimizer, dtype):
    def trained(dtype):
        params = {"w": torch.tensor([1, -0.5, 3], dtype=dtype), "scalar": torch.ones((), dtype=dtype)}
        params["wide"] = torch.ones(1)
        state = optimizer.init(params)
        for _ in range(100):
            updates, state = optimizer.update(tree.map(lambda p: 2 * (p - 2), params), state, params)
            params = optim.apply_updates(params, updates)
        return params

    expected = trained(torch.float32)
    assert expected["scalar"] > 1.009
    expected |= {name: expected[name].to(dtype) for name in ("w", "scalar")}
    assert_close(trained(dtype), expected, rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_the_rounding_error_is_that_of_a_cast(dtype):
    x = torch.cat([normal(0, 5000) * 10 ** (-3 * normal(1, 5000).abs()), torch.tensor([0, 1, 1 - 1e-7, 1 + 1e-7, 6e4])])
    assert_equal(_rounding_error(x, dtype), x - x.to(dtype))


def towards_two(lr, dtype=torch.bfloat16):
    def loss(w, key, x):
        return (w - 2).square() * x, {}

    return fu.descend(loss, lambda key, x: torch.ones(1, dtype=dtype), optim.adam(lr))


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_params_train_in_fit(dtype):
    run = fu.fit(fu.random.key(0), towards_two(1e-3, dtype), torch.ones(1), steps=300, progress=False)
    assert run.params.dtype == dtype
    assert run.params.item() == pytest.approx(1.28, abs=0.005)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_half_precision_params_train_in_a_sweep(compile):
    options = {"seeds": 1, "grid": {"lr": [1e-3, 1e-4]}, "steps": 100, "compile": compile, "progress": False}
    runs = fu.sweep(lambda lr: fu.repeat(towards_two(lr), 3), torch.ones(1), **options)
    assert [run.params.item() for run in runs] == pytest.approx([1.28, 1.03], abs=0.005)


def test_half_precision_params_keep_a_change_from_outside():
    optimizer, p = optim.sgd(1e-3), torch.ones(1, dtype=torch.bfloat16)
    _, state = optimizer.update(-p, optimizer.init(p), p)
    assert optim.apply_updates(3 * p, optimizer.update(-p, state, 3 * p)[0]) == 3


def test_clipping_alone_gives_gradients_in_half_precision():
    clip, p = optim.chain(optim.clip_by_value(1), optim.clip_by_global_norm(1)), torch.ones(1, dtype=torch.bfloat16)
    assert first_update(clip, p, p / 1024) == 1 / 1024


@pytest.mark.parametrize(("make", "peer", "settings"), RULES)
def test_complex_params_agree_with_torch(make, peer, settings, monkeypatch):
    monkeypatch.setitem(PARAMS, "w", torch.view_as_complex(PARAMS["w"]))
    found = ours(optim.chain(optim.clip_by_global_norm(2.0), make(**settings)))
    assert_close(found, theirs(partial(peer, **settings), lambda p: torch.nn.utils.clip_grad_norm_(p, 2.0)))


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
