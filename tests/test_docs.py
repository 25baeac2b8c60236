"""The examples in docstrings and under docs/ run."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys

import pytest

import fnunsup
from tests.helpers import ROOT

MODULES = [module.name for module in pkgutil.walk_packages(fnunsup.__path__, "fnunsup.")]


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(p)], ids=lambda p: p.name
)
def test_page_examples(page, tmp_path):
    (tmp_path / "example.py").write_text(examples(page))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_importing_loads_no_heavy_library():
    program = "import sys, fnunsup; print({'pandas', 'scipy', 'sklearn', 'matplotlib'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
