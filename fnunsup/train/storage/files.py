"""One safetensors file with JSON in its header, written atomically and checked on reading."""

import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from fnunsup.data.arrays import fingerprint
from fnunsup.train.storage import codec

FORMAT_VERSION = 1
PARTIAL = ".fnunsup-partial"  # the suffix of a file that is still being written


def write(path: Path, kind: str, value: Any) -> None:
    """Afterwards `path` holds all of `value`; or, after any failure, what it held before."""
    tensors: dict[str, Tensor] = {}
    content = json.dumps({"kind": kind, "value": codec.encode(value, tensors)})
    header = {"fnunsup_format": str(FORMAT_VERSION), "content": content, "sha256": _checksum(content, tensors)}
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        with partial.open("xb") as file:
            file.write(safetensors.torch.save(tensors, header))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}; the file was left as it was", str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[str, Any]:
    """The kind and the value that were written, on the CPU."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file: {error}") from None
    if "fnunsup_format" not in header:
        raise ValueError(f"{path} was not saved by fnunsup; read it with the safetensors package")
    if header["fnunsup_format"] != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {header['fnunsup_format']}, and this release reads version "
            f"{FORMAT_VERSION}; upgrade fnunsup"
        )
    if header.get("sha256") != _checksum(header.get("content", ""), tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    content = json.loads(header["content"])
    return content["kind"], codec.decode(content["value"], tensors)


def _checksum(content: str, tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(
        "".join([content, *(fingerprint(tensors[name]) for name in sorted(tensors))]).encode()
    ).hexdigest()
