"""The whole time of `make demo`, cold and warm, beside the same ablation in JAX; the import; and the trial step.

Cold is with an empty compiler cache, and warm is the same command again. JAX gets its persistent cache.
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

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--quick", action="store_true", help="only the import and the trial step")
parser.add_argument("--out", type=Path, default=Path("out/bench-startup"), help="folder for metrics.json and figures")
args = parser.parse_args()

with tempfile.TemporaryDirectory() as cache:
    environment = {
        **os.environ,
        "PYTHONDONTWRITEBYTECODE": "",  # an installed package has its bytecode
        "TORCHINDUCTOR_CACHE_DIR": f"{cache}/torch",
        "TMPDIR": cache,  # for the compiler's precompiled headers
        "JAX_COMPILATION_CACHE_DIR": f"{cache}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    programs = {"import_s": IMPORT, "trial_s": TRIAL}
    metrics = {name: statistics.median(float(python("-c", code)) for _ in range(5)) for name, code in programs.items()}
    demos = {"fnunsup": [HERE.parent / "beta_vae.py", "--out", args.out], "jax": [HERE / "trainers/vae_in_jax.py"]}
    for start in () if args.quick else ("cold", "warm"):
        for name, arguments in demos.items():
            began = time.perf_counter()
            print(python(*arguments))
            metrics[f"{name}/{start}_s"] = time.perf_counter() - began
for name, seconds in metrics.items():
    print(f"{name:16}{seconds:7.2f}")
harness.write_metrics(args.out, metrics)
