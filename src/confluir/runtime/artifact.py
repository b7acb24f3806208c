"""An executable as plain data, on its way to a file or to another process."""

import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from confluir.formula import Size, Symbol
from confluir.runtime import container, version1
from confluir.runtime.abi import MAIN, Binary
from confluir.runtime.files import checked_path, saving
from confluir.runtime.records import Section, fields_of, from_record, to_record
from confluir.runtime.report import Declined, Offloaded
from confluir.runtime.signature import Signature


@dataclass(frozen=True)
class Artifact:
    binary: Binary
    signature: Signature
    example_sizes: Mapping[Symbol, Size]
    prepared: np.ndarray
    state: tuple[np.ndarray, ...] = ()
    provider: str | None = None  # as `offload=` takes it
    regions: tuple[Offloaded, ...] = ()
    declined: tuple[Declined, ...] = ()


class Pickled(NamedTuple):
    """The weights stay an array, which pickle's protocol 5 can hand over without a copy."""

    version: int
    record: dict[str, Any]
    sections: list[Section]
    nesting: dict[str, Any]


def save(artifact: Artifact, path: str | os.PathLike[str]) -> None:
    version, record, sections = _to_record(artifact)
    with saving(path) as file:
        container.write(file, record | {"version": version}, sections)


def read(path: str | os.PathLike[str]) -> Artifact:
    """Use it within `container.explained`."""
    record, sections = container.read(checked_path(path))
    return _from_record(record["version"], record, sections)


def pickled(artifact: Artifact) -> Pickled:
    """Unlike a file, a pickle keeps the classes around the tensors, and constants of any class, if they pickle."""
    nesting = {name: part for name, part in artifact.signature.nesting.items() if _can_pickle(part)}
    return Pickled(*_to_record(artifact), nesting)


def unpickled(data: Pickled) -> Artifact:
    with container.explained("a pickled executable"):
        container.check_version(data.version)
        sections = [np.frombuffer(section, np.uint8) for section in data.sections]
        artifact = _from_record(data.version, data.record, sections)
    return replace(artifact, signature=replace(artifact.signature, **data.nesting))


def _to_record(artifact: Artifact) -> tuple[int, dict[str, Any], list[Section]]:
    """With the version, which is that of the code."""
    if isinstance(binary := artifact.binary, version1.Adapted):
        fields: dict[str, Any] = vars(artifact) | {"binary": binary.original, "sizes": binary.input_sizes}
        return 1, *to_record(version1.Artifact(**fields), version1.Artifact)
    return container.VERSION, *to_record(artifact, Artifact)


def _from_record(version: int, record: Any, sections: Sequence[np.ndarray]) -> Artifact:
    if version == 1:
        old = from_record(record, version1.Artifact, sections)
        shared = {name: getattr(old, name) for name in fields_of(Artifact) if hasattr(old, name)}
        return _checked(replace(Artifact(**shared), binary=version1.adapt(old)))
    return _checked(from_record(record, Artifact, sections))


def _can_pickle(value: Any) -> bool:
    try:
        return bool(pickle.dumps(value))
    except Exception:  # the user's classes fail in ways of their own
        return False


def _checked(artifact: Artifact) -> Artifact:
    """With the state in its own dtypes and shapes."""
    binary, signature = artifact.binary, artifact.signature
    specs = signature.inputs + signature.state
    leaves = sum(len(list(tree.leaf_names(name))) for name, tree in signature.arguments.items())
    agreements = {
        "weights": artifact.prepared.size == binary.prepared_bytes,
        "sizes": set(binary.sizes[: len(signature.symbols)]) == set(signature.symbols),
        "inputs": leaves == len(signature.inputs) and all(0 <= position < len(specs) for position in signature.updates),
        "results": len(binary.entries[MAIN].results) == signature.result_count,
        "regions": all(0 <= site.region < len(artifact.regions) for site in binary.sites),
        "provider": artifact.provider is not None or not binary.sites,
    }
    for part, agrees in agreements.items():
        if not agrees:
            raise ValueError(f"the code does not match its {part}")
    pairs = zip(artifact.state, signature.state, strict=True)
    state = tuple(data.view(spec.dtype.numpy).reshape(tuple(map(int, spec.shape))) for data, spec in pairs)
    return replace(artifact, state=state)
