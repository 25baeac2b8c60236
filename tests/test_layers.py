"""Imports point one way: an objective knows no model, and the loop names none."""

import ast

import pytest

from tests.helpers import ROOT

LAYERS = [
    [
        "version",
        "_blockwise",
        "_cgroups",
        "_checks",
        "_collectives",
        "_columns",
        "_describe",
        "_distances",
        "_draws",
        "_dropped",
        "_masks",
        "_numerics",
        "_operators",
        "_patches",
        "_sizes",
        "random",
        "tree",
    ],
    ["objectives", "nn", "optim"],
    ["metrics", "stats", "data", "search"],
    ["train"],
    ["per_example", "callbacks"],
    ["models"],
    ["evaluate", "anomaly"],
    ["plot", "sklearn", "testing"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
PACKAGE = ROOT / "fnunsup"


@pytest.mark.parametrize(
    "part", sorted({path.stem for path in PACKAGE.glob("[!.]*")} - {"__init__", "__pycache__", "py"})
)
def test_a_part_imports_only_from_its_own_layer_and_those_before(part):
    imported = set()
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fnunsup"):
                imported |= {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[1] for alias in node.names if alias.name.startswith("fnunsup.")}
    assert {name for name in imported if LEVEL[name] > LEVEL[part]} == set()
