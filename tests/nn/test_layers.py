import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap

from fnunsup import nn, random
from tests.helpers import normal

KEY = random.key(0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.relu, F.relu),
        (nn.gelu, F.gelu),
        (nn.silu, F.silu),
        (nn.tanh, F.tanh),
        (nn.sigmoid, F.sigmoid),
        (nn.leaky_relu(0.2), lambda x: F.leaky_relu(x, 0.2)),
        (torch.sin, torch.sin),
    ],
)
def test_mlp_and_its_gradient_agree_with_torch(ours, theirs):
    net = nn.mlp([3, 5, 2], activation=ours, norm=True, dtype=torch.float64)
    x = normal(0, 7, 3, dtype=torch.float64)
    params = net.init(KEY)
    params[1] = {"scale": normal(1, 5).double(), "bias": normal(2, 5).double()}

    def reference(params):
        first, norm, _, last = params
        hidden = F.layer_norm(F.linear(x, first["weight"].T, first["bias"]), (5,), norm["scale"], norm["bias"])
        return F.linear(theirs(hidden), last["weight"].T, last["bias"])

    torch.testing.assert_close(net.apply(params, x), reference(params))
    torch.testing.assert_close(torch.func.jacrev(net.apply)(params, x), torch.func.jacrev(reference)(params))


def test_layers_start_as_torchs_do_and_differ_from_each_other():
    first, _, second = nn.mlp([100, 100, 100]).init(KEY)
    assert first["weight"].abs().max() == pytest.approx(0.1, rel=1e-2)
    assert first["weight"].std() == pytest.approx(0.1 / 3**0.5, rel=2e-2)
    assert not torch.isclose(first["weight"][0], first["bias"]).any()
    assert torch.corrcoef(torch.stack([first["weight"].flatten(), second["weight"].flatten()]))[0, 1].abs() < 0.04


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float64])
def test_nets_cast_their_input(dtype):
    net, x = nn.linear(2, 3, bias=False), torch.tensor([[10, 200]])
    params = net.init(KEY)
    torch.testing.assert_close(net.apply(params, x.to(dtype)), x.float() @ params["weight"])


def test_dropout_keeps_the_mean_and_needs_a_key():
    x = torch.ones(100_000)
    y = nn.dropout(0.25).apply({}, x, KEY)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert y.mean() == pytest.approx(1, abs=0.01)
    assert nn.dropout(0.25).apply({}, x) is x


def test_runs_and_layers_have_their_own_masks():
    x = torch.ones(4000)
    masks = vmap(lambda key: nn.dropout(0.5).apply({}, x, key))(random.split(KEY, 4))
    assert len(masks.unique(dim=0)) == 4
    twice = nn.sequential(nn.dropout(0.5), nn.dropout(0.5)).apply([{}, {}], x, KEY)
    assert (twice > 0).float().mean() == pytest.approx(0.25, abs=0.03)


def test_sequential_carries_state():
    counter = nn.Net(
        lambda key: {"buffers": torch.tensor(0)},
        lambda params, x, key=None: x + params["buffers"],
        lambda params, x, key: (x, {"buffers": params["buffers"] + 1}),
    )
    net = nn.sequential(nn.relu, nn.sequential(counter))
    _, params = net.update(net.init(KEY), torch.zeros(1), KEY)
    assert net.apply(params, torch.zeros(1)) == 1
    assert nn.mlp([2, 2]).update is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.linear(0, 3), "`inputs` must be at least 1"),
        (lambda: nn.sequential(torch.nn.Linear(2, 2)), "never be trained"),
        (lambda: nn.mlp([3]), "`sizes`"),
        (lambda: nn.dropout(1.0), "`rate`"),
        (lambda: nn.sequential("relu"), "a layer must be"),
        (lambda: nn.linear(3, 2).apply({}, torch.zeros(1, 4)), "built for 3 features"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
