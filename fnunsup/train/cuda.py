"""Record a step as a CUDA graph, so that one launch replays all its kernels."""

from collections.abc import Callable
from typing import TypeVar

import torch

from fnunsup.train.compilation import say_once

T = TypeVar("T")


def capture(fn: Callable[[], T]) -> Callable[[], T]:
    """A function that runs the kernels of `fn` again, on the same memory, and so gives the same tensors.

    If `fn` waits for the host, as most of `torch.linalg` does, that is `fn` itself.
    """
    side, before = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        fn()  # libraries set themselves up and tune their kernels in the first call
        torch.cuda.set_sync_debug_mode("error")  # a wait during the capture itself would spoil the stream
        try:
            fn()
        except RuntimeError:
            say_once("this step waits for the host, so it cannot be replayed as a CUDA graph")
            return fn
        finally:
            torch.cuda.set_sync_debug_mode(before)
            side.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = fn()

    def replay() -> T:
        graph.replay()
        return results

    return replay
