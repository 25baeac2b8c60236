import numpy as np
import pandas as pd
import pytest
import torch

import fnunsup as fu
from fnunsup.data import as_matrix, as_tensors
from fnunsup.data.arrays import fingerprint

X = np.arange(12.0).reshape(4, 3)
READ_ONLY = X.copy()
READ_ONLY.flags.writeable = False


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "x",
    [
        READ_ONLY,
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        X.astype(">f8"),
        pd.DataFrame(X, index=list("dcba")),
        pd.DataFrame(X).astype({0: "Int64", 1: "float32"}),
    ],
)
def test_every_layout_gives_the_same_tensor(x):
    assert torch.equal(as_matrix(x), torch.tensor(X))
    assert fingerprint(as_matrix(x)) == fingerprint(torch.tensor(X))


def test_arrays_are_not_copied_or_widened():
    pixels = np.zeros((4, 3), np.uint8)
    assert as_tensors(pixels).data_ptr() == pixels.ctypes.data
    assert as_tensors(pd.DataFrame(X.astype("f4"))).dtype == torch.float32


def test_fingerprints_tell_values_shapes_and_dtypes_apart():
    zeros = torch.zeros(4, 2)
    variants = [zeros, zeros.view(2, 4), zeros.int(), zeros.bfloat16(), zeros + 1e-30, zeros[0, 0], zeros[:0]]
    assert len(set(map(fingerprint, variants))) == len(variants)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.where(X == 7, np.nan, X), "`data` has NaN or infinite values, first in row 2; drop"),
        ({"a": X, "b": np.where(X == 0, -np.inf, X)}, "`data/b` has NaN or infinite"),
        (pd.DataFrame({"a": pd.array([1, None], dtype="Int64")}), "first in row 1"),
        (np.ma.masked_equal(X, 1), "masked values"),
        (X[:0], "`data` is empty"),
        (pd.DataFrame(), "`data` is empty"),
        ({}, "`data` is empty"),
        ((X, X[:3]), "different row counts, {'data/0': 4, 'data/1': 3}"),
        (pd.DataFrame({"a": [1.0], "price": ["1,5"]}), "not numeric, {'price'"),
        (X.tolist(), "torch.tensor"),
        (torch.utils.data.TensorDataset(torch.ones(3)), "only `fit` and `sweep`"),
        (X.astype(complex), "real numbers"),
    ],
)
def test_bad_input(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        as_tensors(data)


def test_digits():
    x, y = fu.data.digits()
    assert (x.shape, x.dtype, x.min(), x.max()) == ((1797, 64), torch.float32, 0, 1)
    assert y.unique().tolist() == list(range(10))


def test_a_frame_with_sparse_columns_is_read_as_a_dense_one():
    table = pd.get_dummies(pd.Series(list("aba")), sparse=True, dtype=np.float32)
    assert as_matrix(table).tolist() == [[1, 0], [0, 1], [1, 0]]
