"""Check and time fnunsup on a GPU in under nine minutes, from a checkout, with nothing to install.

The parts are the contenders of three benchmarks, and then the device tests. Each runs in a process of its own and
under its own time limit, to which it adds the time that earlier parts left. So a part that fails or hangs costs no
other its result. A part's log is written as it runs, and metrics.json after each part.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import harness

ROOT = Path(__file__).resolve().parents[2]
# Each part's share of the time. The first contender of a benchmark is the one that the others are compared with.
PARTS = {
    "vae/loop": 20,
    "vae/jax": 40,
    "vae/default": 30,
    "vae/compiled": 60,
    "kmeans/torch": 15,
    "kmeans/default": 25,
    "resnet/loop": 25,
    "resnet/default": 35,
    "resnet/compiled": 80,
    "tests": 200,
}
GRACE = 5  # seconds, in which an interrupted pytest prints its failures


def command(part: str, args: argparse.Namespace) -> list[str]:
    if part != "tests":
        return [str(Path(__file__).with_name("gpu_works.py")), part, args.device, *(["--quick"] if args.quick else [])]
    tests = ["-m", "pytest", "-v", "--tb=short", "--device", args.device, "tests/devices", "tests/laws"]
    if args.quick:
        return [*tests, "-k", "test_keys_give_the_same_bits"]
    workers = min(14, len(os.sched_getaffinity(0)))
    return [*tests, "-n", str(workers), "--dist", "worksteal"] if importlib.util.find_spec("xdist") else tests


def run(arguments: list[str], log: Path, seconds: float, **variables: str) -> str:
    """Run Python for at most `seconds`, and say how it ended. Nothing that it started outlives it."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": path, **variables}, "start_new_session": True}
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, "-u", *arguments], stdout=file, stderr=file, **options)
    try:
        return "failed" if process.wait(max(0, seconds - GRACE)) else "finished"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def results(part: str, log: str, earlier: dict[str, float]) -> dict[str, float]:
    """What the log holds so far: the counts of tests, or a contender's last line of JSON and its speed-ups."""
    if part == "tests":
        outcomes = re.findall(r"(?m)(?:\] |::.* )(PASSED|FAILED|ERROR|SKIPPED)\b", log)
        return {name: outcomes.count(name.upper()) for name in ("passed", "failed", "error", "skipped")}
    own = json.loads(["{}", *re.findall(r'(?m)^\{"first_call_s".*\}$', log)][-1])
    for peer in "loop", "jax", "torch":
        if "ms_per_step" in own and (theirs := earlier.get(f"{part.split('/')[0]}/{peer}/ms_per_step")):
            own[f"against_{peer}"] = theirs / own["ms_per_step"]
    return own


def main() -> None:
    parser = harness.make_parser(__doc__, "gpu", quick="tiny cases and one test", device="cuda")
    parser.add_argument("--only", nargs="+", default=[""], help=f"the parts whose names start so, of {list(PARTS)}")
    parser.add_argument("--seconds", type=float, default=sum(PARTS.values()), help="for all parts together")
    args = parser.parse_args()
    if not (parts := {part: share for part, share in PARTS.items() if part.startswith(tuple(args.only))}):
        parser.error(f"--only matches none of: {', '.join(PARTS)}")
    if not importlib.util.find_spec("jax") and parts.pop("vae/jax", None):
        print("JAX is not installed, so vae/jax is left out")
    args.out.mkdir(parents=True, exist_ok=True)

    metrics, unfinished, deadline = {}, [], time.monotonic()
    for part, share in parts.items():
        log, start = args.out / f"{part.replace('/', '-')}.log", time.monotonic()
        deadline += args.seconds * share / sum(parts.values())
        status = run(command(part, args), log, deadline - start, **{"OMP_NUM_THREADS": "1"} if part == "tests" else {})
        own = results(part, log.read_text(errors="replace"), metrics) | {"seconds": time.monotonic() - start}
        print(f"{part:17}{status:13}", *(f"{name}={value:.5g}" for name, value in own.items()), flush=True)
        metrics |= {f"{part}/{name}": value for name, value in (own | {"finished": status == "finished"}).items()}
        harness.write_metrics(args.out, metrics)
        if status != "finished":
            unfinished.append(part)
            print(*log.read_text(errors="replace").splitlines()[-10:], f"The whole log is {log}", sep="\n", flush=True)
    if unfinished:
        raise SystemExit(f"these parts did not finish: {', '.join(unfinished)}")


if __name__ == "__main__":
    main()
