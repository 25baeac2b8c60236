import numpy as np
import pytest

from fnunsup import metrics
from fnunsup.models import tsne
from fnunsup.plot.embeddings import embedding, neighbor_agreement
from tests.helpers import blobs

x, labels = blobs(30)


def test_each_label_has_its_rows_and_stays_text():
    ax = embedding(tsne.Params(x), np.array(["$a^$", "_b", "c"])[labels], pair=(0, 2))
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().texts] == [r"\$a^\$", "_b", "c"]
    np.testing.assert_allclose(ax.collections[1].get_offsets(), x[1::3, ::2])
    assert ax.get_ylabel() == "coordinate 3"


def test_values_get_a_colour_bar():
    ax = embedding(x, values=x[:, 2], name="height")
    np.testing.assert_allclose(ax.collections[0].get_array(), x[:, 2])
    assert ax.figure.axes[1].get_ylabel() == "height"


@pytest.mark.parametrize("wrong", [{"pair": (0, 3)}, {"values": x}, {"labels": labels[1:]}])
def test_bad_input_is_named(wrong):
    with pytest.raises(ValueError, match=f"`{next(iter(wrong))}`"):
        embedding(x, **wrong)


def test_agreement_colours_the_first_map_on_a_fixed_scale_with_the_lowest_on_top():
    maps = [tsne.Params(x[:, :2]), tsne.Params(x[:, 1:])]
    dots, shares = neighbor_agreement(maps, 4).collections[0], metrics.neighbor_agreement(maps, 4)
    order = np.argsort(-shares.numpy(), stable=True)
    np.testing.assert_allclose(dots.get_offsets(), x[order, :2])
    np.testing.assert_allclose(dots.get_array(), shares[order])
    assert dots.get_clim() == (0, 1)
