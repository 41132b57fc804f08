"""Where a model's files are: in a folder, or on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import io
import json
import logging
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import fusile as fs
from fusile.models.hub_cache import Uncached, look_up
from fusile.nn.errors import FileError, MissingFile, bad_type, bad_value, file_error, optional
from fusile.nn.tensor_files import Location

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Unreachable(fs.Error, ConnectionError):
    """The hub does not answer."""


def source_of(name_or_folder: Location, revision: str | None = None) -> Source:
    """The folder of that name if there is one, and else the hub's model. Nothing is read or downloaded yet."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise bad_type(f"A model is named by a string or a Path, but this is a {type(name_or_folder).__name__}.")
    if revision is not None and not (isinstance(revision, str) and _stays_inside(revision)):
        raise bad_value(f"`revision` must name a branch, a tag or a commit, but is {revision!r}.")
    if not (name := os.fspath(name_or_folder)):
        raise bad_value("The model's name is empty.", "pass a folder, or a name such as 'openai-community/gpt2'.")
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if revision is not None:
            raise bad_value(f"{name} is a folder, so it has no revision {revision!r}.", "leave `revision` out.")
        return Source(path)
    if os.path.exists(path):
        raise bad_value(f"{name} is a file.", "pass the folder that holds config.json and the weights.")
    if isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name):
        return HubSource(name, revision)
    if "://" in name:
        raise bad_value(
            f"{name} is an address.", "pass only the model's name on the hub, as in 'openai-community/gpt2'."
        )
    raise MissingFile(f"There is no folder {name}.{_nearest_folder(path)}")


def _nearest_folder(path: str) -> str:
    parent, name = os.path.split(os.path.normpath(path))
    try:
        folders = [entry.name for entry in os.scandir(parent or ".") if entry.is_dir()]
    except (OSError, ValueError):
        return ""
    close = difflib.get_close_matches(name, folders, 1)
    return f" Did you mean {os.path.join(parent, close[0])}?" if close else ""


def _stays_inside(name: str) -> bool:
    """Judged by the name alone, since the files in the hub's cache are links to another folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and not re.search(r"[\\:\0]", name)


class Source:
    """The files of a model in a folder."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return self.name

    def find(self, *files: str) -> Path | None:
        """The first of these files that the model has, on the disk, or None."""
        try:
            return self._located(files)
        except (Unreachable, FileError):
            if self._is_cached():  # What was good enough to download then is good enough to run now.
                return None
            raise

    def require(self, *files: str, fix: str | None = None) -> Path:
        if (path := self._located(files)) is None:
            raise MissingFile(f"{self} has no {' or '.join(files)}." + (f"\nFix: {fix}" if fix else ""))
        return path

    def _located(self, files: tuple[str, ...]) -> Path | None:
        for file in files:
            if not _stays_inside(file):
                raise bad_value(f"{self} names the file {file!r}, which is outside the model's folder.")
        return self._first(files)

    def _first(self, files: tuple[str, ...]) -> Path | None:
        return next((path for file in files if os.path.exists(path := Path(self.name, file))), None)

    def _is_cached(self) -> bool:
        return True


class HubSource(Source):
    """The files of a model on the hub, each downloaded when first asked for, and all from one commit.

    A file in the cache is used without asking the hub, so a model that was loaded once needs no network.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name)
        self.revision = revision
        self._hub = optional("huggingface_hub", f"{name} is not a folder, and downloading it", extra="models")
        self._commit: str | None = None
        self._outage: Unreachable | None = None

    @property
    def _errors(self) -> Any:
        return importlib.import_module("huggingface_hub.errors")

    def _is_cached(self) -> bool:
        return self._commit is not None or isinstance(look_up(self.name, self._pin, "config.json"), Path)

    def _first(self, files: tuple[str, ...]) -> Path | None:
        try:
            known = {file: look_up(self.name, self._pin, file) for file in files}
            for file, path in known.items():
                if isinstance(path, Path):
                    return self._pinned(file, path)
            for file in files:
                if known[file] is Uncached.UNKNOWN and (downloaded := self._download(file)):
                    return self._pinned(file, Path(downloaded))
        except fs.Error:
            raise
        except Exception as error:  # The hub's client lets the errors of its own HTTP library through.
            raise self._explained(error) from error
        return None

    @property
    def _pin(self) -> str | None:
        return self._commit or self.revision

    def _pinned(self, file: str, path: Path) -> Path:
        self._commit = path.parents[len(PurePosixPath(file).parts) - 1].name
        return path

    def _download(self, file: str) -> str | None:
        hub, errors = self._hub, self._errors
        if self._outage:
            raise self._outage
        timeout = importlib.import_module("huggingface_hub.constants").HF_HUB_ETAG_TIMEOUT
        try:
            # A download tries again for half a minute. One plain request tells at once whether that is of any use.
            with contextlib.suppress(errors.RemoteEntryNotFoundError):  # The download notes that in the cache.
                hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file, revision=self._pin), timeout=timeout)
            logging.getLogger(__name__).info("Fetching %s of %s", file, self)
            return hub.hf_hub_download(self.name, file, revision=self._pin)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            # A mirror may not say what it lacks. Of a model that is known to exist, that can only be the file.
            if error.response.status_code == 404 and (self._is_cached() or self._exists_without(file)):
                return None
            raise

    def _exists_without(self, file: str) -> bool:
        return file != "config.json" and self._download("config.json") is not None

    def _explained(self, error: Exception) -> fs.Error:
        errors, status = self._errors, getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            fix = "ask for access on its page on the hub, and then run `hf auth login` or set HF_TOKEN."
            return FileError(f"{self} is a gated model, and you have no access to it.\nFix: {fix}")
        if isinstance(error, errors.RevisionNotFoundError):
            return MissingFile(f"{self} has no revision {self._pin!r} on the Hugging Face hub.")
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            cause = f"{self} is neither a folder nor a model that the Hugging Face hub gives you."
            fix = "check the spelling. For a private model, run `hf auth login` or set HF_TOKEN."
            return MissingFile(f"{cause}{_nearest_folder(self.name)}\nFix: {fix}")
        if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
            return FileError(f"Cannot keep {self} in the hub's cache: {error}.\nFix: set HF_HOME to another folder.")
        reason = "HF_HUB_OFFLINE is set" if isinstance(error, errors.OfflineModeIsEnabled) else str(error).strip()
        self._outage = Unreachable(
            f"{self} is not a folder, the cache lacks a file of it, and the Hugging Face hub cannot be reached "
            f"({reason.partition(chr(10))[0] or type(error).__name__}).{_nearest_folder(self.name)}\n"
            "Fix: connect to the network, or pass a folder that holds the model."
        )
        return self._outage


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe could wait for ever.
            raise OSError("it is not a regular file")
        return path.read_bytes()
    except OSError as error:
        raise file_error(f"read {path}", error) from None


def read_text(path: Path) -> str:
    """In whichever of UTF-8, UTF-16 and UTF-32 it is, and with Windows' line ends as plain ones."""
    data = read_bytes(path)
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise bad_value(f"{path} is not Unicode text: {error}.", "save it as UTF-8, or download it again.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which may be UTF-8, UTF-16 or UTF-32, and start with a byte-order mark."""
    try:
        value = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise bad_value(f"{path} is not valid JSON: {error}.", "correct it, or download it again.") from None
    if not isinstance(value, dict):
        raise bad_value(f"{path} must hold a JSON object, but holds a {type(value).__name__}.")
    return value
