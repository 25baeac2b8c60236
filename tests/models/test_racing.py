import math

import pytest
import torch

import fnunsup as fu
from fnunsup.models._shared import racing

KEY = fu.random.key(0)


def crawl(points):
    """Each run is (place, height of its summit), and moves a fiftieth of the way to 0."""
    moved = points * torch.tensor([0.98, 1])
    return moved, moved[:, 1] - moved[:, 0].square()


def run(given, onward=None, horizon=math.inf, size=1, steps=2000, **stop):
    rules = racing.Rules(None, crawl, onward, None, size, horizon)
    starts = list(torch.tensor(given, dtype=torch.float64))
    stop = fu.plateau("value", "max", **{"tol": 1e-9, **stop})
    runs = racing.race(KEY, rules, restarts=0, given=starts, steps=steps, stop=stop, counts=lambda run: False)
    return {run.config["restart"]: run for run in runs}


@pytest.mark.parametrize("size", [1, 1 << 22], ids=["together", "two at a time"])
@pytest.mark.parametrize("onward", [None, racing.onward])
def test_each_run_ends_as_it_would_alone_and_a_failed_one_is_left_out(size, onward):
    given = [[1, 0], [100, 2], [math.nan, 9], [0.01, 1]]
    runs = run(given, onward, size=size)
    assert list(runs) == [1, 3, 0]
    for i, own in runs.items():
        assert own.status == "converged"
        assert torch.equal(own.params, run([given[i]], onward)[0].params)


def test_patience_and_a_relative_tolerance_count_as_in_a_sweep():
    values = 100 - 0.98 ** (2 * torch.arange(1, 400, dtype=torch.float64))
    stop = fu.plateau("value", "max", tol=1e-5, patience=4, relative=True)
    best, stale, taken = torch.tensor(math.inf).double(), torch.tensor(0), 0
    while stale < 4:
        (best, stale), taken = stop.update(best, stale, values[taken], taken), taken + 1
    assert run([[1, 100]], tol=1e-5, patience=4, relative=True)[0].record["steps_taken"] == taken
