"""What a module holds besides its weights, and what threads share."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vmap
from torch.nn.utils import prune

import fnunsup as fu
from fnunsup import tree
from fnunsup.nn import from_module, to_module
from tests.helpers import assert_close, assert_equal
from tests.laws.cases.networks import shrinking
from tests.nn.modules.test_from_module import KEY, KEYS, ROWS, Custom, mlp


def trained(module):
    net = from_module(module, pretrained=True)
    return fu.sweep(shrinking(net), ROWS, seeds=2, grid={"lr": [0.1]}, steps=2, progress=False)[0].params


@pytest.mark.parametrize(
    "attach",
    [
        lambda layer: layer.weight.register_hook(lambda g: g.tril()),
        lambda layer: layer.bias.register_post_accumulate_grad_hook(lambda p: None),
        lambda layer: layer.register_full_backward_hook(lambda *args: None),
        lambda layer: layer.register_full_backward_pre_hook(lambda *args: None),
        lambda layer: layer.register_backward_hook(lambda *args: None),
    ],
)
def test_gradient_hooks_are_refused(attach):
    module = mlp()
    attach(module[3])
    with pytest.raises(ValueError, match=r"layer '3'.* hook"):
        from_module(module)


def test_a_hook_on_an_activation_works():
    def forward(self, x):
        h = self.layer(x)
        h.register_hook(lambda g: -g)
        return h

    module = Custom(forward, layer=nn.Linear(4, 2))
    net = from_module(module, pretrained=True)
    found = vmap(grad(lambda params: net.apply(params, ROWS).sum()))(vmap(net.init)(KEYS))
    assert found["layer"]["bias"].unique().tolist() == [-6]


def test_a_complex_weight_is_in_the_params():
    assert list(from_module(Custom(None, gain=nn.Parameter(torch.ones(2) * 1j))).init(KEY)) == ["gain"]


def test_weights_in_one_place_in_memory_are_refused():
    module = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4))
    module[1].weight = nn.Parameter(module[0].weight.T)
    with pytest.raises(ValueError, match=r"'0.weight' and '1.weight' in one place"):
        from_module(module)


def test_weights_may_be_parts_of_one_tensor_unless_they_overlap():
    def halves(a, b):
        return from_module(Custom(None, a=nn.Parameter(a), b=nn.Parameter(b)), pretrained=True).init(KEY)

    whole = torch.arange(8.0).view(4, 2)
    for a, b in (whole[:2], whole[2:]), whole.unbind(1):
        assert_equal(halves(a, b), {"a": a, "b": b})
    with pytest.raises(ValueError, match="'a' and 'b' in one place"):
        halves(whole[:3], whole[2:])


def test_a_hook_that_a_function_attached_writes_to_the_module_that_runs():
    model = Custom(lambda self, x: self.layer(x) + self.seen["h"], layer=nn.Linear(4, 2), seen={"h": 0})
    model.layer.register_forward_hook(lambda layer, x, y: model.seen.update(h=y))
    net = from_module(model, pretrained=True)
    assert_close(net.apply(net.init(KEY), ROWS), model(ROWS))


def test_tensors_that_do_not_follow_params_are_refused():
    layer, attention = nn.Linear(4, 4), nn.MultiheadAttention(4, 1)
    prune.l1_unstructured(attention.out_proj, "weight", 0.5)  # its hook never runs
    for module, message in [
        (Custom(lambda self, x: x @ self.view, layer=layer, view=layer.weight.T), "reads 'view'"),
        (Custom(lambda self, x: x @ self.view, layer=layer, view=layer.weight.detach()), "reads 'view'"),
        (Custom(lambda self, x: self.layer(x, x, x)[0], layer=attention), "reads 'layer.out_proj.weight'"),
        (Custom(lambda self, x: x @ torch.cat([layer.weight] * 2, 1), layer=layer), "through a closure"),
    ]:
        with pytest.raises(ValueError, match=message):
            trained(module)


def masked(self, x):
    self.layer.weight.data *= 0
    return self.layer(x)


def assigned(self, x):
    self.layer.bias = nn.Parameter(torch.zeros(2))
    return self.layer(x)


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (masked, "layer.weight"),
        (assigned, "layer.bias"),
        (lambda self, x: self.frozen[0].add_(1) * x, "frozen"),
        (lambda self, x: torch.add(self.plain, 1, out=self.plain) * x, "plain"),
        (lambda self, x: self.listed[0].add_(1) * x, "a tensor in a list"),
        (lambda self, x: self.peak.copy_(x) * x, "peak"),
        (lambda self, x: F.embedding(x.long().abs() % 2, self.layer.weight, max_norm=0.1), "layer.weight"),
        (lambda self, x: F.batch_norm(x, self.plain, self.frozen, training=True), "plain"),
    ],
)
def test_writes_that_params_cannot_carry_are_refused_before_they_happen(forward, name):
    members = {"frozen": nn.Parameter(torch.ones(4), False), "peak": nn.Buffer(torch.full_like(ROWS, -torch.inf))}
    module = Custom(forward, layer=nn.Linear(4, 2), plain=torch.zeros(4), listed=[torch.zeros(4)], **members)
    net = from_module(module, pretrained=True)
    params = net.init(KEY)
    before = copy.deepcopy([params, module.state_dict(), module.plain])
    with pytest.raises(ValueError, match=f"the module changes '{name}"):
        net.apply(params, ROWS, KEY)
    assert_equal([params, module.state_dict(), module.plain], before)


def test_a_train_method_may_set_modes_but_not_weights():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.bias.requires_grad = False
            if not mode:
                self.weight.data += 1
            return super().train(mode)

    module = Merging(4, 2)
    module.bias.requires_grad = False
    net = from_module(module, pretrained=True)
    assert_close(net.apply(net.init(KEY), ROWS, KEY), module(ROWS))
    with pytest.raises(ValueError, match="changes 'weight'"):
        net.apply(net.init(KEY), ROWS)


def counting(self, x):
    self.calls += 1
    return x * (self.calls > 100)


def averaging(self, x):
    self.mean = 0.999 * self.mean + 0.001 * x.mean()
    return x - self.mean


def from_first_batch(self, x):
    if self.first is None:
        self.first = x.std()
    return x / self.first


def from_training(self, x):
    if self.training:
        self.mean = x.mean()
        return x
    return x - self.mean


def queueing(self, x):
    self.queue.append(x.mean())
    return x - self.queue[0]


def drawing(self, x):
    return x * self.rng.normal()


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (counting, "calls"),
        (averaging, "mean"),
        (from_first_batch, "first"),
        (from_training, "mean"),
        (queueing, "queue"),
        (drawing, "rng"),
    ],
)
def test_state_in_plain_attributes_is_refused(forward, name):
    layer = Custom(forward, calls=0, mean=torch.zeros(()), first=None, queue=[], rng=np.random.default_rng(0))
    with pytest.raises(ValueError, match=rf"state between calls in plain attributes \['1.{name}'\]"):
        trained(nn.Sequential(nn.Linear(4, 2), layer))


def test_caches_and_records_of_the_last_call_are_no_state():
    def forward(self, x):
        if len(x) not in self.tables:
            self.tables[len(x)] = torch.arange(len(x))[:, None].sin()
        self.last = self.layer(x) + self.tables[len(x)]
        return self.last

    module = Custom(forward, layer=nn.Linear(4, 2), tables={})
    params = trained(module)
    assert not module.tables
    assert_close(from_module(module).apply(params, ROWS), to_module(module, params)(ROWS))


class Hooked(nn.Module):
    """Its closures hold `self`."""

    def __init__(self):
        super().__init__()
        self.body, self.found = mlp(), {}
        self.body[0].register_forward_hook(lambda layer, x, y: self.found.update(hidden=y))
        self.scale = lambda x: 2 * x if self.training else x

    def forward(self, x):
        self.body(x)
        return self.scale(self.found["hidden"])


def test_closures_over_self_follow_the_copy():
    module = Hooked()
    with torch.no_grad():
        module(0 * ROWS)
    net, params = from_module(module), trained(module)
    hidden = F.linear(ROWS, **params["body"]["0"])
    assert_close([net.apply(params, ROWS), net.apply(params, ROWS, KEY)], [hidden, 2 * hidden])
    assert_close(to_module(module, params).eval()(ROWS), hidden)


def test_calls_in_two_threads_do_not_meet():
    both = threading.Barrier(2, timeout=60)

    def forward(self, x):
        both.wait()
        y = self.body(x)
        both.wait()
        return y

    module = Custom(forward, body=mlp())
    net, alone = from_module(module), from_module(module.body)
    starts, keys = [alone.init(key) for key in KEYS[:2]], [KEY, None]

    def call(params, key):
        return net.apply({"body": {name: params[name] for name in "013"}} | nested(params), ROWS, key)

    def nested(params):
        return {"buffers": {"body": params["buffers"]}}

    with ThreadPoolExecutor(2) as pool:
        for own_keys in keys, [KEY, KEY]:
            expected = [alone.apply(params, ROWS, key) for params, key in zip(starts, own_keys, strict=True)]
            assert_equal(list(pool.map(call, starts, own_keys)), expected)


def drawn_in_every_way():
    layer = nn.Linear(20, 20)
    nn.init.orthogonal_(layer.weight)
    nn.init.trunc_normal_(layer.bias)
    noise = [torch.randn(3), torch.rand_like(layer.bias), torch.randperm(5), F.dropout(torch.ones(9))]
    noise += [torch.randint(9, (4,)), torch.distributions.Beta(1.0, 2.0).sample((2,)), torch.normal(0, 1, (2,))]
    layer.noise = nn.Buffer(torch.cat(noise))
    return layer


def with_a_seed_of_its_own():
    first = nn.Linear(2, 2)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        fixed = nn.Linear(2, 2)
    return nn.Sequential(first, fixed, nn.Linear(2, 2))


def with_the_global_generator():
    return Custom(None, a=nn.Linear(2, 2), b=nn.Buffer(torch.rand(2, generator=torch.default_generator)))


@pytest.mark.parametrize("build", [drawn_in_every_way, with_a_seed_of_its_own, with_the_global_generator])
def test_a_start_is_what_torch_builds_from_that_seed(build):
    before = torch.get_rng_state()
    params = from_module(build).init(KEY)
    assert torch.get_rng_state().equal(before)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(KEY))
        expected = build().state_dict()
    found = {path.removeprefix("buffers/").replace("/", "."): x for path, x in tree.paths(params).items()}
    assert_equal(found, dict(expected))


def test_a_start_and_another_threads_draws_do_not_disturb_each_other():
    draws = []

    def build():
        first = nn.Linear(2, 2)
        with ThreadPoolExecutor(1) as pool:
            draws.append(pool.submit(torch.rand, 1).result())
        return nn.Sequential(first, nn.Linear(2, 2))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        expected = torch.rand(3)
        torch.manual_seed(0)
        params = from_module(build).init(KEY)
        assert_equal(torch.cat([*draws, torch.rand(1)]), expected)
    assert_equal(params, from_module(lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))).init(KEY))
