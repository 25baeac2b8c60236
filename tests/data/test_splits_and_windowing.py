import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fnunsup as fu
from fnunsup.data import segments, splits, standardize, windows
from tests.helpers import assert_equal, normal

START = pd.Timestamp("2024-01-01")


def test_groups_are_held_out_whole():
    groups = np.array(list("abcdefgh") * 3)
    held_out = set()
    for seed in range(20):
        train, test = splits.by_group(fu.random.key(seed), groups)
        assert sorted([*train.tolist(), *test.tolist()]) == list(range(24))
        assert len(set(groups[test])) == 2
        assert not set(groups[train]) & set(groups[test])
        held_out |= set(groups[test])
    assert held_out == set(groups)


def test_each_group_is_left_out_once():
    folds = splits.leave_one_group_out(pd.Series(["b", "a", "b", "c"], index=[9, 8, 7, 6]))
    rows = {name: (train.tolist(), test.tolist()) for name, (train, test) in folds.items()}
    assert rows == {"a": ([0, 2, 3], [1]), "b": ([1, 3], [0, 2]), "c": ([0, 1, 2], [3])}


@pytest.mark.parametrize("gap", ["2min", 120, pd.Timedelta(minutes=2), np.timedelta64(2, "m")])
def test_a_split_by_time_cuts_all_machines_at_one_moment(gap):
    time = START + pd.to_timedelta([*range(10), *range(9, -1, -1)], unit="min")
    train, test = splits.by_time(time, test=0.25, gap=gap)
    assert (train.tolist(), test.tolist()) == ([0, 1, 2, 3, 4, 15, 16, 17, 18, 19], [7, 8, 9, 10, 11, 12])


@given(st.lists(st.tuples(st.sampled_from([0, 1, 1, 1, 9]), st.booleans()), min_size=4), st.integers(1, 3), st.data())
def test_windows_are_those_of_a_brute_force_search(steps, length, data):
    n, time = len(steps), np.cumsum([step for step, _ in steps])
    machine = np.arange(n) >= data.draw(st.integers(0, n))
    kept = np.array([keep or i % 3 > 0 for i, (_, keep) in enumerate(steps)])
    x = normal(0, n, 2)
    spans = [slice(last - length + 1, last + 1) for last in range(length - 1, n)]
    spans = [s for s in spans if kept[s].all() and len(set(machine[s])) == 1 and (np.diff(time[s]) <= 5).all()]
    options = {"segments": segments(time, machine, max_gap=5), "rows": np.flatnonzero(kept)}
    if not spans:
        with pytest.raises(ValueError, match="longest unbroken stretch"):
            windows(x, length, **options)
        return
    expected = torch.stack([x[s].T for s in spans]), torch.tensor([s.stop - 1 for s in spans])
    assert_equal(tuple(windows(x, length, **options)), expected)


def test_a_stride_starts_again_in_each_segment():
    found = windows(torch.zeros(12, 1), 2, stride=3, segments=list("aaaaaaabbbbb"))
    assert found.last.tolist() == [1, 4, 8, 11]


def test_the_default_gap_follows_each_machine_and_ignores_the_future():
    fast, slow = [*range(150), 170], [*range(0, 600, 60), 6000]
    time = START + pd.to_timedelta([*fast, *slow], unit="s")
    assert segments(time, [0] * 151 + [1] * 11).tolist() == [0] * 150 + [1] + [2] * 10 + [3]
    assert segments([*fast, *range(200, 20_000, 20)])[:151].tolist() == segments(fast).tolist()


def test_changing_the_test_rows_changes_nothing_that_was_fitted():
    def fitted(x):
        train, _ = splits.by_time(torch.arange(len(x)), gap=3)
        return standardize.fit(x[train]), windows(x, 5, rows=train)

    x = normal(0, 40, 3)
    assert_equal(fitted(x), fitted(torch.cat([x[:27], torch.full((13, 3), torch.nan)])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: segments([0, 2, 1]), "backwards at row 2"),
        (lambda: segments([0, 1, 2], ["a", None, "a"]), "`groups` is missing in row 1"),
        (lambda: segments(groups=["a", "", "b", ""]), "`groups` is missing in row 1"),
        (lambda: splits.leave_one_group_out(["a", "", "b", ""]), "`groups` is missing in row 1"),
        (lambda: segments(["2024-01-01", "2024-01-02"]), "dates or numbers"),
        (lambda: segments([0, 1], max_gap="5s"), "`max_gap` must be a number"),
        (lambda: windows(torch.zeros(4, 1), 2, segments=[0, 0]), "each of the 4 rows"),
        (lambda: windows(torch.zeros(4, 1), 2, rows=[4]), "row numbers below 4"),
        (lambda: splits.by_time(range(10), gap=20), "no training rows"),
        (lambda: splits.by_time(range(10), gap=-1), "negative"),
        (lambda: splits.leave_one_group_out([1, 1]), "only 1"),
        (lambda: splits.leave_one_group_out(list(torch.tensor([0, 0, 1]))), "`groups` is a list of tensors"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
