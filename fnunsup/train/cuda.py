"""What training needs on a GPU: kernels that repeat in full float32, and one launch for all those of a step."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch.utils import deterministic

T = TypeVar("T")


@contextlib.contextmanager
def exact_kernels() -> Iterator[None]:
    """By default cuDNN rounds a convolution's inputs to 10 bits, and many kernels add up in whatever order."""
    strict, lenient = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, strict, warn_only=lenient)
        torch.use_deterministic_algorithms(True, warn_only=lenient or not strict)
        for settings, name, value in (
            (torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
            (torch.backends.cudnn, "benchmark", False),
            (deterministic, "fill_uninitialized_memory", False),
        ):
            stack.callback(setattr, settings, name, getattr(settings, name))
            setattr(settings, name, value)
        yield


def capture(fn: Callable[[], T]) -> Callable[[], T] | None:
    """A function that runs the kernels of `fn` again as a CUDA graph, on the same memory, and gives the same tensors.

    None if `fn` waits for the host, as most of `torch.linalg` does.
    """
    side, before = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        fn()  # libraries set themselves up and tune their kernels in the first call
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")  # a wait during the capture itself would spoil the stream
        try:
            fn()
        except RuntimeError:
            return None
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
