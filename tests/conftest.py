import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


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
