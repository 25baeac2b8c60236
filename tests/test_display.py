"""How params print, and how runs show in a notebook."""

import dataclasses
from html.parser import HTMLParser
from typing import NamedTuple

import numpy as np
import pytest
import torch

import fnunsup as fu
from tests.helpers import mean_finder, normal


@fu.tree.summarized
class Params(NamedTuple):
    layers: list
    extra: object = ()


def test_params_print_as_shapes():
    params = Params([torch.zeros(100, 20), {"bias": np.zeros(3)}], "x" * 1000)
    assert str(params).splitlines() == [
        "Params: 2,003 numbers",
        "  layers/0       float32[100, 20]",
        "  layers/1/bias  float64[3]",
        "  extra          'xxxxxxxxxxxx...xxxxxxxxxxxxx'",
    ]
    assert repr(Params([])) == "Params: 0 numbers"


def test_a_summary_is_bounded_but_counts_everything():
    params = Params([torch.zeros(2)] * 500)
    first, *middle, last = repr(params).splitlines()
    assert (first, len(middle)) == ("Params: 1,000 numbers", 40)
    assert "460 more" in last
    assert len(fu.tree.summary(params, limit=None).splitlines()) == 501


def test_params_print_under_vmap_with_the_shapes_of_one_run():
    seen = []
    torch.func.vmap(lambda params: seen.append(repr(params)) or params)(Params([torch.zeros(7, 3)]))
    assert seen == ["Params: 3 numbers\n  layers/0  float32[3]"]


class Page(HTMLParser):
    def __init__(self, runs):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(runs._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.fixture(scope="module")
def runs():
    return fu.sweep(mean_finder, normal(0, 8, 2), seeds=2, grid={"lr": [0.1, 1e30]}, steps=5, progress=False)


def test_runs_show_as_a_table(runs):
    page = Page(runs)
    assert page.tags.count("tr") == 5
    assert {repr(runs), "lr", "seed", "finished", "diverged", f"{runs[0].final('loss'):.5g}"} <= set(page.texts)
    assert repr(runs[:0]) in Page(runs[:0]).texts


def test_names_and_values_stay_text(runs):
    run = dataclasses.replace(runs[0], config={"<i>name</i>": "<b>a & b</b>"}, history={"<u>": torch.ones(5)})
    page = Page(fu.Runs([run]))
    assert {"<i>name</i>", "<b>a & b</b>", "<u>"} <= set(page.texts)
    assert not {"i", "b", "u"} & set(page.tags)


def test_the_table_of_a_large_sweep_is_bounded(runs):
    long = {f"option {i}": "x" * 5000 for i in range(30)}
    large = fu.Runs(dataclasses.replace(runs[0], config={"seed": seed, **long}) for seed in range(100))
    assert len(large._repr_html_()) < 40_000
    assert {"0", "99", "loss", "Runs(100 runs, 1 setting, 0 diverged)"} <= set(Page(large).texts)


def test_a_fitted_model_prints_as_shapes():
    assert repr(fu.models.pca.fit(normal(0, 50, 30), 4)).splitlines() == [
        "Params: 154 numbers",
        "  mean        float64[30]",
        "  components  float64[4, 30]",
        "  variances   float64[4]",
    ]
