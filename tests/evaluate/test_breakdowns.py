from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fnunsup as fu
from fnunsup.evaluate import by_subgroup, label_curve, robustness, sensitive_probe, stratified_rows
from tests.helpers import blobs, normal

KEY = fu.random.key(0)


def test_stratified_rows_are_proportional_nested_and_have_every_class():
    labels = np.repeat(["a", "b", "c"], [600, 390, 10])
    few, more = (stratified_rows(KEY, labels, n).numpy() for n in (10, 200))
    assert np.unique(labels[few], return_counts=True)[1].tolist() == [5, 4, 1]
    assert np.unique(labels[more], return_counts=True)[1].tolist() == [120, 78, 2]
    assert set(few) < set(more) != set(stratified_rows(fu.random.key(1), labels, 200).numpy())


def test_the_probe_of_a_label_curve_sees_only_its_budget():
    x, labels, seen = torch.arange(40.0), np.array(["a", "b"] * 20), []

    def probe(key, train, test):
        assert train[1].tolist() == labels[train[0].long()].tolist()
        seen.append(train[0])
        return SimpleNamespace(accuracy=train[0].mean().item() / 40, balanced_accuracy=0.5)

    table = label_curve(KEY, (x, labels), (x, labels), [40, 6], repeats=3, probe=probe)
    assert [len(rows) for rows in seen] == [6, 6, 6, 40]
    assert table[["labels", "repeats"]].values.tolist() == [[6, 3], [40, 1]]
    scores = [rows.mean().item() / 40 for rows in seen[:3]]
    expected = np.clip([np.mean(scores), *stats.ttest_1samp(scores, 0).confidence_interval()], 0, 1)
    assert table.loc[0, ["accuracy", "low", "high"]].tolist() == pytest.approx(expected)
    assert np.isnan(table.low[1]) and table.balanced_accuracy.tolist() == [0.5, 0.5]


def test_accuracy_rises_with_labels_and_is_drawn():
    x, y = blobs(400, 10, spread=0.6)
    table = label_curve(KEY, (x[:150], y[:150]), (x[150:], y[150:]), [3, 150], repeats=2)
    assert table.accuracy[1] > table.accuracy[0] + 0.1
    ax = fu.plot.label_curves({"raw": table})
    assert ax.lines[0].get_xydata().tolist() == table[["labels", "accuracy"]].values.tolist()
    assert [text.get_text() for text in ax.get_legend().texts] == ["raw"]


def test_robustness_matches_the_closed_form():
    y = torch.arange(4000) % 2
    x = 2.0 * y - 1

    def noise(key, x, std):
        return x.add_(std * fu.random.normal(key, x.shape))

    corruptions = {"flip": lambda key, x: -x, 1: partial(noise, std=1), 2: partial(noise, std=2)}
    table = robustness(KEY, lambda x: x > 0, (x, y), corruptions).set_index("corruption")
    assert table.accuracy.tolist() == pytest.approx([1, 0, *stats.norm.cdf([1, 0.5])], abs=0.02)
    assert table["drop"].tolist() == pytest.approx(table.changed.tolist()) == (1 - table.accuracy).tolist()
    assert torch.equal(x, 2.0 * y - 1)
    assert robustness(KEY, lambda x: x > 0, (x, y), {2: corruptions[2]}).accuracy[1] == table.accuracy[2]


