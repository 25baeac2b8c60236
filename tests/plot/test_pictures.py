import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from fnunsup.plot import images


def sheet(x, **options):
    return np.asarray(images(x, ax=Figure().subplots(), **options).images[0].get_array())


def test_tiles_go_row_by_row_with_gaps_that_match_no_grey():
    x = torch.linspace(0, 1, 18).view(3, 2, 3).requires_grad_()
    drawn = sheet(x, columns=2)
    assert drawn.shape == (5, 7, 4)
    np.testing.assert_allclose([drawn[:2, :3, 0], drawn[:2, 4:, 1], drawn[3:, :3, 2]], x.detach())
    assert (drawn[..., 3] == 1).all()
    assert (drawn[..., 0] != drawn[..., 2]).sum() == 5 * 7 - 18


def test_a_missing_pixel_is_transparent():
    assert sheet(torch.tensor([[[0.5, torch.nan]]]))[0, :, 3].tolist() == [1, 0]


def test_colour_bytes_and_values_outside_the_unit_interval():
    np.testing.assert_allclose(sheet(np.array([51, 0, 102], np.uint8).reshape(1, 3, 1, 1)), [[[0.2, 0, 0.4, 1]]])
    x = torch.tensor([[[-1.0, 0, 3]]])
    np.testing.assert_allclose(sheet(x)[0, :, 0], [0, 0.25, 1])
    np.testing.assert_allclose(sheet(x, limits=(-1, 1))[0, :, 0], [0, 0.5, 1])


@pytest.mark.parametrize("shape", [(4, 64), (0, 8, 8), (2, 8, 8, 3)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="reshape"):
        images(torch.zeros(shape))
