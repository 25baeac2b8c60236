"""Peak memory of a call."""

import re
import subprocess
import sys
import tracemalloc

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def numpy_peak(fn):
    """The result of `fn()`, and the most bytes that NumPy and Python held for it at once."""
    tracemalloc.start()
    try:
        return fn(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def largest_tensor(fn):
    """The result of `fn()`, and the elements of the largest tensor that it made."""
    sizes = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.numel())
            return result

    with Watch():
        return fn(), max(sizes)


def process_peak(code):
    """The most resident bytes of a fresh process that imports `fu` and runs `code`, on Linux."""
    # Not getrusage, whose peak includes that of the parent before the fork.
    program = f"import fnunsup as fu\n{code}\nprint(open('/proc/self/status').read())"
    status = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
