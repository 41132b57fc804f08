"""Whether a model's name means a GGUF file, and which files hold that model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from fusile.models.mapping import INDEX, WHOLE
from fusile.models.sources import source_of
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.tensor_files import Location

_PART = re.compile(r"-\d{5}(?=-of-(?!0+\.)(\d{5})\.gguf$)", re.IGNORECASE)
"""The number in the name of a split model's part."""


def gguf_paths(name_or_folder: Location, revision: str | None, gguf_file: Location | None) -> Iterator[Path] | None:
    """The file, or the parts of a split one, each downloaded when it is reached. None for a model in another format."""
    if gguf_file is not None:
        if not isinstance(gguf_file, str | os.PathLike):
            raise bad_type(f"`gguf_file` must be the name of a file, but is a {type(gguf_file).__name__}.")
        return map(source_of(name_or_folder, revision).require, _parts(gguf_file))
    if not isinstance(name_or_folder, str | os.PathLike) or not os.fspath(name_or_folder):
        return None
    path = Path(os.path.expanduser(name_or_folder))
    found = _only_model_in(path) if os.path.isdir(path) else path if _is_gguf(path) else None
    if found is not None and revision is not None:
        fix = "leave `revision` out, or pass the name of a model on the hub with gguf_file=."
        raise bad_value(f"{found} is a file, so it has no revision {revision!r}.", fix)
    return None if found is None else map(Path, _parts(found))


def _parts(file: Location) -> list[str]:
    """The names of all parts of the model, given any of them."""
    name = os.fspath(file)
    if (numbered := _PART.search(name)) is None:
        return [name]
    return [_PART.sub(f"-{number + 1:05}", name) for number in range(int(numbered[1]))]


def _is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as stream:  # Some programs keep a model under its hash, with no suffix.
        return stream.read(4) == b"GGUF"


def _only_model_in(folder: Path) -> Path | None:
    if any(os.path.exists(folder / name) for name in (WHOLE, INDEX)):
        return None
    files = sorted({Path(_parts(file)[0]) for file in folder.glob("[!.]*.[gG][gG][uU][fF]")})
    if len(files) > 1:
        names = ", ".join(file.name for file in files)
        raise bad_value(f"{folder} holds several GGUF files: {names}.", "pass the path of one.")
    return files[0] if files else None
