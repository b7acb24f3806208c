"""What a provider is asked to compile: a chain of ops, with the layout of each tensor but none of its data."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from math import prod
from typing import Any

from confluir import dtypes
from confluir.offload.calls import Address


@dataclass(frozen=True)
class Tensor:
    id: int  # the inputs are numbered first, then each op's result
    shape: tuple[Any, ...]  # integers, by the time that a provider compiles it
    dtype: str
    order: tuple[int, ...]  # of the dimensions in memory, outermost first; there are no gaps
    constant: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        sizes = [self.shape[dim] for dim in self.order]
        return tuple(prod(sizes[self.order.index(dim) + 1 :]) for dim in range(self.rank))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.lookup(self.dtype).itemsize

    @property
    def address(self) -> Address:
        return Address(self.id)


@dataclass(frozen=True)
class Operation:
    name: str
    arguments: Mapping[str, Any]
    result: Tensor

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self.arguments.values() if isinstance(value, Tensor)]


@dataclass(frozen=True)
class Region:
    operations: tuple[Operation, ...]

    @property
    def inputs(self) -> list[Tensor]:
        results = {op.result.id for op in self.operations}
        return sorted((x for op in self.operations for x in op.tensors if x.id not in results), key=lambda x: x.id)

    @property
    def output(self) -> Tensor:
        return self.operations[-1].result

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Region:
        def changed(op: Operation) -> Operation:
            arguments = {name: change(x) if isinstance(x, Tensor) else x for name, x in op.arguments.items()}
            return Operation(op.name, arguments, change(op.result))

        return Region(tuple(map(changed, self.operations)))

    def with_sizes(self, change: Callable[[Any], Any]) -> Region:
        """Replace each size that is not an integer."""
        return self.with_tensors(
            lambda x: replace(x, shape=tuple(size if isinstance(size, int) else change(size) for size in x.shape))
        )

    def to_json(self) -> str:
        """Regions of the same structure give the same text. A dynamic size has to be a name by now."""
        operations = [{"name": op.name, "arguments": op.arguments, "result": op.result} for op in self.operations]
        return json.dumps(operations, default=asdict, separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> Region:
        def decoded(value: Any) -> Any:
            if isinstance(value, dict):
                return Tensor(**{name: decoded(item) for name, item in value.items()})
            return tuple(map(decoded, value)) if isinstance(value, list) else value

        return Region(
            tuple(
                Operation(op["name"], {name: decoded(x) for name, x in op["arguments"].items()}, decoded(op["result"]))
                for op in json.loads(text)
            )
        )
