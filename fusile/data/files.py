"""Opening a data file."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator

from fusile.nn.errors import bad_type, bad_value, file_error

Path = str | os.PathLike[str]

_FOREIGN = {
    b"PK\x03\x04": ("an Excel workbook or another zip archive", "save the sheet as CSV, or unpack the archive."),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook of the old kind", "save the sheet as CSV."),
    b"\x93NUMPY": ("a NumPy array", "read it with np.load."),
    b"PAR1\x15": ("a Parquet file", "read it with pyarrow or pandas."),
    b"\xfd7zXZ": ("an xz archive", "unpack it."),
    b"BZh91AY&SY": ("a bzip2 archive", "unpack it."),
    b"\x1f\x8b": ("gzipped twice", "unpack it once."),
    b"<!doctype html": ("a web page", "download the raw file, and not the page that shows it."),
    b"<html": ("a web page", "download the raw file, and not the page that shows it."),
    b"version https://git-lfs": ("a Git LFS pointer", "fetch its contents with `git lfs pull`."),
}


def _open(path: Path) -> io.BufferedReader:
    try:
        return open(os.path.expanduser(path), "rb")
    except OSError as error:
        raise file_error(f"read {path}", error) from None


@contextlib.contextmanager
def opened(path: Path, kind: str) -> Iterator[io.BufferedIOBase]:
    """The bytes of a file that should be `kind`, unpacked if they are gzipped, whatever the file is called."""
    if not isinstance(path, str | os.PathLike):
        raise bad_type(f"`path` must be a file's path, but is of type {type(path).__name__}.")
    with _open(path) as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            start = stream.peek(64)[:64].lstrip().lower()
            for magic, (found, fix) in _FOREIGN.items():
                if start.startswith(magic.lower()):
                    raise bad_value(f"{path} is {found}, and not {kind}.", fix)
            yield stream
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            cause = f"{path} is a gzip file that is truncated or damaged: {error}."
            raise bad_value(cause, "download or copy it again.") from None
