"""A module that checkpoints its activations gives the numbers of one that does not, and holds less."""

import threading
import weakref

import pytest
import torch
from torch import nn
from torch.func import grad, jvp, vmap
from torch.utils import _python_dispatch
from torch.utils.checkpoint import CheckpointFunction, checkpoint, checkpoint_sequential

import fnunsup as fu
from fnunsup import tree
from fnunsup.nn import from_module, lora
from tests.helpers import assert_close, normal
from tests.laws.cases.networks import shrinking
from tests.nn.modules.test_from_module import KEY, KEYS, Custom
from tests.nn.modules.test_others_code import weighted

X = normal(0, 6, 4)


def called(function, *args, use_reentrant=None, **kwargs):
    return function(*args, **kwargs)


def results(net, x=X):
    """For each run, the gradients, the output and the new buffers."""
    runs = tree.map(lambda x: x + 0.1 if x.is_floating_point() else x, vmap(net.init)(KEYS))
    buffers = {"buffers": runs.pop("buffers")} if "buffers" in runs else {}

    def total(weights, buffers, key):
        y, new = fu.nn.forward(net, weights | buffers, x, key)
        return weighted(y), (y, new)

    return vmap(grad(total, has_aux=True))(runs, buffers, KEYS)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(4, 4))


def closing_over_an_activation(self, x, checkpoint):
    gate = self.layers(x)

    def block(x, *, power):
        with torch.no_grad():
            size = self.layers[0](x).abs().mean()
        top, index = self.layers(x * gate).topk(3)
        top[:, 0] = top[:, 1] * power
        self.aside = top.sum()  # leaves the function by another way than its result
        return {"top": top / size + torch.randn_like(top), "index": index, "x": x}

    result = checkpoint(block, x, power=2, use_reentrant=False)
    return result["top"].mul_(result["index"]) + self.__dict__.pop("aside") + torch.randn(3)


def in_half_precision(self, x, checkpoint):
    with torch.autocast("cpu"):
        return checkpoint(self.layers[4], self.layers[0](x), use_reentrant=False).float()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, checkpoint: checkpoint(self.layers, x.requires_grad_(), use_reentrant=True),
        lambda self, x, checkpoint: checkpoint(lambda x: self.layers(checkpoint(self.layers, x)), x),
        closing_over_an_activation,
        in_half_precision,
    ],
)
@pytest.mark.parametrize("adapted", [False, True])
def test_checkpointing_changes_no_number(forward, adapted):
    module = layers()

    def build(checkpoint):
        net = from_module(Custom(lambda self, x: forward(self, x, checkpoint), layers=module), pretrained=True)
        return lora(net, rank=2) if adapted else net

    assert_close(results(build(checkpoint)), results(build(called)), rtol=1e-4, atol=1e-4)


def test_large_images_and_higher_derivatives_are_the_same():
    module = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Tanh(), nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Tanh())
    forwards = lambda self, x: self.m(x), lambda self, x: checkpoint_sequential(self.m, 3, x, use_reentrant=False)
    images, found = normal(0, 8, 8, 32, 32), []
    for forward in forwards:
        net = from_module(Custom(forward, m=module), pretrained=True)
        params, small = net.init(KEY), images[:1, :, :5, :5]
        slope = grad(lambda x, net=net, params=params: weighted(net.apply(params, x)))
        second = grad(lambda x, slope=slope: slope(x).square().sum())(small), jvp(slope, (small,), (small,))
        found.append((results(net, images), second))
    assert_close(*found, rtol=1e-3, atol=1e-3)


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, slope: -slope)


@pytest.mark.parametrize("targets", [None, ["weight_hh_l0", "in_proj_weight"]])
def test_layers_with_stand_ins_or_their_own_backward_are_recomputed(targets):
    parts = {"lstm": nn.LSTM(4, 4), "attention": nn.TransformerEncoderLayer(4, 2, 4)}

    def build(checkpoint):
        def forward(self, x):
            return checkpoint(lambda x: self.attention(Reversed.apply(self.lstm(x)[0])), x, use_reentrant=False)

        net = from_module(Custom(forward, **parts), pretrained=True)
        return lora(net, rank=2, targets=targets) if targets else net

    assert_close(results(build(checkpoint)), results(build(called)), rtol=1e-4, atol=1e-4)


def test_a_function_that_writes_to_its_input_warns_and_is_right():
    def build(checkpoint):
        def forward(self, x):
            return checkpoint(lambda h: self.layers[4](h.mul_(2)), self.layers[0](x), use_reentrant=False)

        return from_module(Custom(forward, layers=layers()))

    with pytest.warns(UserWarning, match="saves no memory, since its function changes one of its inputs"):
        assert_close(results(build(checkpoint)), results(build(called)))


@pytest.mark.slow
def test_a_traced_sweep_trains_as_one_without_checkpointing(tmp_path):
    def trained(call, **options):
        net = from_module(Custom(lambda self, x: call(self.layers, x, use_reentrant=False), layers=layers()))
        return fu.sweep(lambda: shrinking(net)(0.1), X, seeds=2, steps=3, progress=False, **options)[1].params

    assert_close(trained(checkpoint, checkpoint=tmp_path), trained(called))


class Peak(_python_dispatch.TorchDispatchMode):
    """The most bytes that the results of operators held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.live |= {x.untyped_storage() for x in tree.leaves(result) if isinstance(x, torch.Tensor)}
        self.bytes = max(self.bytes, sum(x.nbytes() for x in self.live))
        return result


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_checkpointing_holds_one_block_at_a_time(norm):
    blocks = [nn.Sequential(nn.Linear(4, 32), norm(32), nn.Tanh(), nn.Dropout(), nn.Linear(32, 4)) for _ in range(4)]

    def peak(checkpoint, depth):
        def forward(self, x):
            for block in [*self.blocks][:depth]:
                x = x + checkpoint(block, x, use_reentrant=False)
            return x

        with Peak() as held:
            results(from_module(Custom(forward, blocks=nn.ModuleList(blocks)), pretrained=True), normal(0, 512, 4))
        return held.bytes

    assert peak(checkpoint, 4) - peak(checkpoint, 2) < 0.1 * (peak(called, 4) - peak(called, 2))


def test_other_threads_and_later_calls_get_torchs_own_checkpointing():
    calls = []

    def torchs():
        x = torch.ones(1, requires_grad=True)
        checkpoint(lambda x: calls.append(x) or x.exp(), x, use_reentrant=True).backward()

    def forward(self, x):
        thread = threading.Thread(target=torchs)
        thread.start()
        thread.join()
        raise KeyError

    with pytest.raises(KeyError):
        from_module(Custom(forward)).apply({}, X)
    torchs()
    assert len(calls) == 4 and "apply" not in vars(CheckpointFunction)
