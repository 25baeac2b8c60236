import numpy as np
import pytest

from fnunsup.models import tsne
from fnunsup.plot.embeddings import embedding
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
