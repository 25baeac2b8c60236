"""Every algorithm is held to the laws of docs/protocol.md, by the check that users have for their own."""

import importlib
import pkgutil

import pytest

import fnunsup as fu
from fnunsup import tree
from fnunsup.data import as_tensors
from fnunsup.testing import check_algorithm
from fnunsup.train.backends import compilation
from tests.laws import cases

CASES = [
    case
    for module in pkgutil.iter_modules(cases.__path__)
    for case in importlib.import_module(f"{cases.__name__}.{module.name}").CASES
]
# A metric that is free of offsets must be free of units too, unless a setting of its case has units.
HAS_UNITS = {"likelihood"}  # its prior is on the scale of the data


def on(device, data):
    return tree.map(lambda x: x.to(device), as_tensors(data))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_laws(case, device):
    check_algorithm(
        case.make,
        on(device, case.data),
        grid=case.grid,
        batch_size=case.batch_size,
        rises=case.rises,
        falls=case.falls,
        offset_free=case.offset_free,
        unit_free=None if case.name in HAS_UNITS else case.offset_free,
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.compile], ids=lambda case: case.name)
def test_compiled_agrees_with_eager_and_repeats(case, device):
    check_algorithm(case.make, on(device, case.data), grid=case.grid, batch_size=case.batch_size, compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if not case.compile], ids=lambda case: case.name)
def test_inductor_lowers_the_others(case, monkeypatch):
    """It stops where Inductor has a loop or a kernel for every operation. Building them all would take ten minutes."""
    from torch._inductor.graph import GraphLowering

    class Lowered(BaseException):
        pass

    def stop(graph):
        raise Lowered

    monkeypatch.setattr(GraphLowering, "compile_to_module", stop)
    monkeypatch.setattr(compilation, "_programs", {})
    with pytest.raises(Lowered):
        fu.sweep(case.make, case.data, seeds=2, grid=case.grid, batch_size=case.batch_size, steps=1, compile=True)
