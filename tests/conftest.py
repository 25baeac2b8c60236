import getpass
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from fnunsup.train.backends import compilation, hints
from tests.devices import simulation

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")  # nothing leaves the machine
# Not the user's own cache of compiled steps. Importing parts of torch sets the variable to a default, which means that.
if Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")).name.startswith("torchinductor_"):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/fnunsup-tests-{getpass.getuser()}"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the laws suite and tests/devices run, such as cuda")


def pytest_configure(config):
    name = config.getoption("device")
    try:
        torch.ones((), device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise pytest.UsageError(f"--device {name} cannot be used here: {error}") from error


@pytest.fixture(scope="session")
def device(pytestconfig):
    return torch.empty(0, device=pytestconfig.getoption("device")).device  # with its index, as tensors report it


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    return device


@pytest.fixture
def second_device(device):
    """That of `--device`, or else a simulated one."""
    if device.type == "cpu":
        with simulation.SimulatedDevice():
            yield simulation.DEVICE
    else:
        yield device


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


def _folder(path, remedy):
    if path and Path(path).is_dir():
        return Path(path)
    (pytest.fail if os.environ.get("CI") else pytest.skip)(remedy)


@pytest.fixture(scope="session")
def real_data():
    return _folder(os.environ.get("FNUNSUP_DATA"), "set FNUNSUP_DATA to the folder of real data sets")


@pytest.fixture(scope="session")
def fashion_folder():
    return _folder("/usr/share/datasets/fashion-mnist", "install Debian's dataset-fashion-mnist")


@pytest.fixture
def uncompiled(monkeypatch):
    """`compile=True` runs the traced graph as it is, which is quick and takes no compiler."""
    monkeypatch.setattr(compilation, "_programs", {})
    monkeypatch.setattr(compilation, "_compile", lambda graph, *_, **__: graph)
    monkeypatch.setattr(compilation, "has_compiler", lambda: True)
    hints.say_once.cache_clear()
