"""Reads and writes .npy and .npz files. Nothing is ever unpickled."""

import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from confluir import dtypes
from confluir.cli.sources import Arguments
from confluir.errors import InputError
from confluir.runtime.files import saving

SUFFIXES = (".npy", ".npz")


def read_inputs(flags: Sequence[str]) -> Arguments | None:
    """The arrays that the `--input` flags name, if there are any."""
    positional, named = [], {}
    for flag in flags:
        for name, array in _read_flag(flag):
            if name is None:
                positional.append(array)
            elif name in named:
                raise InputError(f"input {name!r} was given twice")
            else:
                named[name] = array
    return Arguments(tuple(positional), named) if flags else None


def write_outputs(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # These formats have no bfloat16, and float32 holds each of its values exactly.
    stored = {name: a.astype(np.float32) if a.dtype.name == "bfloat16" else a for name, a in arrays.items()}
    if path.suffix.lower() == ".npy":
        if len(stored) != 1:
            raise InputError(f"cannot write {len(stored)} outputs to {path}; use a .npz file")
        with saving(path) as file:
            np.save(file, next(iter(stored.values())))
        return
    # `np.savez` would take an output called "file" for its own parameter.
    with saving(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in stored.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def name_and_path(flag: str) -> tuple[str | None, str]:
    name, is_named, path = flag.partition("=")
    return (name, path) if is_named and not os.path.isfile(flag) else (None, flag)


def _read_flag(flag: str) -> list[tuple[str | None, np.ndarray]]:
    name, path = name_and_path(flag)
    if not os.path.isfile(path):
        raise InputError(f"--input: there is no file {path}")
    try:
        if not path.lower().endswith(".npz"):
            with open(path, "rb") as file:
                return [(name, _read_array(file, path))]
        with zipfile.ZipFile(path) as archive:
            arrays = {member: _read_array(archive.open(member), path) for member in archive.namelist()}
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a .npy or .npz file of numbers: {error}") from error
    if name is not None and len(arrays) != 1:
        raise InputError(f"input {name!r}: expected one array in {path}, got {len(arrays)}")
    return [(name or _input_name(member), array) for member, array in arrays.items()]


def _input_name(member: str) -> str | None:
    """`np.savez` calls its positional arguments arr_0, arr_1 and so on."""
    return None if re.fullmatch(r"arr_\d+\.npy", member) else member.removesuffix(".npy")


def _read_array(file: IO[bytes], path: str) -> np.ndarray:
    array = np.lib.format.read_array(file, allow_pickle=False)
    if array.dtype.name not in {dtype.name for dtype in dtypes.ALL + dtypes.COMPLEX}:
        raise InputError(f"{path}: expected booleans or numbers, got dtype {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
