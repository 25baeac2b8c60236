"""SciPy's L-BFGS for a function of one tensor, on any device."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup.train.backends import cpu, turns
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.progress import Progress


def minimum(loss_and_slope: Callable[[Tensor], tuple[float, Tensor]], start: Tensor, steps: int, tol: float) -> Tensor:
    """Where at most `steps` steps lead. They end when one lowers the loss by no more than `tol`·max(|loss|, 1)."""
    from scipy.optimize import minimize

    def as_tensor(vector: np.ndarray) -> Tensor:
        return torch.from_numpy(vector).to(start, copy=True).view(start.shape)

    def as_vector(values: Tensor) -> np.ndarray:
        return values.double().numpy(force=True).ravel()

    lowest, best, best_slope = math.inf, as_vector(start), np.zeros(start.numel())

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal lowest, best, best_slope
        loss, slope = loss_and_slope(as_tensor(vector))
        if -math.inf < loss <= lowest:
            lowest, best, best_slope = loss, vector.copy(), as_vector(slope)
            return lowest, best_slope
        # At an overflow or a NaN the line search would give up. Shown a mild rise, it takes a shorter step.
        rise = lowest + 4 * abs(best_slope @ (vector - best))
        return (loss, as_vector(slope)) if -math.inf < loss < rise else (rise, -best_slope)

    cpu.keep_freed_memory()
    bar, options = Progress(1, Options(steps=steps, progress="delayed")), {"maxiter": steps, "ftol": tol, "gtol": 0}
    with contextlib.closing(bar), np.errstate(all="ignore"), turns.exclusive(), _scipy_blas().limit(limits=1):
        minimize(objective, best, jac=True, method="L-BFGS-B", options=options, callback=lambda _: bar.add(1))
        bar.complete()
    return as_tensor(best)


@functools.cache
def _scipy_blas() -> Any:
    """Its threads would spin between the steps, on the cores that torch needs."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(prefix="libscipy_openblas")
