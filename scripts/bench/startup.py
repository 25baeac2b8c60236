"""The import; the start of a sweep, uncompiled and compiled; and `make demo`, beside the same ablation in JAX.

Each start is in a new process. A compiled one is the first ever, with an empty cache; or of a new shape after that; or
of a shape that is in the cache. The demo is cold, with an empty cache, and then warm. JAX gets its persistent cache.
Its script trains and evaluates the same 96 runs, but draws no figures.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

HERE = Path(__file__).parent
IMPORT = "import time, torch; start = time.perf_counter(); import fnunsup; print(time.perf_counter() - start)"
# The README's sweep for one step: the checks, the trial steps, the start of 96 runs and one evaluation.
TRIAL = """
import time, torch._dynamo, fnunsup as fu
from fnunsup.models import vae
x, grid = fu.data.digits().x, {"beta": [0.25, 1, 4], "lr": [1e-3, 3e-3]}
make = lambda beta, lr: vae.algorithm(vae.mlp(64, hidden=[128], latent=8), fu.optim.adam(lr), beta=beta)
start = time.perf_counter()
fu.sweep(make, x[:1500], held_out=x[1500:], seeds=16, grid=grid, steps=1, batch_size=64, progress=False)
print(time.perf_counter() - start)
"""
# Ten compiled steps of 32 seeds, with the compiler's import. The argument is the width of the hidden layer.
COMPILED = """
import sys, time, fnunsup as fu
from fnunsup.models import vae
x, model = fu.data.digits().x, vae.mlp(64, hidden=[int(sys.argv[1])], latent=8)
start = time.perf_counter()
make = lambda: vae.algorithm(model, fu.optim.adam(1e-3))
assert fu.sweep(make, x, seeds=32, steps=10, batch_size=64, compile=True, progress=False)[0].record["compile"]
print(time.perf_counter() - start)
"""

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--quick", action="store_true", help="only the import and the trial step")
parser.add_argument("--out", type=Path, default=Path("out/bench-startup"), help="folder for metrics.json and figures")
args = parser.parse_args()


def python(cache: Path, *arguments: object) -> str:
    cache.mkdir(exist_ok=True)
    environment = {
        "PYTHONDONTWRITEBYTECODE": "",  # an installed package has its bytecode
        "TORCHINDUCTOR_CACHE_DIR": f"{cache}/torch",
        "TMPDIR": str(cache),  # for the compiler's precompiled headers
        "JAX_COMPILATION_CACHE_DIR": f"{cache}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return subprocess.check_output([sys.executable, *map(str, arguments)], env=os.environ | environment, text=True)


with tempfile.TemporaryDirectory() as folder:
    cache = Path(folder, "starts")
    programs = {"import_s": [[IMPORT]] * 5, "trial_s": [[TRIAL]] * 5}
    if not args.quick:
        widths = {"first_ever_s": [128], "new_shape_s": [96, 160, 192], "same_shape_s": [128] * 3}
        programs |= {name: [[COMPILED, width] for width in own] for name, own in widths.items()}
    metrics = {
        name: statistics.median(float(python(cache, "-c", *arguments)) for arguments in calls)
        for name, calls in programs.items()
    }
    demos = {"fnunsup": [HERE.parent / "beta_vae.py", "--out", args.out], "jax": [HERE / "trainers/vae_in_jax.py"]}
    for start in () if args.quick else ("cold", "warm"):
        for name, arguments in demos.items():
            began = time.perf_counter()
            print(python(Path(folder, "demos"), *arguments))
            metrics[f"{name}/{start}_s"] = time.perf_counter() - began
for name, seconds in metrics.items():
    print(f"{name:16}{seconds:7.2f}")
harness.write_metrics(args.out, metrics)
