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


def with_gaps(x):
    return x.masked_fill(normal(7, *x.shape) > 0.6, torch.nan)


@pytest.mark.parametrize("gaps", [False, True])
def test_weights_count_as_repeats(gaps):
    x, weights = normal(0, 40, 3).double(), torch.arange(40) % 4
    x = (with_gaps(x) if gaps else x).index_fill(0, torch.tensor([0]), 1e300)  # in a row of weight 0
    wanted = standardize.fit(x.repeat_interleave(weights, 0))
    for own in weights, weights.tolist(), weights.double() / 77:
        assert_close(standardize.fit(x, weights=own), wanted, rtol=1e-12, atol=0)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_nan_is_left_out_of_the_fit_and_passes_through(offset):
    x = with_gaps(torch.cat([normal(0, 50, 3), torch.full((50, 1), 0.1)], 1) + offset)
    params, peer = standardize.fit(x), StandardScaler().fit(x.double())
    np.testing.assert_allclose(torch.stack(params), [peer.mean_, peer.scale_], rtol=1e-9)
    z = standardize.transform(params, x)
    np.testing.assert_allclose(z, peer.transform(x.double()), atol=1e-6)
    np.testing.assert_allclose(standardize.inverse(params, z), x, rtol=1e-6, atol=1e-7)
    assert params.scale[3] == 1 and z[:, 3].nansum() == 0


@pytest.mark.parametrize("dtype", ["Int64", "Float32", object])
def test_the_na_of_pandas_is_nan(dtype):
    table = pandas.DataFrame({"a": pandas.Series([1, pandas.NA, 3], dtype=dtype), "b": [0.0, 0.0, 0.0]})
    np.testing.assert_array_equal(standardize.transform(standardize.fit(table), table)[:, 0], [-1, np.nan, 1])


def test_an_empty_column_and_infinities_are_refused():
    table = pandas.DataFrame({"a": [1.0, 2.0, 3.0], "b": [np.nan, np.nan, 4.0]})
    for x, weights, column in (table[:2], None, "'b'"), (table, [1, 1, 0], "'b'"), (table[:2].to_numpy(), None, 1):
        with pytest.raises(ValueError, match=rf"columns \[{column}\] of `x` have no values"):
            standardize.fit(x, weights=weights)
    params = standardize.fit(table)
    for fn in standardize.fit, lambda x: standardize.transform(params, x), lambda z: standardize.inverse(params, z):
        with pytest.raises(ValueError, match="has infinite values, first in row 2"):
            fn(table.replace(3.0, np.inf))


@pytest.mark.parametrize("scale", [1e308, 1e-320])
def test_weights_whose_sum_overflows_or_vanishes_are_refused(scale):
    x = torch.tensor([[1.0], [4.0], [7.0]])
    with pytest.raises(ValueError, match="divide them by the largest"):
        standardize.fit(x, weights=[scale, scale, 0])
    assert standardize.fit(x, weights=[scale**0.8, scale**0.8, 0]).mean.item() == 2.5


def test_a_missing_weight_is_not_sent_to_be_imputed():
    with pytest.raises(ValueError, match="give each row a weight"):
        standardize.fit(torch.ones(2, 1), weights=[1, float("nan")])
