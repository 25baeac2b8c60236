import json
import runpy
import sys

import pytest

from tests.helpers import ROOT

SCRIPTS = sorted(path.name for path in (ROOT / "scripts").glob("[a-z]*.py"))


@pytest.fixture
def run_here(monkeypatch, tmp_path):
    """In this process, which is where the simulated device is."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend((ROOT / "scripts" / name).parent)
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(tmp_path), *arguments])
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")
        return json.loads((tmp_path / "metrics.json").read_text())

    return run


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_script_uses_the_option(name):
    assert "args.device" in (ROOT / "scripts" / name).read_text()


def test_a_device_that_is_not_there_is_refused_before_any_training(run_here, capsys):
    with pytest.raises(SystemExit):
        run_here("beta_vae.py", "--device", "cuda:99")
    assert "cuda:99 cannot be used here" in capsys.readouterr().err


@pytest.mark.slow
def test_a_second_device_gives_the_results_of_the_cpu(run_here, second_device):
    there = run_here("beta_vae.py", "--device", str(second_device))
    assert there == pytest.approx(run_here("beta_vae.py"), rel=1e-2)
