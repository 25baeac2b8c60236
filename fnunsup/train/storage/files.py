"""One value as the bytes of a safetensors file, which is written atomically and checked on reading."""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fnunsup.data.arrays import fingerprint
from fnunsup.train.storage import codec

FORMAT_VERSION = 2
PARTIAL = ".fnunsup-partial"  # the suffix of a file that is still being written
# The header of safetensors ends at 100 MB. It holds the JSON, and a line for each tensor that the JSON names.
_LONGEST_CONTENT = 2**20
_NAMED_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.bool}
_NAMED_DTYPES |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}


class UnreadableError(ValueError):
    """Its message names the file."""


def write(path: Path, kind: str, value: Any) -> None:
    """Afterwards `path` holds all of `value`; or, after any failure, what it held before."""
    data = to_bytes(kind, value)
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}; the file was left as it was", str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[str, Any]:
    """The kind and the value that were written, on the CPU."""
    # The file is opened only once, as a writer may replace it at any moment. A device has no size, and no end.
    with path.open("rb") as file:
        return from_bytes(file.read(os.fstat(file.fileno()).st_size), path)


def to_bytes(kind: str, value: Any) -> bytes:
    entry, tensors = codec.encode(value)
    content = _json({"kind": kind, "value": entry})
    if len(content) > _LONGEST_CONTENT or any(x.dtype not in _NAMED_DTYPES for x in tensors.values()):
        content, tensors = "", _packed(content, tensors)
    header = {"fnunsup_format": str(FORMAT_VERSION), "content": content, "sha256": _checksum(content, tensors)}
    return safetensors.torch.save(tensors, header)


def from_bytes(data: bytes, source: Path | str) -> tuple[str, Any]:
    """The kind and the value. Errors name the `source`."""
    with blaming(source, "is truncated, damaged or not a safetensors file"):
        tensors = safetensors.torch.load(data)
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    del data
    if "fnunsup_format" not in header:
        raise UnreadableError(f"{source} was not saved by fnunsup; read it with the safetensors package")
    if header["fnunsup_format"] not in map(str, range(1, FORMAT_VERSION + 1)):
        raise UnreadableError(
            f"{source} has format version {header['fnunsup_format']:.20}, and this release reads versions up to "
            f"{FORMAT_VERSION}; upgrade fnunsup"
        )
    with blaming(source):
        if header.get("sha256") != _checksum(content := header.get("content", ""), tensors):
            raise ValueError("its contents do not match their checksum")
        if not content:
            content, tensors = _unpacked(tensors)
        parsed = json.loads(content)
        return parsed["kind"], codec.decode(parsed["value"], tensors)


@contextlib.contextmanager
def blaming(source: Path | str, fault: str = "is damaged") -> Iterator[None]:
    """Report an error in making sense of stored data as a fault of its `source`."""
    try:
        yield
    except (UnreadableError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise UnreadableError(f"{source} {fault}: {cause:.300}") from error


def _packed(content: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Three tensors of bytes in place of any number. It empties `tensors`, to free each one as it goes."""
    index: list[tuple[str, str, torch.Size, int]] = []
    size = 0
    for name, x in tensors.items():
        index.append((name, str(x.dtype).removeprefix("torch."), x.shape, size))
        size += -(-x.nbytes // 16) * 16  # so that it can be viewed as any dtype
    data = torch.zeros(size, dtype=torch.uint8, device="cpu")
    for name, _, _, start in index:
        x = tensors.pop(name)
        data[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x)
    texts = {"content": content, "index": _json(index)}
    return {"data": data} | {
        name: torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8) for name, text in texts.items()
    }


def _unpacked(packed: dict[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    content, index = (str(packed[name].numpy().data, "ascii") for name in ("content", "index"))
    tensors, end = {}, 0
    for name, dtype, shape, start in json.loads(index):
        if start < end or min(shape, default=0) < 0:
            raise ValueError("its tensors overlap")
        end = start + torch.Size(shape).numel() * codec.DTYPES[dtype].itemsize
        tensors[name] = packed["data"][start:end].view(codec.DTYPES[dtype]).view(shape)
    return content, tensors


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False)


def _checksum(content: str, tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(
        "".join([content, *(fingerprint(tensors[name]) for name in sorted(tensors))]).encode()
    ).hexdigest()
