"""What every frontend produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch_mlir import ir

from confluir.formula import Size, Symbol
from confluir.lowering.unit import Unit


@dataclass(frozen=True)
class Captured:
    unit: Unit
    weights: tuple[np.ndarray, ...]  # these may still share memory with the source
    state: tuple[np.ndarray, ...]
    example_sizes: Mapping[Symbol, Size]
    dialect: str = "torch"  # or the output type that a file was saved as
    stages: Mapping[str, ir.Module] = field(default_factory=dict)  # what came before `unit`, by output type
    source_files: tuple[str, ...] = ()

    def snapshot(self) -> "Captured":
        return replace(self, weights=tuple(map(np.array, self.weights)), state=tuple(map(np.array, self.state)))
