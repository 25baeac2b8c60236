"""Run a function in real processes on loopback, with the environment that torchrun gives them."""

import contextlib
import os
import socket
import subprocess
import sys

import torch.distributed as dist

from tests.helpers import ROOT


@contextlib.contextmanager
def job(ranks, *arguments):
    """Give the processes of `python *arguments`. Unlike torchrun's, the store listens on loopback alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(ranks),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def calling(function, *arguments):
    """The arguments of `job` that call a test module's `function` with text arguments."""
    program = f"import sys, {function.__module__} as module; module.{function.__name__}(*sys.argv[1:])"
    return "-c", program, *arguments


def finish(ranks, function, *arguments):
    with job(ranks, *calling(function, *arguments)) as processes:
        for process in processes:
            output = process.communicate(timeout=600)[0]
            assert process.returncode == 0, output
