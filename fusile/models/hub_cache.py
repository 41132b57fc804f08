"""Looking in the Hugging Face cache, by its documented layout.

The hub's client can do that too, but it first imports an HTTP library, which takes 9 MiB and a tenth of a second.
"""

from __future__ import annotations

import enum
import importlib
import os
from pathlib import Path


class Uncached(enum.Enum):
    ABSENT = "The hub has said that the model has no such file."
    UNKNOWN = "The hub must be asked."


def look_up(name: str, revision: str | None, file: str) -> Path | Uncached:
    if "--" in name:  # The hub refuses such a name, which here would stand for one with a slash.
        return Uncached.UNKNOWN
    root = importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE
    folder, commit = Path(root, f"models--{name.replace('/', '--')}"), revision or "main"
    if os.path.isfile(reference := folder / "refs" / commit):
        commit = reference.read_text("ascii", "replace").strip()  # A damaged one then matches no snapshot.
    if os.path.isfile(folder / ".no_exist" / commit / file):
        return Uncached.ABSENT
    path = folder / "snapshots" / commit / file
    return path if os.path.isfile(path) else Uncached.UNKNOWN
