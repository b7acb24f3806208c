"""Loads weights from mappings and from safetensors files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from confluir import dtypes
from confluir.errors import InputError
from confluir.pi.core.recording import computing_at_once
from confluir.pi.core.tensor import Tensor


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class StateDictError(InputError, RuntimeError):
    """Also the exception that PyTorch raises."""


def load(owner: str, targets: Mapping[str, Tensor], source: Any, strict: bool, assign: bool) -> IncompatibleKeys:
    if isinstance(source, str | os.PathLike):
        source = _read_safetensors(Path(source))
    if not isinstance(source, Mapping):
        raise InputError(
            f"state_dict: expected a mapping or the path of a safetensors file, got {type(source).__name__}"
        )
    # Files from before PyTorch counted batches lack the counter, and it accepts them.
    missing = [key for key in targets if key not in source and not key.endswith("num_batches_tracked")]
    unexpected = [key for key in source if key not in targets]
    problems = [f"missing keys: {_listed(missing)}"] * (strict and bool(missing))
    problems += [f"unexpected keys: {_listed(unexpected)}"] * (strict and bool(unexpected))
    arrays = {key: _as_array(source[key]) for key in targets if key in source}
    for key, array in arrays.items():
        wanted = targets[key].shape
        if array is None:
            problems.append(f"{key!r}: expected an array of real numbers, got {type(source[key]).__name__}")
        elif array.shape != wanted and (array.shape, wanted) != ((1,), ()):
            problems.append(f"size mismatch for {key!r}: expected shape {list(wanted)}, got {list(array.shape)}")
    if problems:
        raise StateDictError("\n  ".join([f"cannot load the state dict into {owner}:", *problems]))

    # Copies first: an array may be the data of another of the targets.
    with computing_at_once():
        copies = {key: Tensor._holding(np.array(arrays[key], order="C").reshape(targets[key].shape)) for key in arrays}
        for key, copy in copies.items():
            if assign:
                targets[key].data = copy
            else:
                targets[key].copy_(copy)
    return IncompatibleKeys(missing, unexpected)


def _listed(keys: list[str]) -> str:
    return ", ".join(map(repr, keys))


def _as_array(value: Any) -> Any:
    if type(value).__module__.startswith("torch") and hasattr(value, "detach"):
        value = value.detach().cpu()
        is_bfloat16 = str(value.dtype).endswith("bfloat16")
        return value.float().numpy().astype(dtypes.bfloat16.numpy) if is_bfloat16 else value.numpy()
    array = np.asarray(value) if isinstance(value, Tensor | np.ndarray | np.generic) else None
    return array if array is not None and array.dtype.name in [dtype.name for dtype in dtypes.ALL] else None


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    # Both are slow to import. Importing ml_dtypes teaches NumPy the name bfloat16.
    import ml_dtypes  # noqa: F401
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if not path.is_file():
        raise InputError(f"state_dict: there is no file {path}")
    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError, AttributeError) as error:
        raise InputError(f"state_dict: cannot read {path} as a safetensors file: {error}") from None
