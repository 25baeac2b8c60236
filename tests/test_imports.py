import subprocess
import sys

import torch

import fnunsup as fu


def test_parts_are_imported_when_needed_and_none_loads_a_heavy_library(tmp_path):
    fu.save(tmp_path / "params", fu.models.kmeans.Params(torch.ones(2, 2)))
    program = """
import sys, fnunsup as fu
print("fnunsup.models" in sys.modules, type(fu.load(sys.argv[1])) is fu.models.kmeans.Params, hasattr(fu, "nothing"))
from fnunsup import *
print({"pandas", "scipy", "sklearn", "matplotlib", "pooch"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "params"], capture_output=True, text=True)
    assert done.stdout == "False True False\nset()\n", done.stderr
