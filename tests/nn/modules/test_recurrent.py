"""Recurrent layers against torch's own."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, jvp, vmap

import fnunsup as fu
from fnunsup import tree
from fnunsup.nn import from_module, to_module
from tests.helpers import assert_close, normal
from tests.laws.cases.networks import shrinking
from tests.nn.modules.test_from_module import KEY, KEYS, Custom

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def joined(result):
    """The outputs and the last states, weighted so that a slip in their order shows."""
    flat = torch.cat([x.flatten() for x in tree.leaves(result)])
    return flat * torch.arange(len(flat), dtype=flat.dtype).cos()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"num_layers": 3, "bias": False}],
    ids=["plain", "bidirectional", "deep"],
)
@pytest.mark.parametrize(
    ("kind", "own"),
    [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 2}), (nn.GRU, {}), (nn.RNN, {}), (nn.RNN, {"nonlinearity": "relu"})],
)
def test_outputs_and_gradients_of_each_run_are_torchs(kind, own, options):
    module = kind(4, 3, **own, **options).double()
    net, x = from_module(module, output=joined), normal(0, 5, 2, 4, dtype=torch.float64)
    start = tree.map(lambda state: state.detach() + 0.3, module(x)[1])
    runs = vmap(net.init)(KEYS)
    for inputs in (x, start), (x[:1],), (x[0],):

        def total(params, inputs):
            return (y := net.apply(params, inputs)).sum(), y

        (of_params, of_inputs), y = tree.take(vmap(grad(total, (0, 1), has_aux=True), (0, None))(runs, inputs), 1)
        theirs, given = to_module(module, tree.take(runs, 1)), tree.map(lambda x: x.clone().requires_grad_(), inputs)
        (wanted := joined(theirs(*given))).sum().backward()
        assert_close(y, wanted, 1e-10, 1e-12)
        assert_close(of_params, {name: x.grad for name, x in theirs.named_parameters()}, 1e-10, 1e-12)
        assert_close(of_inputs, tree.map(lambda x: x.grad, given), 1e-10, 1e-12)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("unit", [1e-6, 1e3])
def test_float32_gets_the_float64_outputs_in_any_units(kind, unit):
    module, x = kind(4, 3, bias=False), unit * normal(0, 3, 2, 4)
    net = from_module(module, output=0)
    runs = vmap(net.init)(fu.random.split(KEY, 9))  # too many for oneDNN's kernel
    wanted = to_module(module, tree.take(runs, 0)).double()(x.double())[0]
    assert_close(vmap(net.apply, (0, None))(runs, x)[0].double(), wanted, 1e-4, 1e-5 * min(unit, 1))


@pytest.mark.parametrize("runs", [2, 9])
def test_an_lstm_in_float32_has_torchs_jacobian_for_few_runs_and_for_many(runs):
    module, x = nn.LSTM(4, 3, bidirectional=True), normal(0, 3, 2, 4)
    net, start = from_module(module, output=joined), tuple(normal(1, 2, 2, 2, 3))
    params = vmap(net.init)(fu.random.split(KEY, runs))
    ours = tree.take(vmap(jacrev(net.apply, (0, 1)), (0, None))(params, (x, start)), 1)
    own = tree.take(params, 1)
    theirs = torch.autograd.functional.jacobian(
        lambda x, h, c, *weights: joined(functional_call(module, dict(zip(own, weights, strict=True)), (x, (h, c)))),
        (x, *start, *own.values()),
    )
    assert_close([*tree.leaves(ours[1]), *ours[0].values()], list(theirs))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_second_and_forward_derivatives_are_torchs(kind):
    module, x = kind(4, 3), normal(0, 5, 2, 4).requires_grad_()
    net = from_module(module, pretrained=True, output=joined)
    params = net.init(KEY)
    (slope,) = torch.autograd.grad(joined(module(x)).sum(), x, create_graph=True)

    def total(x):
        return net.apply(params, x).sum()

    assert_close(grad(lambda x: grad(total)(x).square().sum())(x), torch.autograd.grad(slope.square().sum(), x)[0])
    assert_close(jvp(total, (x,), (x,))[1], (slope * x).sum())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dropout_acts_between_layers_and_comes_from_the_key(kind):
    x = normal(0, 5, 2, 4)
    for rate in 1.0, 0.5:
        module = kind(4, 3, num_layers=2, dropout=rate)
        net = from_module(module, pretrained=True, output=0)
        params = net.init(KEY)
        y = vmap(lambda key: net.apply(params, x, key))(KEYS)  # noqa: B023
        assert_close(y[1], module(x)[0] if rate == 1 else net.apply(params, x, KEYS[1]))
        assert y[0].equal(y[1]) == (rate == 1)
        assert_close(net.apply(params, x), module.eval()(x)[0])


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sweep_follows_torch_step_for_step(tmp_path, compile):
    def build():
        def forward(self, x):
            self.lstm.flatten_parameters()
            return self.gru(self.lstm(x)[0])[0]

        return Custom(forward, lstm=nn.LSTM(4, 3, batch_first=True), gru=nn.GRU(3, 2, batch_first=True))

    net, x = from_module(build), normal(0, 6, 5, 4)
    options = {"seeds": 2, "steps": 12, "compile": compile, "checkpoint": tmp_path, "progress": False}
    run = fu.sweep(lambda: shrinking(net)(0.5), x, **options)[1]
    module = to_module(build, net.init(fu.random.split(fu.random.key(1))[0]))
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    for _ in range(12):
        optimizer.zero_grad()
        (module(x) - 1).square().mean().backward()
        optimizer.step()
    assert_close(to_module(build, run.params).state_dict(), module.state_dict())


def test_half_precision_keeps_its_dtype():
    module, x = nn.LSTM(4, 3), normal(0, 5, 2, 4)
    net = from_module(module, pretrained=True, output=0)
    assert_close(fu.nn.mixed_precision(net).apply(net.init(KEY), x), module(x)[0], atol=0.02)
    assert net.apply(tree.map(torch.Tensor.bfloat16, net.init(KEY)), x).dtype == torch.bfloat16


def test_a_packed_sequence_is_refused_with_the_remedy():
    module = Custom(lambda self, x: self.gru(nn.utils.rnn.pack_padded_sequence(x, [5, 3]))[1], gru=nn.GRU(4, 3))
    net = from_module(module)
    with pytest.raises(ValueError, match="pad the sequences"):
        net.apply(net.init(KEY), normal(0, 5, 2, 4))
