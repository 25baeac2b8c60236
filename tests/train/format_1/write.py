"""Make files.tar.xz with the last release that wrote format 1. In the root of the repository:

mkdir /tmp/format-1 && git archive 73641c3 fnunsup | tar -x -C /tmp/format-1
PYTHONPATH=/tmp/format-1 python tests/train/format_1/write.py
"""

import contextlib
import tarfile
import tempfile
from pathlib import Path

import methods
import safetensors.torch

import fnunsup as fu
from fnunsup.train.storage import files


def write_results(path, results):
    safetensors.torch.save_file({f"/{key}": x.contiguous().clone() for key, x in fu.tree.paths(results).items()}, path)


def write(root):
    for name, method in methods.TRAINED.items():
        folder, start = root / name, method.start()
        runs = methods.sweep(name, params=start, checkpoint=folder / "finished")
        with contextlib.suppress(methods.Stopped):
            methods.sweep(name, params=start, checkpoint=folder / "unfinished", steps=8, stop_at=4)
        for kind, value in {"params": runs[0].params, "run": runs[0], "runs": runs}.items():
            fu.save(folder / kind, value)
        write_results(folder / "results", method.use(runs[0].params))
    for name, method in methods.FITTED.items():
        fu.save(root / name / "params", params := method.fit())
        write_results(root / name / "results", method.use(params))
    for name in methods.LONG:
        start = fu.load(root / name / "params")
        fu.save(root / name / "long runs", methods.long_sweep(name, start, checkpoint=root / name / "long finished"))
        with contextlib.suppress(methods.Stopped):
            methods.long_sweep(name, start, checkpoint=root / name / "long unfinished", stop_at=1003)


if __name__ == "__main__":
    assert files.FORMAT_VERSION == 1, __doc__
    with tempfile.TemporaryDirectory() as made, contextlib.chdir(made):
        write(Path())
        with tarfile.open(Path(__file__).with_name("files.tar.xz"), "w:xz") as archive:
            for path in sorted(Path().rglob("*")):
                if path.is_file() and path.name != "lock":
                    archive.add(path)
