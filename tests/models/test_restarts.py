import math

import pytest
import torch

from fnunsup import random, unroll
from fnunsup.models import ConvergenceWarning, kmeans
from fnunsup.models._shared.restarts import Heat, all_restarts, best_restart
from fnunsup.train.engine import progress
from fnunsup.train.protocol import Algorithm, State
from fnunsup.train.stopping import plateau

DATA = torch.zeros(4, 1)
STOP = plateau("cost", "min", tol=1e-3)


def falling(fails=lambda floor, count: count < 0):
    """The cost falls toward the params, which are a floor. The count of steps is in the carry alone."""

    def step(key, state, batch):
        floor, count = state
        cost = floor + (floor > 0) * 0.8**count
        return State(torch.where(fails(floor, count), math.nan, floor), count + 1), {"cost": cost}

    return Algorithm(lambda key, data, params: State(params, torch.zeros(())), step)


def race(floors, heats, algorithm=None, steps=100):
    options = {"restarts": 1, "starts": list(torch.tensor(floors)), "steps": steps, "stop": STOP}
    return all_restarts(random.key(0), algorithm or falling(), DATA, heats=heats, **options)


@pytest.mark.parametrize("heats", [[Heat(3, 2)], [Heat(2, 3), Heat(4, 2)], [Heat(2, 9), Heat(4, 2), Heat(200, 1)]])
def test_the_best_of_a_heat_go_on_as_if_they_had_never_paused(heats):
    runs = race([4.0, 2.0, 3.0, 1.0, 5.0], heats)
    assert [float(run.params) for run in runs] == [2.0, 1.0]
    for run, whole in zip(runs, race([2.0, 1.0], []), strict=True):
        assert (run.status, run.record["steps_taken"]) == ("converged", whole.record["steps_taken"])
        _, expected = unroll(random.key(0), falling(), DATA, steps=len(run.curve("cost")[1]), params=run.params)
        torch.testing.assert_close(run.history["cost"], expected["cost"])


def test_a_run_that_converges_in_a_heat_is_kept_and_takes_no_place():
    assert [float(run.params) for run in race([3.0, 0.0, 2.0], [Heat(4, 1)])] == [0.0, 2.0]
    assert [run.status for run in race([0.0, -1.0], [Heat(4, 1)])] == ["converged"] * 2


def test_a_heat_ranks_by_its_own_score_and_puts_nan_last():
    heat = Heat(3, 1, lambda run: math.nan if run.params == 4 else -run.params)
    assert [float(run.params) for run in race([4.0, 1.0, 3.0], [heat])] == [3.0]


def test_dropped_runs_go_on_if_all_others_diverge():
    runs = race([1.0, 2.0], [Heat(3, 1)], falling(lambda floor, count: (floor == 1) & (count == 6)))
    assert [run.status for run in runs] == ["diverged", "converged"]


def test_the_steps_of_a_heat_count_toward_the_limit():
    options = {"restarts": 1, "starts": list(torch.tensor([2.0, 1.0])), "stop": STOP, "heats": [Heat(3, 1)]}
    with pytest.warns(ConvergenceWarning, match="after 5 steps"):
        assert best_restart(random.key(0), falling(), DATA, steps=5, score="cost", **options) == 1
    assert race([2.0, 1.0], [Heat(3, 1)], steps=5)[0].state.carry == 5


@pytest.mark.parametrize(("delay", "shown"), [(1e9, False), (0, True)])
def test_a_one_line_fit_shows_a_bar_only_after_the_delay(delay, shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", delay)
    kmeans.fit(random.key(0), torch.arange(8.0)[:, None], 2)
    assert ("step" in capsys.readouterr().err) == shown


def test_a_heat_continues_a_real_method():
    x = random.normal(random.key(1), (300, 2))
    options = {"restarts": 5, "steps": 100, "stop": plateau("j", "min", tol=0)}
    whole = all_restarts(random.key(0), kmeans.algorithm(6), x, **options)
    for run in all_restarts(random.key(0), kmeans.algorithm(6), x, heats=[Heat(1, 2)], **options):
        torch.testing.assert_close(run.params, whole.select(**run.config)[0].params)


def test_a_single_restart_gives_the_same_run_alone():
    x = random.normal(random.key(1), (50, 2))
    options = {"restarts": 1, "steps": 100, "stop": plateau("j", "min", tol=0)}
    swept, alone = (
        all_restarts(random.key(0), kmeans.algorithm(6), x, alone=own, **options)[0] for own in (False, True)
    )
    torch.testing.assert_close((alone.params, alone.history), (swept.params, swept.history))
