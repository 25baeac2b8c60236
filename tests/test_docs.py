"""The examples in docstrings, docs and notebooks run."""

import doctest
import importlib
import json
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
    if page.suffix == ".ipynb":
        cells = json.loads(page.read_text())["cells"]
        return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("notebooks/*.ipynb"))]


def test_links_lead_somewhere():
    link = re.compile(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]+)?\)")
    targets = [page.parent / target for page in PAGES for target in link.findall(page.read_text())]
    assert targets
    assert [target for target in targets if not target.exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_page_examples(page, tmp_path):
    (tmp_path / "example.py").write_text(examples(page))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_importing_loads_no_heavy_library():
    program = "import sys, fnunsup; print({'pandas', 'scipy', 'sklearn', 'matplotlib'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
