"""A compiled sweep on two one-thread ranks against one, and the bytes that ranks send when they share batches.

The ranks are processes on this machine, which meet through a file and talk on loopback. A time is that of a
whole warm call, with its start and the exchange of results, as the median of turns that alternate.
"""

import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import harness
from sweep import CASES, load
from trainers import vae


def start(rank: int, ranks: int, folder: str, options: dict):
    import torch
    import torch.distributed as dist

    import fnunsup as fu

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/compiled"}
    torch.set_num_threads(1)
    data = {name: load(CASES[name]) for name in ("medium", "large")}

    def sweep():
        fu.sweep(partial(vae.algorithm, CASES["medium"]), data["medium"], batch_size=64, progress=False, **options)

    def bytes_sent(steps):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            settings = {"steps": steps, "batch_size": 128, "distribute": "batches", "progress": False}
            fu.fit(fu.random.key(0), vae.algorithm(CASES["large"]), data["large"], **settings)
        return sum(call.args[0].nbytes for call in spy.call_args_list)

    jobs = {
        "join": lambda: dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks),
        "sweep": sweep,
        "bytes": lambda: bytes_sent(3) - bytes_sent(2),
    }
    return lambda job: jobs[job]()


def main() -> None:
    parser = harness.make_parser(__doc__, "ranks", quick="a few eager steps", device=None)
    args = parser.parse_args()
    options = {"seeds": 4, "steps": 5} if args.quick else {"seeds": 32, "steps": 1500, "compile": True}

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        ranks = {"alone": (0, 1), "rank 0": (0, 2), "rank 1": (1, 2)}
        with harness.workers({name: partial(start, *own, folder, options) for name, own in ranks.items()}) as call:

            def on_both(job):
                return max(threads.map(lambda name: call(name, job), ["rank 0", "rank 1"]))

            on_both("join")
            _, *turns = [(call("alone", "sweep").seconds, on_both("sweep").seconds) for _ in range(8)]
            sent = on_both("bytes").result
    one, two = map(statistics.median, zip(*turns, strict=True))
    print(f"one rank {one:.1f} s, two ranks {two:.1f} s: {one / two:.2f}×")
    print(f"sharing batches, a step of the 784-256-16 VAE sums {sent:,} bytes over the ranks")
    harness.write_metrics(args.out, {"one_s": one, "two_s": two, "speedup": one / two, "bytes_per_step": sent})


if __name__ == "__main__":
    main()
