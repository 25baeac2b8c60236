import pytest
import torch

import fnunsup as fu
from fnunsup import optim, tree
from tests.helpers import assert_close, assert_equal, normal

PARAMS = {
    "bias": normal(0, 3).double(),
    "net": {str(i): {"weight": normal(i, 3, 3).double(), "bias": normal(i + 1, 3).double()} for i in (1, 10)},
}


def gradient(params, step):
    return tree.map(lambda p: p**3 + normal(step, *p.shape).to(p.dtype), params)


def trained(optimizer, params=PARAMS, state=None, steps=range(8)):
    state = optimizer.init(params) if state is None else state
    for step in steps:
        updates, state = optimizer.update(gradient(params, step), state, params)
        params = optim.apply_updates(params, updates)
    return params, state


def test_a_partition_under_global_clipping_is_torchs_parameter_groups():
    leaves = tree.paths(tree.map(torch.clone, PARAMS))
    groups = [
        {"params": [leaves["net/1/weight"], leaves["net/1/bias"]], "lr": 0.3},
        {"params": [leaves["bias"], leaves["net/10/bias"]], "weight_decay": 0},
        {"params": [leaves["net/10/weight"]]},
    ]
    peer = torch.optim.AdamW(groups, lr=0.1, weight_decay=0.2, eps=0.1)
    for step in range(8):
        for path, g in gradient(leaves, step).items():
            leaves[path].grad = g
        torch.nn.utils.clip_grad_norm_(leaves.values(), 0.5)
        peer.step()

    def ours(lr):
        rules = {"net/1": optim.adamw(lr, weight_decay=0.2, eps=0.1), "*/bias": optim.adam(0.1, eps=0.1)}
        parts = optim.partition(rules, optim.adamw(0.1, weight_decay=0.2, eps=0.1))
        return trained(optim.chain(optim.clip_by_global_norm(0.5), parts))[0]

    assert_close(tree.take(torch.func.vmap(ours)(torch.tensor([0.01, 0.3])), 1), leaves, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("pattern", "frozen"),
    [
        ("bias", {"bias"}),
        (("*/weight", "net/1/"), {"net/1/weight", "net/10/weight", "net/1/bias"}),
        ("net/1*/bias", {"net/1/bias", "net/10/bias"}),
        (lambda path, leaf: leaf.ndim < 2, {"bias", "net/1/bias", "net/10/bias"}),
    ],
)
def test_exactly_the_matching_leaves_are_frozen(pattern, frozen, dtype):
    before = tree.map(lambda p: p.to(dtype), PARAMS)
    after = tree.paths(trained(optim.partition({pattern: None}, optim.adamw(0.1)), before)[0])
    assert {path for path, p in tree.paths(before).items() if p.equal(after[path])} == frozen


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"weight": None}, ValueError, "'weight' in `rules` matches no leaf; the paths are 'bias', 'net/1/weight'"),
        ({("*/bias", "*/scale"): None}, ValueError, r"'\*/scale' in `rules` matches no leaf"),
        ({"net": None, "net/1": optim.sgd(1)}, ValueError, "earlier `rules` take every leaf that 'net/1'"),
        ({"net": 0.1}, TypeError, r"`rules\['net'\]` must come from fu.optim"),
        ({0: None}, TypeError, "must be a string or a function"),
        ("net", TypeError, "`rules` must be a dict"),
    ],
)
def test_bad_rules_are_refused(rules, error, message):
    with pytest.raises(error, match=message):
        optim.partition(rules, optim.sgd(1)).init(PARAMS)


@pytest.mark.parametrize(
    "rule",
    [
        optim.adamw(0.05, resettable=True),
        optim.sgd(0.02, momentum=0.9),
        optim.rmsprop(0.01, momentum=0.5),
    ],
)
def test_reset_entries_go_on_as_under_a_new_optimizer_and_the_others_as_before(rule):
    optimizer = optim.chain(optim.clip_by_value(2.0), optim.partition({"net/1": rule, "net/10/bias": None}, rule))
    params, state = trained(optimizer)
    dead = torch.tensor([False, True, False])
    reset = optim.reset_moments(state, params, {"bias": True, "net/1": dead, "net/10/weight": dead[None]})
    got, fresh, usual = (tree.paths(trained(optimizer, params, own, range(8, 12))[0]) for own in (reset, None, state))
    masks = {"bias": dead | True, "net/1/weight": dead[:, None], "net/1/bias": dead, "net/10/weight": dead}
    wanted = usual | {path: torch.where(mask, fresh[path], usual[path]) for path, mask in masks.items()}
    assert_close(got, wanted, rtol=1e-12, atol=1e-12)
    assert not got["bias"].allclose(usual["bias"])


def test_resettable_adam_is_adam_until_a_reset():
    assert_close(trained(optim.adam(0.1, resettable=True))[0], trained(optim.adam(0.1))[0], rtol=1e-12, atol=1e-12)


def test_a_late_reset_of_plain_adam_lengthens_steps_as_the_manual_says():
    one, optimizer = torch.ones(1), optim.adam(1.0)
    state = optimizer.update(one, optimizer.init(one), one)[1] | {"count": torch.tensor(10**5)}
    state, steps = optim.reset_moments(state, one, {"*": True}), []
    for _ in range(30):
        update, state = optimizer.update(one, state, one)
        steps.append(-update.item())
    assert (steps[0], steps[11], max(steps)) == pytest.approx((3.2, 6.6, 6.6), abs=0.05)


def test_a_reset_reaches_any_optimizer_in_an_algorithm_and_nothing_else():
    def update(grads, velocity, params):
        velocity = tree.map(torch.add, velocity, grads)
        return tree.map(lambda v: -0.1 * v, velocity), velocity

    def loss(params, key, x):
        return (x - params["mean"] - params["count"]["mean"]).square().sum(1), {}

    own = optim.Optimizer(lambda params: tree.map(torch.zeros_like, params), update)
    parts = {"own": fu.descend(loss, None, own), "muon": fu.descend(loss, None, optim.muon())}
    both = fu.alternate(lambda key, x: {"mean": torch.ones(2), "count": {"mean": torch.ones(2)}}, **parts)
    (params, carry), _ = fu.unroll(fu.random.key(0), both, normal(0, 4, 2), steps=2)
    before = {"average": params, **carry}
    after = tree.paths(optim.reset_moments(before, params, {"mean": True}))
    changed = [path for path, x in tree.paths(before).items() if not x.equal(after[path])]
    assert changed == ["own/optimizer/mean", "muon/optimizer/2/mean/mean", "muon/optimizer/2/square/mean"]
    assert_equal([after[path] for path in changed], [torch.zeros(2)] * 3)


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ({"head": True}, ValueError, "'head' in `where` matches no leaf"),
        ({"bias": torch.tensor([0, 2])}, TypeError, "boolean mask, not torch.int64"),
        ({"bias": torch.ones(4, dtype=torch.bool)}, ValueError, r"shape \(4,\) for 'bias', of shape \(3,\)"),
        (["bias"], TypeError, "`where` must be a dict"),
    ],
)
def test_bad_resets_are_refused(where, error, message):
    with pytest.raises(error, match=message):
        optim.reset_moments(optim.adam().init(PARAMS), PARAMS, where)
