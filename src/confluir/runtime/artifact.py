"""An executable as plain data, on its way to a file or to another process."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from confluir.formula import Size, Symbol
from confluir.runtime import container
from confluir.runtime.abi import Binary
from confluir.runtime.files import checked_path, saving
from confluir.runtime.records import Section, from_record, to_record
from confluir.runtime.report import Declined, Offloaded
from confluir.runtime.signature import Signature


@dataclass(frozen=True)
class Artifact:
    binary: Binary
    signature: Signature
    sizes: tuple[Symbol, ...]  # in the order in which the code expects their values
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
    record, sections = to_record(artifact, Artifact)
    with saving(path) as file:
        container.write(file, record, sections)


def read(path: str | os.PathLike[str]) -> Artifact:
    """Use it within `container.explained`."""
    record, sections = container.read(checked_path(path))
    return _checked(from_record(record, Artifact, sections))


def pickled(artifact: Artifact) -> Pickled:
    """Unlike a file, a pickle keeps the classes around the tensors, and constants of any class, if they pickle."""
    nesting = {name: part for name, part in artifact.signature.nesting.items() if _can_pickle(part)}
    return Pickled(container.VERSION, *to_record(artifact, Artifact), nesting)


def unpickled(data: Pickled) -> Artifact:
    with container.explained("a pickled executable"):
        container.check_version(data.version)
        sections = [np.frombuffer(section, np.uint8) for section in data.sections]
        artifact = _checked(from_record(data.record, Artifact, sections))
    return replace(artifact, signature=replace(artifact.signature, **data.nesting))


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
    positions = [*signature.updates, *(position for check in binary.checks for position in check.inputs)]
    agreements = {
        "weights": artifact.prepared.size == binary.prepared_bytes,
        "sizes": list(artifact.sizes) == signature.symbols,
        "inputs": leaves == len(signature.inputs) and all(0 <= position < len(specs) for position in positions),
        "results": len(binary.results) == signature.result_count,
        "regions": all(0 <= site.region < len(artifact.regions) for site in binary.sites),
        "provider": artifact.provider is not None or not binary.sites,
    }
    for part, agrees in agreements.items():
        if not agrees:
            raise ValueError(f"the code does not match its {part}")
    pairs = zip(artifact.state, signature.state, strict=True)
    state = tuple(data.view(spec.dtype.numpy).reshape(tuple(map(int, spec.shape))) for data, spec in pairs)
    return replace(artifact, state=state)
