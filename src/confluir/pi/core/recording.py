"""Where ops go: into the function being recorded, or, with none, straight to NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch_mlir import ir

from confluir.formula import Size, Symbol, is_nonnegative, substitute, symbols
from confluir.ir import locations, schemas
from confluir.ir.builder import Builder
from confluir.ir.context import main_function
from confluir.ir.tensor import Tensor as Value
from confluir.ir.tensor import TensorType
from confluir.ir.types import torch_tensor_type, torch_type
from confluir.lowering.registry import RuleSet
from confluir.pi.core.dry_run import DryRun, NeedsBuilder
from confluir.pi.core.errors import ScopeEnded, no_value, user_frames, user_line
from confluir.pi.core.storage import Lifetime, Storage, serial_numbers

current: ContextVar[Recording | None] = ContextVar("recording", default=None)
_prefers_values: ContextVar[bool] = ContextVar("prefers_values", default=False)


class HeldTensor:
    """A tensor with data that the function uses, and the storage that stands for it there."""

    def __init__(self, data: np.ndarray, first: Value, shadow: Storage) -> None:
        self.data, self.first, self.shadow = data, first, shadow

    @property
    def is_updated(self) -> bool:
        return self.shadow.value is not self.first


class Recording:
    """One function in the making. Use as a context manager, inside that of its builder."""

    def __init__(self, builder: Builder, examples: Mapping[Symbol, Size], *, has_literals: bool = False) -> None:
        self.builder, self.examples = builder, examples
        self.has_literals = has_literals  # or else placeholders, which capture turns into arguments
        self.scopes = [Lifetime()]  # those that have not ended, outermost first
        self.first_serial = next(serial_numbers)
        self.held: dict[Storage, HeldTensor] = {}
        self.replaced: list[HeldTensor] = []  # those whose data has since been changed
        self.inspected: dict[Storage, str] = {}  # whose values Python has seen, and where
        self.fixed: dict[Symbol, str] = {}  # the sizes that Python has seen, and where
        self.guard_lines: dict[Size, str] = {}
        self.watch: Callable[[Any], None] = lambda module: None  # told of each module that is called or changed
        self.guesses_contiguous = False  # what `is_contiguous` says of a tensor whose layout is not known
        self.block = main_function(builder.module).regions[0].blocks[0]

    def __enter__(self) -> Recording:
        self._tokens = current.set(self), _prefers_values.set(False)
        return self

    def __exit__(self, *_: object) -> None:
        current.reset(self._tokens[0])
        _prefers_values.reset(self._tokens[1])

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.scopes.append(Lifetime())
        try:
            yield
        finally:
            self.scopes.pop()

    @property
    def scope(self) -> Lifetime:
        return self.scopes[-1]

    def run(self, name: str, operands: Sequence[Any], types: Sequence[TensorType] | None = None) -> Any:
        """Append the op as it is. Its rule, or `types`, gives the types of its results."""
        operands = schemas.bind(name, operands, {})
        try:
            inferred = DryRun(self.require).run(name, operands) if types is None else [Value(None, *t) for t in types]
        except NeedsBuilder:
            return self._expanded(name, operands)
        listed = [inferred] if isinstance(inferred, Value) else inferred or []
        # A rule gives None for a result that only a backward pass would use.
        results = [Value(None, [0], listed[0].dtype) if x is None else x for x in listed]
        with locations.from_frames(user_frames()):
            mlir_types = [torch_tensor_type(x.shape, x.dtype) for x in results]
            results_are = [kind for _, kind in schemas.table()[name].results]
            if results_are == ["List[Tensor]"] and schemas.in_dialect(name):
                packed = self.builder.emit(name, operands, schemas.operand_types(name), [torch_type("list<vtensor>")])
                op = ir.Operation.create("torch.prim.ListUnpack", mlir_types, [packed.result])
            else:
                op = self.builder.emit(name, operands, schemas.operand_types(name), mlir_types)
        values = [Value(value, x.shape, x.dtype) for value, x in zip(op.results, results, strict=True)]
        return values[0] if results_are == ["Tensor"] else values

    def _expanded(self, name: str, operands: Sequence[Any]) -> Any:
        self.builder.intercept = RuleSet(to_linalg=False)
        try:
            with locations.from_frames(user_frames()):
                return self.builder.op(name, *operands)
        finally:
            self.builder.intercept = None

    def require(self, condition: Size, message: str) -> None:
        """A demand that the example meets is checked on each call."""
        if is_nonnegative(condition):
            return
        if symbols(condition) <= self.examples.keys() and int(substitute(condition, self.examples)) < 0:
            given = ", ".join(f"{name} = {self.examples[name]}" for name in sorted(symbols(condition)))
            raise ValueError(f"expected {message}" + (f", where {given}" if given else ""))
        self.guard_lines.setdefault(condition, user_line())
        with locations.from_frames(user_frames()):
            self.builder.require(condition, message)

    def example_of(self, size: Size, purpose: str) -> int:
        if not symbols(size) <= self.examples.keys():
            raise no_value(f"the size {size} depends on data, so {purpose}")
        return int(substitute(size, self.examples))

    def storage_for(self, storage: Storage) -> Storage:
        """The storage whose value is an SSA value."""
        if storage.scope is not None:
            return storage
        if storage not in self.held:
            data, type_ = storage.value.value, TensorType(storage.value.shape, storage.value.dtype)
            with ir.InsertionPoint.at_block_begin(self.block), locations.from_frames(user_frames()):
                if self.has_literals:
                    first = self.builder.literal(data)
                else:
                    first = Value(
                        self.builder.emit("confluir.held", [], [], [torch_tensor_type(*type_)]).result, *type_
                    )
            self.held[storage] = HeldTensor(data, first, Storage(first, self.scopes[0]))
        require_open(self.held[storage].shadow.scope)
        return self.held[storage].shadow

    def forget(self, storage: Storage) -> None:
        """Its data is about to change, and earlier uses keep the old."""
        if held := self.held.pop(storage, None):
            held.data = np.array(held.data)
            self.replaced.append(held)


def has_data(storage: Storage) -> bool:
    recording = current.get()
    held = recording.held.get(storage) if recording else None
    return storage.scope is None and not (held and held.is_updated)


def recording_for(storages: Sequence[Storage], *, is_symbolic: bool = False) -> Recording | None:
    """Where an op on these goes. None means that it is computed at once."""
    recording = current.get()
    for storage in storages:
        storage.require_certain()
        require_open(storage.scope)
    if recording is None or is_symbolic:
        return recording
    # Where everything is a literal, so is a tensor made from nothing.
    wants_value = _prefers_values.get() or (recording.has_literals and not storages)
    return None if wants_value and all(map(has_data, storages)) else recording


def is_open(scope: Lifetime) -> bool:
    recording = current.get()
    return recording is not None and scope in recording.scopes


def require_open(scope: Lifetime | None) -> None:
    if scope is not None and not is_open(scope):
        raise ScopeEnded("this value was made in a capture, a branch or a loop body that has ended, or in another one")


@contextmanager
def computing_at_once() -> Iterator[None]:
    """For setting up weights: what can be computed now is not recorded."""
    token = _prefers_values.set(True)
    try:
        yield
    finally:
        _prefers_values.reset(token)
