"""Calls in several threads and forked children, as a program: `python -m tests.train.company SCENE FOLDER`.

It exits with an error unless each call gives the bits that it gives alone, and leaves the settings as they were.
"""

import contextlib
import itertools
import multiprocessing
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import fnunsup as fu
from fnunsup.data.arrays import fingerprint
from fnunsup.models import gmm, kmeans, pca, vae
from fnunsup.testing import check_algorithm, check_objective
from fnunsup.train.backends import compilation
from tests.helpers import blobs, mean_finder, normal

X = normal(0, 512, 96).sigmoid()  # large enough for oneDNN, and for kernels that use several threads
ROWS = blobs(600, 24, 4)[0]
MODULE = fu.nn.from_module(torch.nn.Sequential(torch.nn.Linear(96, 96), torch.nn.Dropout(0.1)), pretrained=True)
FORK = multiprocessing.get_context("fork")
SGD = fu.optim.sgd(0.1)
NUMBERS = itertools.count()


def bits(values):
    return [fingerprint(x) for x in fu.tree.leaves(values)]


def sweep(make, data=X, **options):
    runs = fu.sweep(make, data, **{"seeds": 2, "steps": 6, "every": 3, "batch_size": 400, **options})
    assert [run.record["compile"] for run in runs] == [options.get("compile", False)] * len(runs)
    return bits(runs.map(lambda run: (run.state, run.history, run.evals)))


def eager(**options):
    return sweep(lambda: vae.algorithm(vae.mlp(96, [64], 4), fu.optim.adam()), held_out=X, **options)


def saved():
    return eager(checkpoint=Path(sys.argv[2], f"{multiprocessing.current_process().pid}-{next(NUMBERS)}"))


def module():
    def loss(params, key, x):
        return (MODULE.apply(params, x, key) - x).square().sum(1), {}

    return sweep(lambda: fu.descend(loss, lambda key, x: MODULE.init(key), fu.optim.adam()))


def constructor_that_fits():
    def build():
        layer = torch.nn.Linear(96, 3)
        layer.weight.data = pca.fit(X, 3).components.float()
        return layer

    net = fu.nn.from_module(build)
    return sweep(lambda: fu.descend(lambda p, key, x: (net.apply(p, x).sum(1), {}), lambda key, x: net.init(key), SGD))


def classical():
    key = fu.random.key(0)
    return bits([kmeans.fit(key, ROWS, 4), gmm.fit(key, ROWS[:, :2], 2), pca.fit(X, 3)])


def compiled(noise=0.0):
    return sweep(lambda: mean_finder(noise=noise), compile=True)


def compiled_kmeans():
    """Its operator asks for fast products from the threads that take groups of runs."""
    return sweep(lambda: kmeans.algorithm(4), ROWS, compile=True, batch_size=None)


def checks():
    check_objective(lambda key, x: (x + fu.random.normal(key, x.shape)).square().sum(1), fu.random.key(1), X[:5, :3])
    check_algorithm(mean_finder(noise=1.0), X[:20, :3], steps=4)


def settings():
    with ThreadPoolExecutor(1) as new:
        threads_of_a_new_thread = new.submit(torch.get_num_threads).result()
    return (
        threads_of_a_new_thread,
        torch.get_num_threads(),
        torch.backends.mkldnn.matmul.fp32_precision,
        torch._C._get_float32_matmul_precision,
        torch.are_deterministic_algorithms_enabled(),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        torch.nn.Module.__call__,
        fu.random.bits,
    )


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


@contextlib.contextmanager
def meanwhile(call):
    """Another thread makes this call over and over. Gives the results."""
    done, results = threading.Event(), []

    def repeat():
        while not done.wait(0.001):
            results.append(call())

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield results
        finally:
            done.set()
        future.result()


def in_child(*calls):
    ours, theirs = FORK.Pipe()

    def main():
        assert settings() == USUAL
        theirs.send([call() for call in calls])

    child = FORK.Process(target=main, daemon=True)
    child.start()
    theirs.close()
    results = ours.recv()
    child.join()
    return results


def threads():
    calls = [eager, saved, module, constructor_that_fits, classical, compiled, compiled_kmeans, checks]
    first = together(*calls, *calls)  # before anything has been imported or cached
    assert first == 2 * [call() for call in calls]


def strangers():
    layer, key = torch.nn.Linear(96, 96), fu.random.key(1)

    def own_work():
        layer(torch.randn(64, 96)).sum().backward()
        np.random.rand(), random.random(), fu.random.normal(key, 3)
        return torch.get_float32_matmul_precision()

    calls = [eager, saved, module, classical, compiled, checks]
    alone = [call() for call in calls]
    with meanwhile(own_work) as seen:
        assert [call() for call in calls] == alone
    assert set(seen) == {"highest"}


def fork_after():
    calls = [eager, saved, classical, compiled, compiled_kmeans]
    alone = [call() for call in calls]
    assert in_child(*calls) == alone
    assert [call() for call in calls] == alone


def fork_during():
    calls = [eager, saved, compiled]
    with meanwhile(lambda: [call() for call in calls]) as results:
        children = [in_child(*calls) for _ in range(3) if not time.sleep(0.2)]

    def callback(config, step, metrics):
        if (config["seed"], step) == (0, 3):
            children.append(in_child(*calls))

    alone = [call() for call in calls]
    assert eager(callback=callback, checkpoint=Path(sys.argv[2], "forking")) == alone[0]
    assert [*children, *results] == [alone] * (4 + len(results))


def inductor():
    """With the real compiler: two threads compile, and so does a child that is forked meanwhile, and one after."""
    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(compiled), pool.submit(compiled_kmeans)]
        time.sleep(3)
        during = in_child(compiled)
    assert [future.result() for future in running] == [compiled(), compiled_kmeans()]
    assert during == [compiled()]
    assert in_child(compiled_kmeans, lambda: compiled(0.5)) == [compiled_kmeans(), compiled(0.5)]


if __name__ == "__main__":
    torch.set_num_threads(2)
    if sys.argv[1] != "inductor":
        compilation._compile = lambda graph, *_: graph  # traced graphs run as they are, which is quick
    USUAL = settings()
    globals()[sys.argv[1]]()
    assert settings() == USUAL
