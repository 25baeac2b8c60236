import pytest
import torch

import fnunsup as fu
from fnunsup import nn
from tests.helpers import assert_close, assert_equal, normal

KEY = fu.random.key(0)


def starting_at(weight):
    return nn.spectral_norm(nn.linear(*weight.shape, bias=False)._replace(init=lambda key: {"weight": weight}))


@pytest.mark.parametrize("key", [None, KEY], ids=["inference", "training"])
@pytest.mark.parametrize(("diagonal", "wanted"), [([3.0, 1], [1, 1 / 3]), ([0.0, 0], [0.0, 0])])
def test_before_any_training_step(diagonal, wanted, key):
    net = starting_at(torch.tensor(diagonal).diag())
    assert_close(net.apply(net.init(KEY), torch.eye(2), key), torch.tensor(wanted).diag())


def test_inference_is_right_for_a_weight_that_was_set_by_hand():
    net = nn.spectral_norm(nn.linear(2, 2, bias=False))
    params = fu.tree.replace(net.init(KEY), {"net/weight": torch.tensor([3.0, 1]).diag()})
    assert_close(net.apply(params, torch.eye(2)), torch.tensor([1, 1 / 3]).diag())


def test_the_vector_survives_a_zero_weight_and_follows_a_new_one():
    net, weight = starting_at(torch.zeros(3, 2)), normal(0, 3, 2)
    params = net.update(net.init(KEY), torch.eye(3), KEY)[1]
    slopes = torch.func.grad(lambda params: net.apply(params, torch.eye(3), KEY).sum())(params)
    assert slopes["net"]["weight"].isfinite().all()
    params = fu.tree.replace(params, {"net/weight": weight})
    for _ in range(40):
        y, params = net.update(params, torch.eye(3), KEY)
    assert_close(y, weight / torch.linalg.matrix_norm(weight, 2))
    assert_equal(params["net"]["weight"], weight)


def test_value_and_gradient_are_those_of_the_exact_norm_and_inner_state_is_carried():
    plain = nn.sequential(nn.conv2d(2, 3, 3), nn.flatten, nn.batch_norm(48), nn.linear(48, 2))
    net, x = nn.spectral_norm(plain), normal(0, 5, 2, 4, 4)
    params = net.init(KEY)

    def exact(inner):
        weights = {path: w for path, w in fu.tree.paths(inner).items() if path in ("0/weight", "3/weight")}
        scaled = {path: w / torch.linalg.matrix_norm(w.flatten(1), 2) for path, w in weights.items()}
        return plain.update(fu.tree.replace(inner, scaled), x, KEY)

    def ours(inner):
        y, new = net.update({**params, "net": inner}, x, KEY)
        return y, new["net"]

    def results(fn):
        y, new = fn(params["net"])
        slope = torch.func.grad(lambda last: fn([*params["net"][:3], last])[0].sin().sum())(params["net"][3])
        return y, new[2], slope

    assert_close(results(ours), results(exact))


def test_a_net_without_weights_is_refused():
    with pytest.raises(ValueError, match="nothing to normalise"):
        nn.spectral_norm(nn.layer_norm(3)).init(KEY)
