"""The examples in docstrings, docs and notebooks run, and the manual leaves nothing out."""

import doctest
import importlib
import inspect
import json
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from functools import partial
from types import ModuleType

import pytest
from markdown_it import MarkdownIt

import fnunsup
from tests.helpers import ROOT
from tests.laws import test_laws
from tests.models import test_conventions as conventions

MODULES = ["fnunsup", *(module.name for module in pkgutil.walk_packages(fnunsup.__path__, "fnunsup."))]
MARKDOWN = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = MARKDOWN + NOTEBOOKS
FIGURES = ROOT / "docs/figures"
FROM_A_SCRIPT = {FIGURES / "beta_vae.png", FIGURES / "generative.png"}  # drawn by the scripts of those names
RUN_ELSEWHERE = ["first-jobs.md", "CONTRIBUTING.md"]  # by test_jobs.py, and by a test below


def blocks(page):
    """The (language, code) of each block of code."""
    if page.suffix == ".ipynb":
        cells = json.loads(page.read_text())["cells"]
        return [("python", "".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]
    tokens = MarkdownIt().parse(page.read_text())
    return [(token.info, token.content) for token in tokens if token.type in ("fence", "code_block")]


def examples(page):
    return "\n".join(code for language, code in blocks(page) if language == "python")


def links(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    return {(page.parent / target).resolve() for target in targets}


def pictures(page):
    return {target for target in links(page) if target.parent == FIGURES}


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    written = sum(len(re.findall(r"(?m)^ *>>> ", path.read_text())) for path in ROOT.glob("fnunsup/**/*.py"))
    assert sum(result.attempted for result in results) == written
    assert sum(result.failed for result in results) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name not in RUN_ELSEWHERE], ids=lambda page: page.name
)
def test_page_examples_run_and_draw_its_pictures(page, tmp_path):
    (tmp_path / "example.py").write_text(examples(page))
    env = os.environ | {"FNUNSUP_QUICK": "1", "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in pictures(page) - FROM_A_SCRIPT if not (tmp_path / path.name).exists()] == []


def test_each_picture_is_shown_by_a_page():
    assert set(FIGURES.iterdir()) == set().union(*map(pictures, MARKDOWN))


def test_no_example_escapes_under_another_label():
    found = [(page.name, language) for page in PAGES for language, _ in blocks(page)]
    assert [(name, language) for name, language in found if language not in ("python", "sh", "text")] == []


def test_the_method_in_contributing_passes_its_tests(tmp_path):
    (tmp_path / "example.py").write_text(examples(ROOT / "CONTRIBUTING.md"))
    names = runpy.run_path(tmp_path / "example.py")
    (case,), (test,) = names["CASES"], [value for name, value in names.items() if name.startswith("test_")]
    test_laws.test_laws(case, "cpu")
    test()


def test_the_method_in_contributing_keeps_the_conventions(monkeypatch):
    method = ModuleType("geometric_median")
    monkeypatch.setitem(sys.modules, method.__name__, method)
    exec(blocks(ROOT / "CONTRIBUTING.md")[0][1], vars(method))
    monkeypatch.setitem(conventions.OTHER_FITS, method, partial(method.fit, conventions.X))
    conventions.test_a_method_has_the_names_of_its_kind(method)
    conventions.test_arguments_have_the_usual_names_and_order(method)
    conventions.test_an_option_has_one_default_in_a_method(method)
    conventions.test_a_docstring_gives_every_argument_and_no_other(method)
    conventions.test_the_main_entry_point_has_an_example(method)
    conventions.test_fit_gives_the_params_of_the_module_and_the_same_ones_again(method)
    assert tuple(doctest.testmod(method)) == (0, 1)  # failed, attempted


def test_links_lead_somewhere():
    targets = set().union(*map(links, PAGES))
    assert targets
    assert [target for target in targets if not target.exists()] == []


def test_the_index_links_to_every_page():
    index = ROOT / "docs/index.md"
    assert {*ROOT.glob("docs/**/*.md"), *NOTEBOOKS} - {index} - links(index) == set()


def test_every_objective_is_listed():
    page = (ROOT / "docs/objectives.md").read_text()
    assert [name for name in fnunsup.objectives.__all__ if f"`{name}(" not in page] == []


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_a_notebook_is_stored_with_its_pictures_and_no_error(notebook):
    cells = [cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1)), "run `make figures`"
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"] == []
    drawing = [cell for cell in cells if re.search(r"fu\.plot\.\w+\(|plt\.subplots\(", "".join(cell["source"]))]
    assert drawing
    assert all(any("image/png" in output.get("data", {}) for output in cell["outputs"]) for cell in drawing)


def exported(module):
    for name in getattr(module, "__all__", []):
        yield f"{module.__name__}.{name}"
        if inspect.ismodule(value := getattr(module, name)):
            yield from exported(value)


@pytest.mark.slow
def test_the_site_has_every_notebook_and_public_name_and_needs_no_network(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    assert all(".png" in (tmp_path / "notebooks" / f"{notebook.stem}.html").read_text() for notebook in NOTEBOOKS)
    site = "".join(page.read_text() for page in tmp_path.glob("**/*.html"))
    anchors = set(re.findall(r'id="(fnunsup[\w.]*)"', site))
    assert [name for name in exported(fnunsup) if not {name, f"{name}.{name.split('.')[-1]}"} & anchors] == []
    assert re.findall(r'<(?:script|link|img)[^>]*="(?:https?:)?//[^>]*', site) == []
