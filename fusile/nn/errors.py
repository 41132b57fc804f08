"""The errors of the layers above the compiler. Each is an `fs.Error`, and of the class that Python would raise."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any

import fusile as fs


class BadValue(fs.Error, ValueError):
    """An argument, a shape or a file's contents cannot be used."""


class BadType(fs.Error, TypeError):
    """An argument is of the wrong kind."""


class FrozenError(fs.Error, dataclasses.FrozenInstanceError):
    """An assignment to a module."""


class FileError(fs.Error, OSError):
    """A file cannot be read or written."""


class MissingFile(FileError, FileNotFoundError):
    """A file, or the folder for one, does not exist."""


class ExistingFile(FileError, FileExistsError):
    """A new run would overwrite a checkpoint."""


class MissingExtra(fs.Error, ImportError):
    """An optional package is not installed."""


def bad_value(cause: str, fix: str | None = None) -> BadValue:
    return BadValue(cause + (f"\nFix: {fix}" if fix else ""))


def bad_type(cause: str, fix: str | None = None) -> BadType:
    return BadType(cause + (f"\nFix: {fix}" if fix else ""))


def file_error(action: str, error: Exception) -> FileError:
    """`action` goes on from "Cannot": "read model.gguf"."""
    kind = MissingFile if isinstance(error, FileNotFoundError) else FileError
    return kind(f"Cannot {action}: {getattr(error, 'strerror', None) or error}.")


def optional(module: str, purpose: str, *, extra: str) -> Any:
    """A module that `extra` installs. `purpose` starts the error's sentence: "Downloading a model"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        cause = f"{purpose} needs the package {module} ({error})."
        raise MissingExtra(f"{cause}\nFix: pip install 'fusile[{extra}]'") from None
