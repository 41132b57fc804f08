"""A model's file, and the files of its external data."""

from __future__ import annotations

import mmap
import os
from pathlib import Path, PureWindowsPath
from typing import Any

from fusile.importers.onnx.errors import invalid
from fusile.nn.errors import BadValue, MissingFile, bad_type, bad_value, file_error, optional

_LFS_POINTER = b"version https://git-lfs"


def read_model(source: Any) -> tuple[Any, ExternalData]:
    """The `ModelProto` of a path, of bytes or of itself, and where its external data is."""
    onnx = optional("onnx", "Reading ONNX", extra="onnx")
    if isinstance(source, onnx.ModelProto):
        return source, ExternalData(None)
    if isinstance(source, bytes):
        return _parsed(source, "The data"), ExternalData(None)
    if not isinstance(source, str | os.PathLike):
        cause = f"An ONNX model cannot be loaded from a {type(source).__name__}."
        raise bad_type(cause, "pass the path of a .onnx file, its bytes, or an onnx.ModelProto.")
    path = Path(source).expanduser()
    if not os.path.isfile(path):
        state = "is not a file" if os.path.exists(path) else "does not exist"
        raise MissingFile(f"{path} {state}.\nFix: pass the path of a .onnx file.")
    try:
        data = path.read_bytes()
    except OSError as error:
        raise file_error(f"read {path}", error) from None
    return _parsed(data, str(path)), ExternalData(path)


def _parsed(data: bytes, what: str) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    if data.startswith(_LFS_POINTER):
        raise bad_value(f"{what} is a Git LFS pointer, and not the model.", "fetch the model with `git lfs pull`.")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise bad_value(
            f"{what} is truncated, damaged or not an ONNX model.", "download or export it again."
        ) from error


class ExternalData:
    """The files beside a model. Each is mapped once, and none outside the model's folder is opened."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._maps: dict[str, memoryview] = {}

    def bytes_of(self, tensor: Any, size: int | None) -> memoryview:
        """The bytes that a tensor refers to. `size` serves where it states no length."""
        entries, what = {entry.key: entry.value for entry in tensor.external_data}, f"the tensor {tensor.name!r}"
        location = entries.get("location", "")
        if location not in self._maps:
            self._maps[location] = _mapped(self._resolved(location, what))
        data = self._maps[location]
        offset = _count(entries.get("offset", "0"), f"the offset of {what}")
        rest = max(len(data) - offset, 0) if size is None else size
        length = _count(entries.get("length", str(rest)), f"the length of {what}")
        if offset + length > len(data):
            raise invalid(f"{what} ends at byte {offset + length:,} of {location!r}, which has only {len(data):,}")
        return data[offset : offset + length]

    def _resolved(self, location: str, what: str) -> Path:
        if self._model is None:
            cause = f"The data of {what} is in the file {location!r}, but the model was not loaded from a folder."
            raise bad_value(cause, "pass the model's path.")
        if not isinstance(location, str) or not location or "\0" in location:
            raise invalid(f"{what} has external data, but no file name")
        spelled = PureWindowsPath(location)  # It knows both separators, and drives.
        if spelled.anchor or ".." in spelled.parts:
            raise _outside(location, what)
        folder = Path(os.path.realpath(self._model.parent))
        path = Path(os.path.realpath(folder / location))
        if not path.is_relative_to(folder) and path.parent != _blobs_of(folder, self._model):
            raise _outside(location, what)
        if not os.path.isfile(path):
            cause = f"The data of {what} is in {location!r}, but {folder} has no such file."
            raise MissingFile(f"{cause}\nFix: put that file beside the model.")
        return path


def _blobs_of(folder: Path, model: Path) -> Path | None:
    """In the Hugging Face cache, every file in `snapshots` is a link into the `blobs` beside it, as the model is."""
    blobs = Path(os.path.realpath(model)).parent
    return blobs if blobs.name == "blobs" and folder.is_relative_to(blobs.parent / "snapshots") else None


def _outside(location: str, what: str) -> BadValue:
    cause = f"The external data of {what} is at {location!r}, which leads outside the model's folder."
    return bad_value(cause, "if you trust the model, copy that file into its folder and refer to it by its name there.")


def _count(text: str, what: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise invalid(f"{what} is {text!r}, which is not a number of bytes")
    return int(text)


def _mapped(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            is_empty = os.fstat(file.fileno()).st_size == 0
            return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise file_error(f"read {path}", error) from None
