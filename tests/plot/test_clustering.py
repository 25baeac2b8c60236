import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex
from scipy.cluster import hierarchy as scipy_hierarchy

import fnunsup as fu
from fnunsup import evaluate
from fnunsup.models import agglomerative
from fnunsup.plot import _style, clustering
from tests.helpers import blobs


def ticks(ax):
    return [label.get_text() for label in ax.get_xticklabels()]


@pytest.mark.parametrize("leaves", [8, 40])
def test_the_dendrogram_is_scipys(leaves):
    x = blobs(30)[0]
    ax = clustering.dendrogram(agglomerative.hierarchy(x), leaves=leaves)
    expected = scipy_hierarchy.dendrogram(scipy_hierarchy.linkage(x, "ward"), leaves, "lastp", no_plot=True)
    assert ticks(ax) == expected["ivl"]
    corners = sorted(tuple(segment[1]) for segment in ax.collections[0].get_segments())
    links = zip(expected["icoord"], expected["dcoord"], strict=True)
    np.testing.assert_allclose(corners, sorted(((xs[i] - 5) / 10, ys[i]) for xs, ys in links for i in (1, 2)))


def test_a_cut_colours_each_row_by_its_cluster_and_names_stay_text():
    params = agglomerative.hierarchy(torch.tensor([[0.0], [10], [1], [12]]))
    names = [r"$\broken{$", "b", "c", "d"]
    ax = clustering.dendrogram(params, 2, names=names)
    ax.figure.canvas.draw()
    lines = ax.collections[0]
    pairs = zip(lines.get_segments(), lines.get_colors(), strict=True)
    colors = {ticks(ax)[int(segment[0, 0])]: to_hex(color).upper() for segment, color in pairs if segment[0, 1] == 0}
    assert [colors[_style.text(name)] for name in names] == [_style.COLORS[i] for i in (0, 1, 0, 1)]
    assert params.heights[1] < ax.lines[0].get_ydata()[0] < params.heights[2]
    with pytest.raises(ValueError, match="names"):
        clustering.dendrogram(params, names=["a"])


def test_a_tree_deeper_than_pythons_stack():
    params = agglomerative.hierarchy(torch.arange(1500.0)[:, None].square(), linkage="single")
    assert "(1461)" in ticks(clustering.dendrogram(params, height=9))


def test_k_distances():
    ax = clustering.k_distances(torch.tensor([[7.0], [0], [1], [3]]), 2, eps=2)
    assert ax.lines[0].get_ydata().tolist() == [1, 1, 2, 4]
    assert "75.0%" in ax.get_legend().get_texts()[0].get_text()


def test_k_comparison_draws_the_table_and_rings_each_choice():
    def ward(key, x, k):
        return agglomerative.fit(x, k)

    criteria = ["elbow", "silhouette", "stability"]
    result = evaluate.choose_k(fu.random.key(0), blobs(spread=20)[0], range(1, 6), method=ward, criteria=criteria)
    panels = clustering.k_comparison(result)
    for ax, name, column in zip(panels, criteria, ["within_squares", *criteria[1:]], strict=True):
        np.testing.assert_array_equal(ax.lines[0].get_ydata(), result.table[column])
        assert ax.lines[1].get_xdata() == [result.best[name]]
