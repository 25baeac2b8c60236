"""Example data: digits, Fashion-MNIST, and a simulated fleet of pumps with slow faults and changes of regime."""

import gzip
import math
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup.random import Key

if TYPE_CHECKING:
    from pandas import DataFrame

FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
# As published. They hold for downloads only: Debian's copies have other gzip headers.
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}

# The simulated pumps.
_SENSORS = ("vibration", "temperature", "pressure", "flow", "current")
_ROWS_A_DAY, _DAYS_A_FAULT = 144, 4
_LOW_LOAD = np.array([2.0, 55.0, 3.0, 40.0, 12.0])
_NOISE = np.array([0.1, 0.8, 0.06, 0.9, 0.25])
# The rest is in units of the noise.
_HIGH_LOAD = np.array([6.0, 8.0, 10.0, 14.0, 12.0])
_SURGE = np.array([9.0, 0.0, 7.0, 0.0, 9.0])
_AT_FAILURE = {"bearing": [8, 5, 0, 0, 2], "blockage": [2, 1, 6, -7, -2], "leak": [0, 0, -7, -4, 3]}


class Dataset(NamedTuple):
    x: Tensor
    y: Tensor


def digits() -> Dataset:
    """1,797 handwritten digits: `x` is [1797, 64], 8 × 8 pixels in [0, 1], and `y` is the digit.

    From Alpaydin and Kaynak's optical digits in the UCI repository, as bundled with scikit-learn.
    """
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return Dataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))


def fashion_mnist(
    folder: str | os.PathLike | None = None, *, cache: str | os.PathLike | None = None, url: str = URL
) -> tuple[Dataset, Dataset]:
    """60,000 training and 10,000 test images: `x` is float32 [n, 1, 28, 28] in [0, 1]; `y` indexes `FASHION_CLASSES`.

    Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) is from Zalando Research, under the MIT licence.
    The four gzipped IDX files are read from `folder` if it is given, or else from Debian's `dataset-fashion-mnist`.
    Without either, they are downloaded once (31 MB) from `url` into `cache`, by default the user's cache folder,
    and checked against the published checksums.
    """
    if folder is None:
        folder = _download(url, cache) if _missing_files(DEBIAN_FOLDER) else DEBIAN_FOLDER
    folder = Path(folder).expanduser()
    if missing := _missing_files(folder):
        raise FileNotFoundError(f"`folder` {str(folder)!r} lacks {missing}; put them there, or leave `folder` out")
    return _read_part(folder, "train"), _read_part(folder, "t10k")


def _missing_files(folder: Path) -> list[str]:
    return [name for name in CHECKSUMS if not (folder / name).is_file()]


def _download(url: str, cache: str | os.PathLike | None) -> Path:
    import pooch

    store = pooch.create(cache or pooch.os_cache("fnunsup") / "fashion-mnist", url, registry=CHECKSUMS)
    for name in CHECKSUMS:
        store.fetch(name)
    return store.abspath


def _read_part(folder: Path, name: str) -> Dataset:
    images = _read_idx(folder / f"{name}-images-idx3-ubyte.gz", axes=3)
    labels = _read_idx(folder / f"{name}-labels-idx1-ubyte.gz", axes=1)
    if len(images) != len(labels):
        raise ValueError(f"{folder} has {len(images)} {name} images but {len(labels)} labels; replace those files")
    return Dataset(images[:, None].float().div_(255), labels.long())


def _read_idx(path: Path, axes: int) -> Tensor:
    """An IDX file of bytes: 0, 0, 8, the number of axes, their lengths as big-endian words, then the values."""
    try:
        content = gzip.decompress(path.read_bytes())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}); replace it") from error
    start = 4 + 4 * axes
    shape = [int.from_bytes(content[i : i + 4], "big") for i in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, axes]) or len(content) != start + math.prod(shape):
        raise ValueError(f"{path} is not a whole IDX file of bytes with {axes} axes; replace it")
    return torch.tensor(np.frombuffer(content, np.uint8, offset=start).reshape(shape))


def fleet(key: Key, *, machines: int = 6, days: int = 28, faults: int = 2) -> "DataFrame":
    """Simulated pumps, logged every 10 minutes: `time`, `machine`, `regime`, five sensors, `fault` and `kind`.

    Each machine has its own offsets and correlated noise. It changes between "low" and "high" load every 6 to 18
    hours, with a surge that dies away within an hour. The first half of the days is free of faults. In the second,
    each machine has `faults` of them, which grow linearly for 12 to 24 hours until it fails and is repaired.
    `fault` is 1 from the start of that growth, when nothing shows yet, to the failure.

    Args:
        machines: The number of pumps.
        days: The length of each log, at least four for each of its `faults`.
    """
    import pandas

    machines, days = _checks.count("machines", machines), _checks.count("days", days)
    if days < _DAYS_A_FAULT * _checks.count("faults", faults, 0):
        raise ValueError(f"{faults} `faults` for each machine need {_DAYS_A_FAULT * faults} `days`, not {days}")
    keys = random.split(key.cpu() if isinstance(key, torch.Tensor) else key, machines)
    return pandas.concat(
        [_pump_log(own, i, days * _ROWS_A_DAY, faults) for i, own in enumerate(keys)], ignore_index=True
    )


def _pump_log(key: Key, number: int, rows: int, faults: int) -> "DataFrame":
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
