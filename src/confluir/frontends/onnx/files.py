"""Reads a model file, and the files that hold its external data."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from confluir.errors import CompileError, InputError
from confluir.runtime.mapping import MappedBytes

_LFS_POINTER = b"version https://git-lfs"
_LARGEST_MESSAGE = (1 << 31) - 1  # protobuf's limit
_IR_VERSION_TAG = b"\x08"  # how every writer starts a model
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"
_SMALLEST_MAPPED = 1 << 20  # a process may only have some 65,000 mappings


def load(source: onnx.ModelProto | str | os.PathLike[str]) -> tuple[onnx.ModelProto, list[Path]]:
    """The model without its external data, and the folders in which that may lie."""
    if isinstance(source, onnx.ModelProto):
        return source, []
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"model: expected a ModelProto or a path, got {type(source).__name__}")
    if not (path := Path(source)).is_file():
        raise InputError(f"source: there is no file {path}")
    # A download cache links the model, and its data, into one other folder.
    folder = path.absolute().parent.resolve()
    return _read(path), [folder, path.resolve().parent, *_hugging_face_stores(folder)]


def _hugging_face_stores(folder: Path) -> list[Path]:
    """A file in CACHE/REPOSITORY/snapshots links to the repository's blobs, and from there to those that all share."""
    for snapshots in folder.parents:
        own, shared = snapshots.parent / "blobs", snapshots.parent.parent / "blobs"
        if snapshots.name == "snapshots" and os.path.isfile(shared / _SHARED_BLOBS_MARKER):
            return [own, shared]
    return []


def _read(path: Path) -> onnx.ModelProto:
    try:
        _refuse_pointer(path)
        if path.stat().st_size > _LARGEST_MESSAGE:
            raise CompileError(f"{path} is not an ONNX model: over 2 GB, the weights have to be external data")
        contents = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        model = onnx.ModelProto.FromString(contents)
    except DecodeError:
        cause = "is truncated or damaged" if contents.startswith(_IR_VERSION_TAG) else "is not an ONNX model"
        raise CompileError(f"{path} {cause}") from None
    if not model.HasField("graph"):
        raise CompileError(
            f"{path} is {'not an ONNX model, or is truncated' if contents else 'empty'}: it has no graph"
        )
    return model


def external_bytes(tensor: onnx.TensorProto, size: int, folders: Sequence[Path]) -> np.ndarray:
    """Mapped if they are many, so that only what is being read takes memory."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"the external data of {tensor.name!r}"
    if not folders:
        raise InputError(f"{what} has not been loaded from {location!r}; pass the path of the model instead")
    if not location or "\0" in location:
        raise CompileError(f"{what} has no valid location")
    path = folders[0] / location
    is_inside = any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders)
    if not is_inside or Path(location).is_absolute() or os.path.normpath(location).split(os.sep)[0] == os.pardir:
        raise CompileError(f"{what} is at {location!r}, outside the model's folder")
    offset, length = entries.get("offset", "0"), entries.get("length", str(size))
    if not (offset.isdecimal() and length.isdecimal()):
        raise CompileError(f"{what} has the offset {offset!r} and the length {length!r}")
    try:
        if not path.is_file():
            raise CompileError(f"{what} is missing: there is no file {path}")
        _refuse_pointer(path)
        if (held := min(int(length), path.stat().st_size - int(offset))) < size:
            raise CompileError(f"{what} is truncated: its shape needs {size:,} bytes, but {path} has {max(held, 0):,}")
        if size < _SMALLEST_MAPPED:
            return np.fromfile(path, np.uint8, size, offset=int(offset))
        with path.open("rb") as file:
            return np.asarray(MappedBytes(file.fileno(), int(offset), size))
    except OSError as error:
        raise InputError(f"cannot read {what} from {path}: {error.strerror}") from None


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CompileError(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull`")
