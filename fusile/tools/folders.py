"""Writing a folder of generated files, without harm to anyone else's."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fusile.errors import make_error

_RECORD = ".fusile-files"
"""A digest of each file that we wrote, which tells it from one that the user has edited or added."""
_WORKSHOP = ".fusile-draft-"


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to write in. If the block ends well, its files replace those that we last put in `folder`."""
    is_new, workshop = not os.path.lexists(folder), None
    try:
        recorded = _recorded(folder)
        _require_untouched(folder, recorded, {Path(name).parts[0] for name in recorded})
        folder.mkdir(parents=True, exist_ok=True)
        # It is inside the folder, which may be a mount point, or the current directory.
        workshop = Path(tempfile.mkdtemp(prefix=_WORKSHOP, dir=folder))
        draft, old = workshop / "new", workshop / "old"
        draft.mkdir()
        old.mkdir()
        yield draft
        written = _digests(draft, draft)
        (draft / _RECORD).write_text(json.dumps(written, indent=1), "utf-8")
        names = {Path(name).parts[0] for name in [*recorded, *written]}
        _require_untouched(folder, recorded, names)
        moves = [(folder / name, old / name) for name in [*names, _RECORD]]
        _move_all(moves + [(draft / name, folder / name) for name in [_RECORD, *names]])
    except OSError as error:
        raise make_error(f"{folder} cannot be written: {error.strerror or error}.", "name another folder.") from None
    finally:
        if workshop:
            shutil.rmtree(workshop, ignore_errors=True)
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _recorded(folder: Path) -> dict[str, str]:
    if not os.path.lexists(folder) or all(entry.name.startswith(_WORKSHOP) for entry in folder.iterdir()):
        return {}
    with contextlib.suppress(FileNotFoundError, ValueError):
        recorded = json.loads((folder / _RECORD).read_bytes())
        if isinstance(recorded, dict) and all(map(_is_inside, recorded)):
            return recorded
    raise make_error(f"{folder} is not empty, and fusile did not export it.", "name a new or an empty folder.")


def _is_inside(name: str) -> bool:
    return bool(Path(name).parts) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _require_untouched(folder: Path, recorded: dict[str, str], names: set[str]) -> None:
    for name in sorted(names):
        for file, digest in _digests(folder / name, folder).items():
            if recorded.get(file) != digest:
                cause = f"Exporting would replace {folder / file}, which was edited or added since the last export."
                raise make_error(cause, "move that file away, or name another folder.")


def _digests(path: Path, root: Path) -> dict[str, str]:
    if path.is_dir() and not path.is_symlink():
        entries = sorted(entry for entry in path.iterdir() if entry.name != "__pycache__")
        return {name: digest for entry in entries for name, digest in _digests(entry, root).items()}
    name = path.relative_to(root).as_posix()
    if path.is_symlink() or not path.is_file():
        return {name: "not a plain file"} if os.path.lexists(path) else {}
    with path.open("rb") as file:
        return {name: hashlib.file_digest(file, "sha256").hexdigest()}


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """All of those that exist, or none."""
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            if os.path.lexists(source):
                source.rename(destination)
                undo.callback(destination.rename, source)
        undo.pop_all()
