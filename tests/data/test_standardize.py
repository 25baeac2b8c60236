import numpy as np
import pandas
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from fnunsup.data import standardize
from tests.helpers import assert_close, normal


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1, 1e6), (1e-30, 0), (1e30, 0)])
def test_new_rows_get_the_training_statistics(unit, offset):
    train, test = unit * normal(0, 50, 3) + offset, unit * (normal(1, 9, 3) + 5) + offset
    params = standardize.fit(train)
    z = standardize.transform(params, test)
    exact = (test.double() - train.double().mean(0)) / train.double().std(0, correction=0)
    torch.testing.assert_close(z, exact.float())
    torch.testing.assert_close(standardize.inverse(params, z), test, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_constant_column_becomes_zero(dtype):
    x = torch.full((3, 1), 0.1, dtype=dtype)
    params = standardize.fit(x)
    assert standardize.transform(params, x).tolist() == [[0]] * 3
    assert params.scale.tolist() == [1]


def test_rounding_is_not_blown_up_into_a_feature():
    x = np.array([[0.3], [0.1 + 0.2], [0.3]])
    assert standardize.transform(standardize.fit(x), x).abs().max() < 1e-15


def test_a_frame_of_unsigned_integers_against_scikit_learn():
    x = pandas.DataFrame(np.random.default_rng(0).integers(256, size=(20, 3), dtype=np.uint8))
    ours = standardize.transform(standardize.fit(x), x)
    np.testing.assert_allclose(ours, StandardScaler().fit_transform(x), atol=1e-6)


def test_under_vmap_and_grad():
    xs = normal(0, 4, 10, 2)
    xs[..., 1] = 3

    def loss(x):
        return standardize.transform(standardize.fit(x), x).pow(3).sum()

    gradients = torch.func.vmap(torch.func.grad(loss))(xs)
    assert gradients.isfinite().all()
    assert_close(gradients[2], torch.func.grad(loss)(xs[2]))


def test_other_columns_are_refused():
    with pytest.raises(ValueError, match="has 1 features"):
        standardize.transform(standardize.fit(normal(0, 5, 3)), normal(0, 5, 1))


def test_booleans_count_as_zeros_and_ones():
    x = torch.tensor([[True], [False]])
    assert standardize.transform(standardize.fit(x), x).tolist() == [[1], [-1]]
