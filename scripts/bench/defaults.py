"""Time every public fit, transform, metric and probe at its defaults, on iris and on larger inputs, beside a peer.

A peer runs at its own defaults, but k-means, the GMM and the HMM get as many restarts as ours. A time is the least of
the calls that fit in a fifth of a second, after a first call on iris. The ratio is our time over the peer's, and the
closing table has the worst first. The calls are listed in calls.py. Peers stay on the CPU, whatever the device.
"""

import fnmatch
import gc
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
import torch
from calls import CASES, SHAPES, Case, Input

import fnunsup as fu

HEADER = f"{'call':29}{'input':8}{'ours, ms':>10}{'peer, ms':>10}{'ratio':>7}  quality: ours, peer"


def timed(call: Callable[[], Any], clock: Callable[[], float], seconds: float) -> tuple[float, Any]:
    """The least time of the calls that start within `seconds`, and the first result."""
    time.sleep(seconds / 4)  # the other side's threads spin for a while after their work
    np.random.seed(0)  # scikit-learn's default generator
    times, results = [], []
    while not times or (sum(times) < seconds and len(times) < 20):
        start = clock()
        results.append(call())
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(clock() - start)
        del results[1:]
    return min(times), results[0]


def measure(case: Case, inputs: dict[str, Input], fitted: dict, timer: Callable, warm_up: bool) -> dict[str, float]:
    """One row. `inputs` has the input of each side, and `fitted` the results on it, by case and side."""
    row = {}
    for side in ("ours", "peer") if case.peer else ("ours",):
        data = inputs[side]
        if case.after and (case.after, side) not in fitted:
            fitted[case.after, side] = getattr(next(each for each in CASES if each.name == case.after), side)(data)
        call = partial(getattr(case, side), data, *([fitted[case.after, side]] if case.after else []))
        try:
            if warm_up:
                call()
            seconds, fitted[case.name, side] = timer(call)
        except ModuleNotFoundError as error:
            if error.name != "hmmlearn":  # which only the `bench` extra installs
                raise
            continue
        row[f"{side}_ms"] = 1000 * seconds
        if case.quality:
            score = getattr(case.quality, side) or case.quality.ours
            result = fu.tree.map(lambda x: x.cpu() if torch.is_tensor(x) else x, fitted[case.name, side])
            row[f"{side}_quality"] = float(score(inputs["peer"], result))
    return row | ({"ratio": row["ours_ms"] / row["peer_ms"]} if "peer_ms" in row else {})


def line(case: Case, name: str, row: dict[str, float]) -> str:
    peer = f"{row['peer_ms']:10.2f}{row['ratio']:7.2f}" if "ratio" in row else " " * 17
    values = ", ".join(f"{value:.6g}" for key, value in row.items() if key.endswith("_quality"))
    return f"{case.name:29}{name:8}{row['ours_ms']:10.2f}{peer}  {values and f'{case.quality.name} {values}'}".rstrip()


def main() -> None:
    parser = harness.make_parser(__doc__, "defaults", quick="one cold call of each, on iris")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the calls whose names start so, such as kmeans or *.fit"
    )
    parser.add_argument("--inputs", nargs="+", choices=["iris", *SHAPES], help=f"(rows, features, k): {SHAPES}")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    args = parser.parse_args()
    cases = [case for case in CASES if any(fnmatch.fnmatch(case.name, f"{start}*") for start in args.only)]
    if not cases:
        parser.error(f"--only matches none of: {', '.join(case.name for case in CASES)}")
    clock = time.process_time if args.cpu_time else time.perf_counter
    timer = partial(timed, clock=clock, seconds=0 if args.quick else 0.2)
    warnings.simplefilter("ignore")  # the quality shows what a warning about convergence would say
    gc.freeze()  # or a collection of the libraries' objects lands in some call's time

    rows, metrics, warm = [], {}, set()
    print(HEADER)
    for name in args.inputs or (["iris"] if args.quick else ["iris", *SHAPES]):
        data, fitted = Input(name), {}
        inputs = {"ours": data if args.device == "cpu" else data.to(args.device), "peer": data}
        for case in (case for case in cases if name in ("iris", *case.inputs.split())):
            row = measure(case, inputs, fitted, timer, warm_up=not args.quick and case.name not in warm)
            warm.add(case.name)
            rows.append((case, name, row))
            print(line(*rows[-1]), flush=True)
            metrics |= {f"{case.name}/{name}/{key}": value for key, value in row.items()}
            harness.write_metrics(args.out, metrics)
    rows.sort(key=lambda each: (each[2].get("ratio", -math.inf), each[2]["ours_ms"]), reverse=True)
    print("\nWorst first", HEADER, *(line(*each) for each in rows), sep="\n")


if __name__ == "__main__":
    main()
