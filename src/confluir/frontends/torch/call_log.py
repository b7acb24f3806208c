"""What a source asks of torch, call by call. Two runs with the same log compute the same function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.types import py_sym_types

from confluir.frontends.torch.bodies import spelled_out
from confluir.frontends.torch.modes import CaptureMode
from confluir.frontends.torch.source_lines import current_line
from confluir.runtime.tree import Path, Tree

_MATTER_WITHOUT_RESULT = ("__setitem__", "item", "tolist")


class CallLog(CaptureMode):
    """A flat list of tokens, in which a tensor is known by where it came from."""

    def __init__(self, inputs: Sequence[Any], stored: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.tokens: list[Any] = []
        # Holding on to each tensor keeps its id from being reused.
        self._origins = {id(tensor): (key, tensor) for key, tensor in [*enumerate(inputs), *stored.items()]}
        sizes = [
            size for value in inputs for size in getattr(value, "shape", [value]) if isinstance(size, py_sym_types)
        ]
        self._guards = sizes[0].node.shape_env.guards if sizes else []
        self._guards_of_torch = set(range(len(self._guards)))
        self._lines: dict[int, str | None] = {}

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        known_guards = len(self._guards)
        result = function(*args, **kwargs)
        for number in range(known_guards, len(self._guards)):
            self._guards_of_torch.add(number)
            self._lines[number] = current_line()
        name = getattr(function, "__name__", "")
        made = [item for item in (result if isinstance(result, tuple | list) else [result]) if torch.is_tensor(item)]
        if name == "contiguous":  # whether it copies depends on sizes, and changes no value
            self._origins.setdefault(id(result), (self._origin(args[0]), result))
        elif made or name in _MATTER_WITHOUT_RESULT:
            is_higher_order = isinstance(function, torch._ops.HigherOrderOperator) and args
            self.add(function, spelled_out(args) if is_higher_order else args, kwargs)
            for tensor in made:
                self._origins.setdefault(id(tensor), (("made at", len(self.tokens)), tensor))
                self.add(tensor.shape, tensor.dtype)
        return result

    def add(self, *values: Any) -> None:
        self.tokens += self._tokens(values)

    def add_tree(self, path: Path, tree: Tree) -> None:
        self.add(path, tree.kind, tree.keys, tree.value)
        for child in tree.children:
            self.add_tree((), child)

    def line_that_fixed(self, size: Any) -> str | None:
        """Where the source made a symbolic size equal to a number."""
        variables = size.node._expr.free_symbols if isinstance(size, torch.SymInt) else set()
        for number, guard in enumerate(self._guards):
            if guard.expr.is_Equality and len(guard.expr.free_symbols) == 1 and guard.expr.free_symbols <= variables:
                frame = guard.sloc.framework_loc
                own = f"{frame.filename}:{frame.lineno}" if hasattr(frame, "filename") else None
                return self._lines.get(number, own)
        return None

    @property
    def branches(self) -> list[Any]:
        """The conditions on sizes that the source's own code went by."""
        return [guard.expr for number, guard in enumerate(self._guards) if number not in self._guards_of_torch]

    def evaluated(self, value_of: Callable[[Any], Any]) -> list[Any]:
        return [value_of(token) if isinstance(token, py_sym_types) else token for token in self.tokens]

    def _origin(self, tensor: torch.Tensor) -> Any:
        return self._origins.setdefault(id(tensor), (("outside", id(tensor)), tensor))[0]

    def _tokens(self, value: Any) -> Iterator[Any]:
        if isinstance(value, torch.Tensor):
            yield "tensor", self._origin(value)
        elif isinstance(value, tuple | list | dict | slice):
            parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
            yield "group", isinstance(value, slice), len(parts)
            for part in parts.items() if isinstance(parts, dict) else parts:
                yield from self._tokens(part)
        elif isinstance(value, np.ndarray):
            yield value.tobytes()
        elif isinstance(value, (int, float, *py_sym_types)) or callable(value):
            yield "nan" if isinstance(value, float) and np.isnan(value) else value
        else:
            yield repr(value)
