import math

import matplotlib.pyplot as plt
import numpy as np
import pytest

import fnunsup as fu
from fnunsup.search import choice, log_uniform, sample, uniform
from tests.stats import made_up


def test_each_setting_is_drawn_by_how_far_it_got():
    (ax,) = fu.plot.search(made_up.search(), "score", "min")
    texts = [text.get_text() for text in ax.get_legend().texts]
    assert dict(zip(texts, (dots.get_offsets().round(2).tolist() for dots in ax.collections), strict=True)) == {
        "pruned at 1": [[1, 0.1]],
        "pruned at 2": [[2, 0.4], [3, 9]],
        "trained to the end": [[4, 4.1], [5, 2.05]],
        "best": [[5, 2.05]],
    }


@pytest.mark.parametrize("mode", ["min", "max"])
def test_axes_suit_the_ranges_and_outliers_do_not_squash_the_rest(mode):
    ranges = {"lr": log_uniform(1e-4, 1), "beta": uniform(0.01, 4), "p": uniform(0.8, 1), "$f": choice(["$a", None])}
    sign = 1 if mode == "min" else -1
    scores = [1e12 * sign, math.nan, *np.linspace(0, sign, 30)]
    settings = sample(fu.random.key(0), 32, **ranges, k=choice([1, 2, 4]), fixed=choice([1]))
    panels = fu.plot.search(made_up.runs(*zip(settings, ([x] for x in scores), strict=True)), "score", mode)
    panels[0].figure.canvas.draw()
    assert [ax.get_xscale() for ax in panels] == ["log", "linear", "linear", "linear", "log"]
    assert np.abs(panels[0].get_ylim()).max() < 1.1
    texts = [text.get_text() for text in panels[3].get_legend().texts]
    assert texts == ["failed", "trained to the end", "best", "off the scale"]


def test_given_axes_and_bad_arguments():
    runs, axes = made_up.runs(({"a": 1, "b": 1}, [math.nan]), ({"a": 2, "b": 2}, [math.nan])), plt.subplots(2)[1]
    assert fu.plot.search(runs, "score", "min", ax=axes) == list(axes)
    for wrong, options, message in [
        (runs, {"ax": axes[0]}, "each of the 2 hyperparameters"),
        (runs, {"against": "c"}, "`against` must name"),
        (runs[:1], {}, "no hyperparameter varies"),
    ]:
        with pytest.raises(ValueError, match=message):
            fu.plot.search(wrong, "score", "min", **options)
