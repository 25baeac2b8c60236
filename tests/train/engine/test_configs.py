"""Settings as lists, and `steps` and `batch_size` by config."""

import pytest

import fnunsup as fu
from tests.helpers import assert_close, mean_finder, normal

X = normal(0, 40, 2)
POINTS = [{"lr": 0.1, "noise": 0.0}, {"noise": 0.5, "lr": 0.2}, {"lr": 0.3, "noise": 0.0}]


def sweep(make=mean_finder, **options):
    return fu.sweep(make, X, **{"seeds": 2, "steps": 4, "batch_size": 8, "progress": False, **options})


def alone(seed, steps=4, batch_size=8, **setting):
    return fu.fit(fu.random.key(seed), mean_finder(**setting), X, steps=steps, batch_size=batch_size, progress=False)


@pytest.mark.parametrize("lists", [{"grid": POINTS}, {"static": POINTS}, {"grid": POINTS, "static": ["noise"]}])
def test_a_list_gives_just_its_settings(lists):
    runs = sweep(**lists)
    assert [run.config for run in runs] == [point | {"seed": seed} for point in POINTS for seed in (0, 1)]
    assert_close([run.history for run in runs], [alone(**run.config).history for run in runs])
    assert runs.summary("loss")[["lr", "noise"]].to_dict("records") == POINTS


def test_steps_and_batch_size_differ_by_config(tmp_path):
    grid = [{"lr": 0.1, "steps": 3, "batch_size": 8}, {"lr": 0.1, "steps": 5, "batch_size": 8}]
    grid.append({"lr": 0.2, "steps": 3, "batch_size": 40})
    lengths = {"steps": lambda config: config["steps"], "batch_size": lambda config: config["batch_size"]}
    runs = sweep(grid=grid, checkpoint=tmp_path, **lengths)
    assert_close([run.history for run in runs], [alone(**run.config).history for run in runs])
    assert [(run.status, run.record["steps"]) for run in fu.load(tmp_path)] == [
        ("finished", run.config["steps"]) for run in runs
    ]


def test_one_name_may_round_alike_if_another_tells_the_settings_apart():
    assert len(sweep(grid=[{"lr": 0.1, "noise": 0.0}, {"lr": 0.1 + 1e-12, "noise": 0.5}])) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": [{"lr": 0.1}, {"lr": 0.2, "noise": 0}]}, r"`grid\[1\]` has the names \['lr', 'noise'\]"),
        ({"grid": []}, "`grid` is an empty list"),
        ({"grid": [0.1, 0.2]}, "or a list of dicts"),
        ({"static": [*POINTS, POINTS[1]]}, "repeats the setting .* at 1 and 3"),
        ({"grid": [{"lr": 0.1}, {"lr": 0.1 + 1e-12}]}, "equal in torch.float32"),
        ({"grid": POINTS, "static": ["width"]}, r"`static` lists the names \['width'\]"),
        ({"grid": [{"seed": 1}]}, "'seed' cannot be a name"),
        ({"grid": {"steps": [1, 2]}}, r"steps=lambda config: config\['steps'\]"),
        ({"steps": lambda config: config["seed"]}, "`steps` must be"),
    ],
)
def test_a_bad_list_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**options)
