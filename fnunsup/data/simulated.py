"""A simulated fleet of pumps, for what a test rig cannot show: slow faults and changes of regime."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from fnunsup import _checks, random
from fnunsup.random import Key

if TYPE_CHECKING:
    from pandas import DataFrame

_SENSORS = ("vibration", "temperature", "pressure", "flow", "current")
_ROWS_A_DAY, _DAYS_A_FAULT = 144, 4
_LOW_LOAD = np.array([2.0, 55.0, 3.0, 40.0, 12.0])
_NOISE = np.array([0.1, 0.8, 0.06, 0.9, 0.25])
# The rest is in units of the noise.
_HIGH_LOAD = np.array([6.0, 8.0, 10.0, 14.0, 12.0])
_SURGE = np.array([9.0, 0.0, 7.0, 0.0, 9.0])
_AT_FAILURE = {"bearing": [8, 5, 0, 0, 2], "blockage": [2, 1, 6, -7, -2], "leak": [0, 0, -7, -4, 3]}


def fleet(key: Key, *, machines: int = 6, days: int = 28, faults: int = 2) -> "DataFrame":
    """Simulated pumps, logged every 10 minutes: `time`, `machine`, `regime`, five sensors, `fault` and `kind`.

    Each machine has its own offsets and correlated noise. It changes between "low" and "high" load every 6 to 18
    hours, with a surge that dies away within an hour. The first half of the days is free of faults. In the second,
    each machine has `faults` of them, which grow linearly for 12 to 24 hours until it fails and is repaired.
    `fault` is 1 from the start of that growth, when nothing shows yet, to the failure.
    """
    import pandas

    machines, days = _checks.count("machines", machines), _checks.count("days", days)
    if days < _DAYS_A_FAULT * _checks.count("faults", faults, 0):
        raise ValueError(f"{faults} `faults` for each machine need {_DAYS_A_FAULT * faults} `days`, not {days}")
    keys = random.split(key.cpu() if isinstance(key, torch.Tensor) else key, machines)
    return pandas.concat(
        [_machine(own, i, days * _ROWS_A_DAY, faults) for i, own in enumerate(keys)], ignore_index=True
    )


def _machine(key: Key, number: int, rows: int, faults: int) -> "DataFrame":
    import pandas
    from scipy.signal import lfilter

    shift_key, noise_key, offset_key, fault_key = random.split(key, 4)
    shifts = random.randint(shift_key, rows // 36 + 1, 36, 109).cumsum(0).numpy()
    high = np.searchsorted(shifts, np.arange(rows), side="right") % 2
    surge = lfilter([1], [1, -0.55], np.abs(np.diff(high, prepend=0)))
    draws = random.normal(noise_key, (rows, len(_SENSORS) + 1), dtype=torch.float64).numpy()
    noise = lfilter([0.75**0.5], [1, -0.5], 0.8 * draws[:, 1:] + 0.6 * draws[:, :1], axis=0)
    x = noise + 2 * random.normal(offset_key, len(_SENSORS)).numpy() + np.outer(high, _HIGH_LOAD)
    x += np.outer(surge, _SURGE)

    kind = np.full(rows, "none", object)
    for i, (size, place) in enumerate(random.uniform(fault_key, (faults, 2)).tolist() if faults else []):
        slot, length = rows // 2 // faults, int(_ROWS_A_DAY * (1 + size) / 2)
        start = rows // 2 + i * slot + 1 + int(place * (slot - length - 1))
        name = list(_AT_FAILURE)[(number * faults + i) % len(_AT_FAILURE)]
        x[start : start + length] += np.outer(np.arange(1, length + 1) / length, _AT_FAILURE[name])
        kind[start : start + length] = name
    return pandas.DataFrame(
        {
            "time": pandas.date_range("2024-01-01", periods=rows, freq="10min"),
            "machine": f"pump {number + 1}",
            "regime": np.where(high, "high", "low"),
            **dict(zip(_SENSORS, (_LOW_LOAD + _NOISE * x).T, strict=True)),
            "fault": (kind != "none").astype(np.int64),
            "kind": kind.astype(str),
        }
    )
