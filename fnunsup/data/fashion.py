"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from Zalando Research under the MIT licence."""

import gzip
import math
import os
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fnunsup.data.sets import Dataset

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


def fashion_mnist(
    folder: str | os.PathLike | None = None, *, cache: str | os.PathLike | None = None, url: str = URL
) -> tuple[Dataset, Dataset]:
    """60,000 training and 10,000 test images: `x` is float32 [n, 1, 28, 28] in [0, 1]; `y` indexes `FASHION_CLASSES`.

    The four gzipped IDX files are read from `folder` if it is given, or else from Debian's `dataset-fashion-mnist`.
    Without either, they are downloaded once (31 MB) from `url` into `cache`, by default the user's cache folder,
    and checked against the published checksums.
    """
    if folder is None:
        folder = _download(url, cache) if _missing(DEBIAN_FOLDER) else DEBIAN_FOLDER
    folder = Path(folder).expanduser()
    if missing := _missing(folder):
        raise FileNotFoundError(f"`folder` {str(folder)!r} lacks {missing}; put them there, or leave `folder` out")
    return _part(folder, "train"), _part(folder, "t10k")


def _missing(folder: Path) -> list[str]:
    return [name for name in CHECKSUMS if not (folder / name).is_file()]


def _download(url: str, cache: str | os.PathLike | None) -> Path:
    import pooch

    store = pooch.create(cache or pooch.os_cache("fnunsup") / "fashion-mnist", url, registry=CHECKSUMS)
    for name in CHECKSUMS:
        store.fetch(name)
    return store.abspath


def _part(folder: Path, name: str) -> Dataset:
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
