import numpy as np
import pandas as pd
import pytest
import torch

import fnunsup as fu
from fnunsup import nn
from fnunsup.models import gan, vae
from tests.helpers import assert_equal, normal

KEY, X, LABELS = fu.random.key(0), normal(0, 6, 4).sigmoid(), torch.arange(6) % 3
ECHO = nn.Net(lambda key: {}, lambda params, pair, key=None: pair[1])


def vectors(condition, n=2, **kind):
    return gan.sample(gan.Model(ECHO, ECHO, 1, **kind), gan.Params({}, {}), KEY, n, condition).tolist()


@pytest.mark.parametrize("convert", [list, torch.tensor, np.uint16, pd.Series])
def test_classes_become_one_hot(convert):
    assert vectors(convert([2, 0]), classes=3) == [[0, 0, 1], [1, 0, 0]]


def test_one_condition_serves_all_rows():
    assert vectors(1, classes=2) == vectors(np.int64(1), classes=2) == [[0, 1], [0, 1]]
    assert vectors([0.5, 2], condition_size=2) == [[0.5, 2], [0.5, 2]]
    assert vectors(pd.DataFrame({"a": [1, 2], "b": [3, 4]}), condition_size=2) == [[1, 3], [2, 4]]


def test_the_vector_is_appended_as_constant_channels_after_the_first_net():
    net = nn.conditional(nn.activation(lambda x: x), before=nn.activation(torch.neg))
    y = net.apply(net.init(KEY), (torch.ones(2, 1, 3), torch.tensor([[2.0, 3], [4, 5]]).double()))
    assert_equal(y, torch.tensor([[-1.0, 2, 3], [-1, 4, 5]])[..., None].expand(2, 3, 3))


def test_a_conditional_net_carries_the_state_of_both_parts():
    norm, wide = nn.batch_norm(4), nn.batch_norm(8)
    net = nn.conditional(wide, before=norm)
    first, second = params = net.init(KEY)
    features, first = norm.update(first, X, KEY)
    y, second = wide.update(second, torch.cat([features, X], 1), KEY)
    assert_equal(net.update(params, (X, X), KEY), (y, [first, second]))


@pytest.mark.parametrize("family", [vae, gan])
@pytest.mark.parametrize(
    ("kind", "data", "held_out", "message"),
    [
        ({}, (X, LABELS), None, "takes one array as `data`"),
        ({"classes": 3}, X, None, r"the pair \(x, condition\)"),
        ({"classes": 2}, (X, LABELS), None, "`data` has classes from 0 to 2, but the model's are 0 to 1"),
        ({"classes": 3}, (X, LABELS), (X, LABELS - 1), "`held_out` has classes from -1 to 1"),
        ({"classes": 3}, (X, LABELS.float()), None, "an integer class"),
        ({"condition_size": 3}, (X, X), None, "a vector of 3 numbers"),
        ({"classes": 3, "condition_size": 1}, X, None, "not both"),
    ],
)
def test_data_that_does_not_suit_the_model(family, kind, data, held_out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        algorithm = family.algorithm(family.mlp(4, [], 2, **kind), fu.optim.sgd(0.1))
        fu.fit(KEY, algorithm, data, held_out=held_out, steps=1, progress=False)


@pytest.mark.parametrize(
    ("kind", "condition", "message"),
    [
        ({}, 1, "takes no `condition`"),
        ({"classes": 3}, None, "needs a `condition`"),
        ({"classes": 3}, 3, "classes from 3 to 3"),
        ({"classes": 3}, 1.5, "an integer class"),
        ({"classes": 3}, [0, 1, 2], r"in shape \(2,\)"),
        ({"condition_size": 1}, [float("nan")], "NaN"),
    ],
)
def test_a_condition_that_does_not_suit_the_model(kind, condition, message):
    with pytest.raises(ValueError, match=message):
        vectors(condition, **kind)


def test_nets_and_model_must_agree_on_whether_there_is_a_condition():
    plain, conditional = gan.mlp(4, [3], 2), gan.mlp(4, [3], 2, classes=3)
    with pytest.raises(TypeError, match=r"wrap an ordinary one in fu\.nn\.conditional"):
        gan.sample(plain._replace(classes=3), gan.init(plain, KEY), KEY, 2, 0)
    with pytest.raises(TypeError, match="build the model with `classes`"):
        gan.sample(conditional._replace(classes=0), gan.init(conditional, KEY), KEY, 2)


@pytest.mark.parametrize("family", [vae, gan])
@pytest.mark.parametrize("classes", [0, 2])
def test_evaluate_takes_numpy_arrays(family, classes):
    model, key, x = family.mlp(3, [], 2, classes=classes), KEY, torch.eye(3)
    data, params = (x, torch.tensor([0, 1, 1])) if classes else x, family.init(model, key)
    found = family.evaluate(model, params, key, fu.tree.map(torch.Tensor.numpy, data))
    torch.testing.assert_close(found, family.evaluate(model, params, key, data))
