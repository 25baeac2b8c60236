import html
import re
from typing import NamedTuple

import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt

import fnunsup as fu
from fnunsup.evaluate import model_card
from tests.helpers import mean_finder, normal


@pytest.fixture(scope="module")
def run():
    return fu.fit(fu.random.key(3), mean_finder(), normal(0, 20, 3), held_out=normal(1, 7, 3), steps=5, progress=False)


def rendered(card):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(card)


def test_a_card_holds_the_record_and_says_what_was_not_evaluated(run, tmp_path):
    card = model_card(run)
    for fact in "shape (20, 3)", "shape (7, 3)", run.record["fingerprints"]["data"], f"{run.final('val/loss'):.4g}":
        assert fact in card
    for section in "Subgroups", "Shift", "Memorisation":
        assert f"## {section}\n\nNot evaluated." in card
    fu.save(tmp_path / "run.safetensors", run)
    assert model_card(fu.load(tmp_path / "run.safetensors")) == card


def test_evaluations_of_any_form_are_shown_but_no_rows_of_data(run):
    class Copying(NamedTuple):
        score: torch.Tensor
        nearest: torch.Tensor

    tables = {"by machine": pd.DataFrame({"machine": ["north"], "recall": [0.75]})}
    page = rendered(model_card(run, subgroups=tables, memorization=Copying(torch.tensor(0.125), torch.ones(4) * 777)))
    for part in "<h3>by machine</h3>", ">north</td>", ">0.75</td>", ">0.125</td>", "array of shape (4,)":
        assert part in page
    assert "777.0" not in page


@pytest.mark.parametrize(
    "text", ["# a #", "<script>x</script>", "![a](b)", "1. a", "- a", "---", "```", "a | b", "a\\", "&amp;", "> *a*"]
)
def test_users_text_stays_text(run, text):
    def card(text):
        frame = pd.DataFrame({text: [text]})
        return rendered(model_card(run, title=text, limits=[text], shift={text: frame}, data={text: text}))

    assert re.findall(r"<[^>]*>", card(text)) == re.findall(r"<[^>]*>", card("plain"))
    assert card(text).count(f">{html.escape(text)}<") == 7


def test_a_diverged_run_is_not_shown_as_a_model():
    with pytest.warns(RuntimeWarning, match="diverged"):
        run = fu.fit(fu.random.key(0), mean_finder(lr=1e30), normal(0, 20, 3), steps=5, progress=False)
    assert "The run is diverged" in model_card(run)
    assert "## Results\n\nNot evaluated." in model_card(run)


def test_arrays_and_tables_inside_lists_and_cells(run):
    row, table = torch.ones(4) * 0.777, pd.DataFrame({"recall": [0.75]})
    shift = {"nearest": [row], "north": {"by month": [table, "Two months."]}}
    page = rendered(model_card(run, shift=shift, data=pd.DataFrame({"row": [row], "score": [torch.tensor(0.5)]})))
    for part in "<h3>north</h3>", "<h4>by month</h4>", ">0.75</td>", "<p>Two months.</p>", ">0.5</td>":
        assert part in page
    assert page.count("array of shape (4,)") == 2
    assert "tensor" not in page


def test_a_probe_gives_its_scores_and_not_its_classifier():
    pair = normal(0, 10, 3), torch.arange(10) % 2
    tuned = fu.evaluate.fine_tune(fu.random.key(0), pair, pair, encoder=fu.nn.mlp([3, 2]), steps=1)
    card = model_card(tuned.run, results=tuned)
    assert f"{tuned.balanced_accuracy:.4g}" in rendered(card).split("<td>balanced_accuracy</td>")[1].splitlines()[1]
    assert "###" not in card
