"""Opening a file. Its suffix says the format, and each format is one call to a library."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame

EXCEL, PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")


def text(path: Path, encoding: str | None) -> tuple[bytes, Path | None]:
    """The text in UTF-8 with line feeds, and `path` if the file holds that text as it is."""
    from charset_normalizer import from_bytes
    from pandas.io.common import get_handle

    compression = "gzip" if path.suffix.lower() == ".gz" else None
    with _opening("gzip"), get_handle(path.absolute(), "rb", compression=compression, is_text=False) as file:
        data = file.handle.read()
    # With a sample of one character, the first encoding that fits wins. By looks, UTF-8's Süd can lose to SÃ¼d.
    tried = {"cp_isolation": ["utf_8", "utf_16", "cp1252"], "threshold": 10, "steps": 1, "chunk_size": 1}
    try:
        decoded = data.decode(encoding) if encoding else from_bytes(data, **tried).best()  # type: ignore[arg-type]
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"`encoding` {encoding!r} cannot read it ({error}); correct that, or leave it out") from None
    is_utf8 = getattr(decoded, "encoding", None) == "utf_8"
    content = (data if is_utf8 else str(decoded).encode()).removeprefix("\ufeff".encode())
    if decoded is None or b"\0" in content:
        raise ValueError(
            "it is not text in the expected encoding; pass `encoding`, save it as CSV in UTF-8, or give it the suffix "
            "of its format: .gz, .xlsx or .parquet"
        )
    source = path.absolute() if is_utf8 and not compression and path.is_file() else None
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content, source


def sheets(path: Path, name: str | int | None) -> "dict[str | int, DataFrame]":
    """The cells of one sheet or of all, from A1 on. An empty one is "", and an error such as #DIV/0! is NaN."""
    import pandas

    wanted = None if name is None else [name]
    with _opening("an Excel workbook"):
        return pandas.read_excel(path.absolute(), wanted, header=None, dtype=object, na_filter=False, engine="openpyxl")


def parquet(path: Path) -> "DataFrame":
    import pandas

    with _opening("Parquet"):
        return pandas.read_parquet(path.absolute(), engine="pyarrow")


@contextlib.contextmanager
def _opening(kind: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(f'reading {kind} needs the extra `tables`; run pip install ".[tables]"') from error
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged file gives those of zlib, zipfile, XML parsers and Arrow
        raise ValueError(f"it cannot be opened as {kind}: {error}") from None
