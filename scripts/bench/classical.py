"""Time the classical methods beside the usual tools: default calls, the same starts and iteration counts.

Each contender has a process of its own. A time is the median over the turns, after a first call at a
tenth of the rows. Growth is the time at all rows over the time at that tenth.
"""

import importlib
import math
import pkgutil
import statistics
from functools import partial

import harness
import works

WORKS = {
    work.name: work
    for module in pkgutil.iter_modules(works.__path__)
    for work in importlib.import_module(f"works.{module.name}").WORKS
}


def measure(work: works.Work, rows: int, turns: int, warm_up: int) -> dict[str, dict[str, float]]:
    small, full = work.load(rows // 10), work.load(rows)
    contenders = {name: partial(both_sizes, make, small, full) for name, make in work.contenders.items()}
    with harness.workers(contenders) as call:
        tenths = {name: [call(name, "small") for _ in range(warm_up + 1)][-1] for name in contenders}
        timings = [{name: call(name, "full") for name in contenders} for _ in range(turns)]
    results = {}
    for name in contenders:
        seconds, last = statistics.median(turn[name].seconds for turn in timings), timings[-1][name]
        results[name] = {
            "seconds": seconds,
            "growth": seconds / tenths[name].seconds,
            "peak_mb": last.peak_mb,
            "objective": float(work.score(full, last.result) if work.score else last.result),
        }
    return results


def both_sizes(make, small, full):
    functions = {"small": make(small), "full": make(full)}
    return lambda size: functions[size]()


def main() -> None:
    parser = harness.make_parser(__doc__, "classical", quick="a tenth of the rows and one turn", device=None)
    parser.add_argument("--works", nargs="+", choices=list(WORKS), default=list(WORKS))
    parser.add_argument("--turns", type=int, default=3, help="timings of each contender")
    args = parser.parse_args()
    harness.use_best_blas_kernels()

    metrics, disagree = {}, []
    for work in map(WORKS.get, args.works):
        results = measure(work, work.rows // 10, 1, 0) if args.quick else measure(work, work.rows, args.turns, 1)
        ours = results["fnunsup"]
        print(f"\n{work.name:24}{'seconds':>9}{'× ours':>8}{'growth':>8}{'peak MB':>9}  objective")
        for name, own in results.items():
            own["against_ours"] = own["seconds"] / ours["seconds"]
            print(
                f"{name:24}{own['seconds']:9.3f}{own['against_ours']:8.2f}{own['growth']:8.1f}"
                f"{own['peak_mb']:9.0f}  {own['objective']:.8g}",
                flush=True,
            )
            metrics.update({f"{work.name}/{name}/{key}": value for key, value in own.items()})
            if not math.isclose(own["objective"], ours["objective"], rel_tol=work.tolerance):
                disagree.append(f"{name} on {work.name}")
    harness.write_metrics(args.out, metrics)
    if disagree:
        raise SystemExit(f"the objective differs from ours for: {', '.join(disagree)}")


if __name__ == "__main__":
    main()
