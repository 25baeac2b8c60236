"""Running code in float64, whatever it closes over or casts to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Float64(TorchFunctionMode):
    """Each operation gets float64 copies of its float32 tensors, so a closed-over module is left as it is."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = Tensor.double if func is Tensor.float else func
        result = func(*_widened(args), **{name: _widened(x) for name, x in (kwargs or {}).items()})
        # A new tensor too, or a later write in place would go to a copy.
        return _widened(result) if isinstance(result, Tensor) else result


def _widened(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.double() if x.dtype == torch.float32 else x
    if type(x) in (list, tuple):
        return type(x)(map(_widened, x))
    return torch.float64 if x is torch.float32 else x
