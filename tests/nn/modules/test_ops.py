"""`from_module` against the module itself, over torch's layers and their options."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import grad, vmap
from torch.nn.utils import parametrizations, prune

from fnunsup import random, tree
from fnunsup.nn import from_module, to_module
from tests.helpers import assert_close, normal
from tests.nn.modules.test_from_module import KEY, KEYS, Custom

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
FLAG, EPS = [False, True], [1e-5, 0.1]


def floats(*shape):
    return normal(3, *shape, dtype=torch.float64)


def spatial(pick, kind, least=1):
    """One of the layers `kind`1d to 3d, and an input with 4 channels."""
    axes = pick(range(least, 4))
    return getattr(nn, f"{kind}{axes}d"), floats(3, 4, *[5, 4, 4][:axes])


def convolution(pick):
    kind, x = spatial(pick, "Conv")
    padding = pick([0, 1, "same", "valid"])
    stride = 1 if padding == "same" else pick([1, 2])
    mode = pick(["zeros", "reflect", "replicate", "circular"])
    return kind(4, 4, pick([1, 2]), stride, padding, pick([1, 2]), pick([1, 2, 4]), pick(FLAG), mode), pick([x, x[0]])


def transposed(pick):
    kind, x = spatial(pick, "ConvTranspose")
    return kind(4, 2, pick([2, 3]), 2, pick([0, 1]), pick([0, 1]), pick([1, 2]), pick(FLAG), pick([1, 2])), x


def batch_norm(pick):
    kind, x = spatial(pick, "BatchNorm")
    norm = kind(4, pick(EPS), pick([0.0, 0.1, 1.0]), pick(FLAG), pick(FLAG))
    norm.track_running_stats &= pick(FLAG[::-1])
    return pick([norm, nn.Sequential(norm, nn.Tanh(), norm)]), x


def other_norm(pick):
    kind, x = spatial(pick, "InstanceNorm")
    eps, affine, shape = pick(EPS), pick(FLAG), x.shape[-pick([1, 2]) :]
    layers = [kind(4, eps, affine=affine), nn.GroupNorm(pick([1, 2, 4]), 4, eps, affine), nn.LocalResponseNorm(2)]
    return pick([*layers, nn.LayerNorm(shape, eps, affine, pick(FLAG)), nn.RMSNorm(shape, eps, affine)]), x


def pooling(pick):
    kind, x = spatial(pick, name := pick(["MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool", "LPPool"]))
    if name.startswith("Adaptive"):
        return kind(pick([1, 3])), x
    extra = {"padding": pick([0, 1])} if name != "LPPool" else {"norm_type": 2}
    extra |= {"count_include_pad": pick(FLAG)} if name == "AvgPool" else {}
    return kind(kernel_size=2, stride=pick([1, 2]), ceil_mode=pick(FLAG), **extra), x


def rearranging(pick):
    mode = pick(["nearest", "bilinear", "bicubic", "area"])
    layers = [nn.Upsample(scale_factor=1.5, mode=mode), nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(2)]
    return pick([*layers, nn.Unfold(2), nn.ReflectionPad2d(1), nn.CircularPad2d(1), nn.Flatten()]), floats(3, 4, 4, 2)


def activation(pick):
    in_place = pick([nn.ReLU, nn.ReLU6, nn.ELU, nn.SELU, nn.CELU, nn.SiLU, nn.Mish, nn.LeakyReLU, nn.Hardtanh])
    layers = [in_place(inplace=pick(FLAG)), nn.PReLU(pick([1, 4])), nn.GELU(pick(["none", "tanh"])), nn.GLU()]
    layers += [nn.Softplus(2, 1), nn.LogSigmoid(), nn.Softmax(1), nn.LogSoftmax(0), nn.Softshrink(), nn.Hardswish()]
    return nn.Sequential(nn.Linear(4, 4, pick(FLAG)), pick(layers)), floats(3, 4)


def certain_dropout(pick):
    kind, x = spatial(pick, "Dropout")
    layer = pick([kind, nn.Dropout])(pick([0.0, 1.0]), pick(FLAG))
    return Custom(lambda self, x: self.layer(h := x.sin()) + h, layer=layer), pick([x, x[0]])


def embedding(pick):
    layer = nn.Embedding(5, 3, pick([None, 0, 2, -1]), scale_grad_by_freq=pick(FLAG))
    return layer, torch.tensor([[0, 2, 2], [4, 4, 2]], dtype=pick([torch.int64, torch.int32]))


def multihead(pick):
    width, batch_first = pick([4, 6]), pick(FLAG)
    layer = nn.MultiheadAttention(4, pick([1, 2]), 0.0, pick(FLAG), pick(FLAG), pick(FLAG), width, width, batch_first)
    hidden = torch.ones(3, 3).triu(1).bool()
    x = {"query": floats(3, 3, 4), "key": floats(3, 3, width), "value": floats(3, 3, width).cos()}
    x |= {"need_weights": pick(FLAG), "key_padding_mask": pick([None, hidden])}
    return layer, x | {"attn_mask": pick([None, hidden, floats(3, 3)])}


def attention(pick):
    groups, causal, visible = pick([4, 2]), pick(FLAG), torch.ones(3, 5).tril(-1).bool()
    mask = None if causal else pick([None, visible, visible.double().log(), floats(2, 1, 1, 5)])
    options = {"is_causal": causal, "scale": pick([None, 0.3]), "enable_gqa": groups == 2}
    module = Custom(lambda self, *qkv: F.scaled_dot_product_attention(*qkv, mask, **options))
    return module, (floats(2, 4, 3, 2), floats(2, groups, 5, 2).cos(), floats(2, groups, 5, 3).sin())


def transformer(pick):
    options = {"activation": pick(["relu", "gelu"]), "batch_first": pick(FLAG), "norm_first": pick(FLAG)}
    x, mask = floats(3, 3, 4), pick([None, torch.ones(3, 3).triu(1).bool()])
    if pick(FLAG):
        return nn.TransformerDecoderLayer(4, 2, 4, 0.0, bias=pick(FLAG), **options), (x, x.cos(), mask)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0.0, bias=pick(FLAG), **options), 1), (x, mask)


def cell(pick):
    kind, x = pick([nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.Bilinear]), floats(3, 4)
    return (
        (kind(4, 4, 2, pick(FLAG)), (x, x.cos())) if kind is nn.Bilinear else (kind(4, 2, pick(FLAG)), pick([x, x[0]]))
    )


def reparametrized(pick):
    layer, dim = nn.Linear(4, 3), pick([0, 1, None, -2])
    changes = [
        lambda: parametrizations.weight_norm(layer, dim=dim),
        lambda: nn.utils.weight_norm(layer, dim=dim),
        lambda: parametrizations.orthogonal(layer, orthogonal_map="cayley"),
        lambda: nn.utils.parametrize.register_parametrization(layer, "bias", nn.Softplus()),
        lambda: prune.l1_unstructured(layer, "weight", 0.5),
        lambda: layer.register_forward_hook(lambda layer, x, y: y * layer.bias),
        lambda: layer.register_forward_pre_hook(lambda layer, x: x[0].tanh()),
    ]
    pick(changes)()
    return layer, floats(3, 4)


def functional_state(pick):
    def on_slices(self, x):
        return F.batch_norm(x[:, :2], self.mean[:2], self.variance[:2], training=self.training)

    def read_again(self, x):
        y = F.batch_norm(x, self.mean, self.variance, training=self.training)
        return y * torch.stack([self.mean, self.variance]).sum(0)

    def native(self, x):
        return torch.batch_norm(x, None, None, self.mean, self.variance, self.training, 0.3, 1e-3, False)

    def through_data(self, x):
        if self.training:
            self.mean.data.mul_(0.5).add_(x.data.mean(0))
        return x * x.data + self.mean

    state = {"mean": nn.Buffer(torch.zeros(4)), "variance": nn.Buffer(torch.ones(4))}
    return Custom(pick([on_slices, read_again, native, through_data]), **state), floats(3, 4)


FAMILIES = [
    *(convolution, transposed, batch_norm, other_norm, pooling, rearranging, activation, certain_dropout, embedding),
    *(multihead, attention, transformer, cell, reparametrized, functional_state),
]


def first(result):
    return result[0] if isinstance(result, tuple) else result


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def by_torch(module, params, x, gain, training):
    """The output, the gradients of the weights and of a `gain` on the input, and the buffers."""
    module, gain = to_module(module, params).train(training), gain.clone().requires_grad_()
    x = tree.map(lambda x: x * gain if is_float(x) else x, x)
    y = first(module(**x) if isinstance(x, dict) else module(*x) if isinstance(x, tuple) else module(x))
    *slopes, of_gain = torch.autograd.grad(y.sin().sum() + gain, [*module.parameters(), gain], materialize_grads=True)
    return y.detach(), slopes, of_gain, list(module.buffers())


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12)
@given(data=st.data())
def test_outputs_gradients_and_buffers_are_the_modules(family, data):
    def pick(options):
        return options[data.draw(st.integers(0, len(options) - 1))]

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module, x = family(pick)
    training, net = pick(FLAG[::-1]), from_module(module.double(), pretrained=True, output=first)
    start, gains = net.init(KEY), torch.tensor([1.0, 0.5], dtype=torch.float64)
    runs = tree.stack([start, tree.map(lambda x: 0.8 * x + 0.1 if is_float(x) else x, start)])
    buffers = {"buffers": runs.pop("buffers")} if "buffers" in runs else {}
    expected = tree.stack([by_torch(module, tree.take(runs | buffers, i), x, gains[i], training) for i in range(2)])

    def loss(weights, gain, buffers):
        own = tree.map(lambda x: x * gain if is_float(x) else x, x)
        params = weights | buffers
        y, new = net.update(params, own, KEY) if training and buffers else (None, params)
        y = net.apply(params, own, KEY if training else None) if y is None else y
        return y.sin().sum() + gain, (y, tree.leaves(new.get("buffers", [])))

    def arranged(found):
        (slopes, of_gain), (y, state) = found
        return y, tree.leaves(slopes), of_gain, state

    def total(*args):
        losses, results = vmap(loss)(*args)
        return losses.sum(), results

    gradient, args = grad(loss, (0, 1), has_aux=True), (runs, gains, buffers)
    assert_close(arranged(gradient(*tree.take(args, 1))), tree.take(expected, 1), 1e-7, 1e-9)
    assert_close(arranged(vmap(gradient)(*args)), expected, 1e-7, 1e-9)
    assert_close(arranged(grad(total, (0, 1), has_aux=True)(*args)), expected, 1e-7, 1e-9)


@pytest.mark.parametrize("in_place", FLAG)
@pytest.mark.parametrize(
    ("kind", "axes"),
    [(nn.Dropout1d, 2), (nn.Dropout1d, 3), *((kind, n) for kind in (nn.Dropout2d, nn.Dropout3d) for n in (2, 3, 4, 5))],
)
def test_dropout_shares_its_mask_along_the_axes_that_torch_does(kind, axes, in_place):
    def shared(y):
        return [bool((y == y.narrow(axis, 0, 1)).all()) for axis in range(y.ndim)]

    x = torch.ones([40, 8, 2, 2, 2][:axes])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        expected = kind(0.5)(x)
    found = vmap(lambda key: from_module(kind(0.5, in_place)).apply({}, x, key))(KEYS)[0]
    assert (found.shape, shared(found)) == (x.shape, shared(expected))


def test_dropout_in_place_changes_its_input():
    net = from_module(Custom(lambda self, x: F.dropout(x, inplace=True) - x))
    assert not net.apply({}, floats(9, 4), KEY).any()
    assert not vmap(lambda key: net.apply({}, floats(9, 4), key))(KEYS).any()
    part = from_module(Custom(lambda self, x: (F.dropout(x[:, :2], 1.0, inplace=True), x)[1]))
    assert not part.apply({}, floats(9, 4), KEY)[:, :2].any()
    with pytest.raises(ValueError, match="without `inplace`"):
        vmap(lambda key: part.apply({}, floats(9, 4), key))(KEYS)


def test_attention_in_half_precision_does_not_overflow():
    module, x = Custom(lambda self, x: F.scaled_dot_product_attention(x, x, x)), (300 * floats(2, 3, 8)).half()
    assert_close(from_module(module).apply({}, x), module(x))


def test_attention_takes_torchs_causal_bias():
    from torch.nn.attention.bias import causal_lower_right

    module = Custom(lambda self, x: F.scaled_dot_product_attention(x[:, 2:], x, x, causal_lower_right(3, 5)))
    assert_close(from_module(module).apply({}, floats(2, 5, 4)), module(floats(2, 5, 4)))


def test_complex_draws_have_both_parts():
    net = from_module(Custom(lambda self, x: torch.view_as_real(torch.randn(4000, dtype=torch.cfloat, generator=None))))
    assert_close(net.apply({}, floats(1), KEY).T.cov(), torch.eye(2) / 2, atol=0.04)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.embedding(x.abs(), x),
        lambda self, x: F.dropout(x, 1.5),
        lambda self, x: F.dropout1d(x[None, None]),
        lambda self, x: torch.bernoulli(x),
        lambda self, x: torch.randn_like(x.long()),
        lambda self, x: F.scaled_dot_product_attention(x, x, x, torch.ones(9, 9).long()),
        lambda self, x: F.scaled_dot_product_attention(x, x, x, torch.ones(2, 9, 9).bool()),
    ],
)
def test_what_torch_refuses_is_refused(forward):
    module = Custom(forward)
    for call in copy.deepcopy(module), lambda x: from_module(module).apply({}, x, random.key(1)):
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            call(floats(9, 4))
