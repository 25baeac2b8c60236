"""What training needs on a GPU: kernels that repeat in full float32, and one launch for all those of a step."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils import deterministic

from fnunsup.train.backends import turns

T = TypeVar("T")


@contextlib.contextmanager
def exact_kernels() -> Iterator[None]:
    """By default cuDNN rounds a convolution's inputs to 10 bits, and many kernels add up in whatever order."""
    cudnn: Any = torch.backends.cudnn
    with turns.exclusive(), contextlib.ExitStack() as stack:
        strict = torch.are_deterministic_algorithms_enabled()
        lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, strict, warn_only=lenient)
        torch.use_deterministic_algorithms(True, warn_only=lenient or not strict)
        stack.enter_context(turns.setting(cudnn, "benchmark", False))
        stack.enter_context(turns.setting(deterministic, "fill_uninitialized_memory", False))
        # `allow_tf32` overwrites these two, and `cudnn.flags` raises unless all three agree.
        for operation in cudnn.conv, cudnn.rnn:
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        with contextlib.suppress(RuntimeError):  # the user's own settings disagree
            stack.enter_context(turns.setting(cudnn, "allow_tf32", False))
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield


def capture(fn: Callable[[], T]) -> Callable[[], T] | None:
    """A function that runs the kernels of `fn` again as a CUDA graph, on the same memory, and gives the same tensors.

    None if `fn` waits for the host, as most of `torch.linalg` does, or raises: a call without a graph will show that.
    """
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    # MAGMA, which some batched factorisations would use, goes through the host without torch's knowing.
    with torch.cuda.stream(side), _switched(torch.backends.cuda.preferred_linalg_library, "cusolver"):
        try:
            fn()  # libraries set themselves up and tune their kernels in the first call
            with _switched(torch.cuda.set_sync_debug_mode, "error", torch.cuda.get_sync_debug_mode):
                fn()  # a wait is better found here, since a capture that fails leaks memory
        except RuntimeError:
            return None
        finally:
            side.synchronize()
        graph = torch.cuda.CUDAGraph()
        try:
            # Other threads, such as a data loader's, may go on using the GPU.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                results = fn()
        except RuntimeError:
            # Until some capture has come to its end, torch's own generator would refuse to draw.
            with warnings.catch_warnings(action="ignore"), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
                pass
            return None

    def replay() -> T:
        graph.replay()
        return results

    return replay


@contextlib.contextmanager
def _switched(switch: Callable[..., Any], value: str, read: Callable[[], Any] | None = None) -> Iterator[None]:
    """`switch(value)` for a while. Without `read`, `switch()` gives the present value."""
    before = (read or switch)()
    with warnings.catch_warnings(action="ignore"):  # that the switch is experimental
        switch(value)
    try:
        yield
    finally:
        switch(before)