def test_subgroups_have_counts_and_wilson_intervals():
    labels, predictions = torch.tensor([0, 0, 0, 1, 1, 1, 0]), np.array([0, 0, 0, 0, 1, 1, 2])
    site = pd.Series(list("nnnnsss"), index=range(7, 0, -1), name="site")
    table = by_subgroup(labels, predictions, site, level=0.9)
    assert table.site.tolist() == ["n", "s"] and table.rows.tolist() == [4, 3]
    for row, right in zip(table.itertuples(), [3, 2], strict=True):
        interval = stats.binomtest(right, row.rows).proportion_ci(0.9, "wilson")
        assert (row.accuracy, row.low, row.high) == pytest.approx((right / row.rows, *interval))
        assert (row.gap, row.balanced_accuracy) == pytest.approx((right / row.rows - 5 / 7, 0.5))
    crossed = by_subgroup(labels, predictions, {"site": site, "label": labels})
    assert crossed[["site", "label", "rows", "accuracy"]].values.tolist() == [
        ["n", 0, 3, 1],
        ["n", 1, 1, 0],
        ["s", 0, 1, 0],
        ["s", 1, 2, 1],
    ]
    ax = fu.plot.accuracies(crossed)
    assert ax.get_yticklabels()[3].get_text() == "s, 1 (n = 2)" and ax.lines[0].get_xdata().tolist() == [1, 0, 0, 1]


def test_the_interval_of_balanced_accuracy_covers():
    labels = np.tile([0] * 60 + [1] * 15, 600)
    right = np.random.default_rng(0).random(len(labels)) < np.array([0.9, 0.6])[labels]
    table = by_subgroup(labels, np.where(right, labels, 1 - labels), np.arange(len(labels)) // 75)
    assert ((table.balanced_low < 0.75) & (table.balanced_high > 0.75)).mean() == pytest.approx(0.95, abs=0.025)


def test_a_rare_attribute_that_leaks_is_told_from_one_that_does_not():
    rare = torch.arange(1000) % 10 == 0
    x = normal(0, 1000, 3) + 0.6 * rare[:, None]
    attributes = pd.DataFrame({"leaks": rare.numpy(), "hidden": np.where(normal(1, 1000) > 1, "y", "n")})
    table = sensitive_probe(KEY, (x[:500], attributes[:500]), (x[500:], attributes[500:]), permutations=199)
    leaks, hidden = table.itertuples()
    assert leaks.accuracy < leaks.majority == 0.9  # plain accuracy would clear it
    assert leaks.balanced_low > leaks.chance == 0.5 and leaks.p_value == 1 / 200
    assert hidden.balanced_low < hidden.chance < hidden.balanced_high and hidden.p_value > 0.05
    ax = fu.plot.accuracies(table, balanced=True)
    assert ax.collections[-1].get_offsets()[:, 0].tolist() == [0.5, 0.5]


def test_the_p_value_is_fishers():
    truth, guesses = np.repeat([0, 0, 1, 1], [8, 4, 3, 5]), np.repeat([0, 1, 0, 1], [8, 4, 3, 5])
    pair = torch.zeros(20, 1), truth
    table = sensitive_probe(KEY, pair, pair, probe=lambda *_: SimpleNamespace(predictions=guesses))
    assert table.p_value[0] == pytest.approx(stats.fisher_exact([[8, 4], [3, 5]], "greater").pvalue, abs=0.04)


PAIR = blobs(12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: label_curve(KEY, PAIR, PAIR, [2]), "`counts` must be between the 3 classes and the 12 rows"),
        (lambda: label_curve(KEY, PAIR, PAIR, 6), "`counts` must be a list"),
        (lambda: robustness(KEY, lambda x: x, PAIR, {}), r"`predict\(x\)` must have one value for each of the 12 rows"),
        (lambda: robustness(KEY, lambda x: x, PAIR, [abs]), "`corruptions` must be a dict"),
        (lambda: by_subgroup([0, 1], ["0", "1"], [0, 0]), "another kind"),
        (lambda: by_subgroup([0, 1], [0, 1], ["a", None]), "`groups` is missing in row 1"),
        (lambda: by_subgroup([0, 1], [0, 1], {"rows": [0, 1]}), "rename it"),
        (lambda: sensitive_probe(KEY, PAIR, (PAIR[0], {"age": PAIR[1]})), "give both the same"),
        (lambda: sensitive_probe(KEY, PAIR, (PAIR[0], 0 * PAIR[1])), "only one value"),
        (lambda: fu.plot.accuracies({"a": 1}), "`tables` must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
