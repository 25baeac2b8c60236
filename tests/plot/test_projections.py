import numpy as np
import pandas as pd
import pytest

from fnunsup.models import pca
from fnunsup.plot.projections import biplot, scree

TABLE = pd.DataFrame(np.vstack([np.diag([2.0, 1, 5]), -np.diag([2.0, 1, 5])]), columns=["$a^$", "b", "c"])
PARAMS = pca.fit(TABLE, 2)


def test_scree_shows_shares_of_the_whole_variance():
    ax = scree(PARAMS, TABLE)
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([2500 / 30, 400 / 30])
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(2900 / 30)


def test_biplot_places_rows_and_features_and_keeps_text_as_text():
    ax = biplot(PARAMS, TABLE, labels=["_u", "$v^$", "_u"] * 2, arrows=2)
    ax.figure.canvas.draw()
    tips = {text.get_text(): text.get_position() for text in ax.texts if text.get_text()}
    assert tips == {"c": pytest.approx((4, 0)), r"\$a^\$": pytest.approx((0, 4))}
    np.testing.assert_allclose(ax.collections[1].get_offsets(), [[0, 2], [5, 0], [0, -2], [-5, 0]], atol=1e-12)
    assert [text.get_text() for text in ax.get_legend().texts] == [r"\$v^\$", "_u"]
    assert "83.3%" in ax.get_xlabel()


@pytest.mark.parametrize("options", [{"pair": (0, 2)}, {"names": ["a"]}, {"labels": [0, 1]}])
def test_bad_input(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        biplot(PARAMS, TABLE, **options)
