"""The manifest of an export: all that `load_export` needs to call it.

A wrong shape in it would have native code write outside an array. So the code holds the digest of what the manifest
says of it, and the manifest holds the digests of the files.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fusile.dialects import sizes
from fusile.dialects.types import TensorType
from fusile.errors import Error, make_error
from fusile.tools.exporting.interface import Parameter, Role

FILE = "manifest.json"
FORMAT = 1


def object_file(name: str) -> str:
    return f"{name}.o"


def library_file(name: str) -> str:
    return f"lib{name}.so"


def seal(function: Any) -> bytes:
    """What the code holds of the manifest's entry `function`."""
    return b"fusile export " + digest(json.dumps(function, sort_keys=True).encode()).encode()


def write(folder: Path, function: dict[str, Any], files: Iterable[str]) -> None:
    digests = {name: digest((folder / name).read_bytes()) for name in files}
    text = json.dumps({"format": FORMAT, "function": function, "files": digests}, indent=1)
    (folder / FILE).write_text(text + "\n", "ascii")


def read(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The entry `function`, and by name the files of code that are there. All are as they were exported."""
    try:
        text = (folder / FILE).read_bytes()
    except (OSError, ValueError) as error:
        cause = f"{folder} is not an export for a CPU: its {FILE} cannot be read ({getattr(error, 'strerror', error)})."
        is_bundle = isinstance(error, FileNotFoundError) and (folder / "plan.json").exists()
        fix = "run this GPU bundle with its run.py." if is_bundle else "name the folder that `fusile export` wrote."
        raise make_error(cause, fix, FileNotFoundError if type(error) is FileNotFoundError else None) from None
    try:
        manifest = json.loads(text)
        if type(manifest["format"]) is int and manifest["format"] > FORMAT:
            cause = f"{folder} has the format {manifest['format']}, and this fusile reads up to {FORMAT}."
            raise make_error(cause, "upgrade fusile, or export the function again.")
        function, digests = manifest["function"], dict(manifest["files"])
        name, expected = function["name"], seal(function)
        if manifest["format"] != FORMAT or not str.isidentifier(name):
            raise ValueError
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _damaged(folder / FILE) from None
    files = {}
    for file in (library_file(name), object_file(name)):
        if file in digests and (folder / file).is_file():
            try:
                files[file] = (folder / file).read_bytes()
            except OSError as error:
                raise make_error(f"{folder / file} cannot be read: {error.strerror}.", "export it again.") from None
            if digest(files[file]) != digests[file]:
                raise _damaged(f"{folder / file} or its {FILE}")
            if expected not in files[file]:
                raise _damaged(folder / FILE)
    if not files:
        cause = f"{folder} has neither the {library_file(name)} nor the {object_file(name)} that its {FILE} lists."
        raise make_error(cause, "copy the whole folder, or export the function again.")
    return function, files


def encode_parameter(parameter: Parameter, name: str) -> dict[str, Any]:
    shape, dtype = parameter.type
    return {
        "name": name,
        "path": parameter.path,
        "role": parameter.role.value,
        "dtype": dtype.name,
        "shape": [size if isinstance(size, int) else str(size) for size in shape],
        "donated": parameter.is_donated,
    }


def decode_parameter(entry: dict[str, Any]) -> Parameter:
    type_ = TensorType(tuple(sizes.parse(str(size)) for size in entry["shape"]), np.dtype(entry["dtype"]))
    return Parameter(entry["path"], Role(entry["role"]), type_, is_donated=entry["donated"])


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _damaged(what: object) -> Error:
    return make_error(f"{what} is damaged, or has changed since it was exported.", "export it again, to a new folder.")
