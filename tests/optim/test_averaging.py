import pytest
import torch

from fnunsup.optim import moving_average, start_average
from tests.helpers import assert_close, assert_equal


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_average_does_not_stall_in_half_precision(dtype):
    average = start = start_average(torch.ones(1, dtype=dtype))
    for _ in range(100):
        average = moving_average(average, torch.full((1,), 2, dtype=dtype), 0.999)
    assert average.item() == pytest.approx(1.0952, abs=5e-5)
    assert average.dtype == start.dtype == torch.promote_types(dtype, torch.float32)


def test_complex_leaves_are_averaged():
    assert moving_average(start_average(torch.tensor([4j])), torch.tensor([4 + 0j]), 0.75) == 1 + 3j


def test_integers_are_copied_and_the_decay_can_be_swept():
    old = {"weight": torch.zeros(2), "count": torch.tensor(1)}
    new = {"weight": torch.tensor([4.0, 8.0]), "count": torch.tensor(7)}
    assert_equal(start_average(old), old)
    got = torch.func.vmap(lambda decay: moving_average(old, new, decay))(torch.tensor([0, 0.75, 1]))
    assert_close(got, {"weight": torch.tensor([[4.0, 8], [1, 2], [0, 0]]), "count": torch.tensor([7, 7, 7])})


@pytest.mark.parametrize(("size", "decay", "message"), [(2, 1.5, "decay"), (2, -0.1, "decay"), (1, 0.5, "shapes")])
def test_bad_arguments(size, decay, message):
    with pytest.raises(ValueError, match=message):
        moving_average(torch.zeros(2), torch.zeros(size), decay)
