"""Builds one function out of typed ops, inferring each result's shape and dtype as it goes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, cast

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func
from torch_mlir.dialects.arith import CmpIPredicate

from confluir import dtypes
from confluir.dtypes import DType
from confluir.errors import UnsupportedError
from confluir.formula import Formula, Size, Symbol, coefficient, is_nonnegative, substitute, symbol, symbols
from confluir.ir import literals, schemas
from confluir.ir.context import create
from confluir.ir.inference import INFERENCE
from confluir.ir.sizes import Indices, SizeSources, TorchIntegers
from confluir.ir.tensor import Number, Tensor, TensorType, active_emitter, number_dtype
from confluir.ir.types import builtin_tensor_type, integer, read_tensor_type, torch_tensor_type, torch_type
from confluir.runtime.signature import Guard, Spec

# Sees each op before it is emitted, and returns its replacement or NotImplemented.
Interceptor = Callable[[str, list[Any]], Any]

COMPLEX_NUMBER = "aten.Complex.float_float"  # the dialect has no constant for one
_TORCH_TYPES = {"Tensor": "vtensor", "Optional[Tensor]": "optional<vtensor>", "number": "float"}

active_builder = cast("ContextVar[Builder]", active_emitter)


class Builder:
    """Use as a context manager: inside, `Tensor` operations append to `main` in a new module."""

    def __init__(
        self, specs: Sequence[Spec], *, builtin: bool = False, intercept: Interceptor | None = None, name: str = "main"
    ) -> None:
        self.builtin = builtin  # whether the function takes and returns builtin types, not torch ones
        self.intercept = intercept
        self.guards: dict[Size, Guard] = {}
        self.size_sources: SizeSources = {}
        self.integer = TorchIntegers(self.size_sources, self.at_function_level, self.as_torch)
        self.index = Indices(self.size_sources, self.at_function_level, self.as_builtin)
        self.attributes: dict[Hashable, ir.Attribute] = {}  # those that are slow to make, by what they are made from
        self.measured: dict[ir.Value, Size] = {}  # the tensors whose one element has become a size
        # What keeps draws of random numbers apart: the call, their count so far, and the loops around the next one.
        self.seed_and_call: tuple[Tensor, Tensor] | None = None
        self.draws = 0
        self.loop_steps: list[Size | Number] = []
        self._is_conditional = False
        self._constants: dict[str, ir.Value] = {}
        self._casts: dict[ir.Value, ir.Value] = {}
        self._anchor: ir.Operation | None = None
        self._outermost: ir.Operation | None = None

        self.module = ir.Module.create()
        self._function = func.FuncOp(name, ([], []), ip=ir.InsertionPoint(self.module.body))
        self._block = self.entry_block = self._function.add_entry_block()
        self._argument_attributes: list[ir.Attribute] = []
        self._input_symbols: set[Symbol] = set()
        self.arguments: list[Any] = []
        for spec in specs:
            self.add_argument(spec)
        self._insertion = ir.InsertionPoint(self._block)

    @property
    def is_in_region(self) -> bool:
        return self._outermost is not None

    def __enter__(self) -> Self:
        self._token = active_emitter.set(self)
        self._insertion.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._insertion.__exit__(None, None, None)
        active_emitter.reset(self._token)

    def finish(self, results: Sequence[Tensor]) -> ir.Module:
        values = [self.as_own(tensor) for tensor in results]
        func.ReturnOp(values)
        type_ = ir.FunctionType.get(self._block.arguments.types, [value.type for value in values])
        self._function.arg_attrs = self._argument_attributes
        self._function.attributes["function_type"] = ir.TypeAttr.get(type_)
        return self.module

    def add_argument(self, spec: Spec) -> Any:
        """For a frontend that only finds its arguments as it goes."""
        value = self.entry_block.add_argument(self._argument_type(spec), ir.Location.name(spec.name))
        self._argument_attributes.append(ir.DictAttr.get(_argument_attributes(spec)))
        self.arguments.append(self._argument(value, spec))
        self._input_symbols.update(name for size in spec.sizes for name in symbols(size))
        return self.arguments[-1]

    def define_size(self, name: Symbol, value: ir.Value) -> Formula:
        """Let `name` stand for a value of type `index` or `!torch.int`."""
        self.size_sources[name] = (value, 0, name.formula, name.formula)
        return name.formula

    @contextmanager
    def region(self, op: ir.Operation, block: ir.Block, *, conditional: bool = False) -> Iterator[None]:
        """Fill the body of a loop or a branch. What is shared is computed in it, and forgotten after it.

        What a `conditional` body requires of the sizes is only checked if it runs.
        """
        caches: list[dict[Any, Any]] = [self._constants, self._casts, self.measured]
        caches += [self.integer.known, self.index.known]
        saved = self._block, self._anchor, self._outermost, self._is_conditional, [dict(cache) for cache in caches]
        self._block, self._anchor, self._outermost = block, None, op if self._outermost is None else self._outermost
        self._is_conditional |= conditional
        try:
            with ir.InsertionPoint(block):
                yield
        finally:
            self._block, self._anchor, self._outermost, self._is_conditional, contents = saved
            for cache, content in zip(caches, contents, strict=True):
                cache.clear()
                cache.update(content)

    @contextmanager
    def outside_regions(self) -> Iterator[None]:
        """Emit in the function's own block, where affine loops want their symbols."""
        if self._outermost is None:
            yield
            return
        saved = self._anchor, self._casts, self.index.known
        self._anchor, self._casts, self.index.known = self._outermost, {}, {}
        try:
            with ir.InsertionPoint(self._outermost):
                yield
        finally:
            self._anchor, self._casts, self.index.known = saved

    def op(self, name: str, *args: Any, **kwargs: Any) -> Any:
        operands = schemas.bind(name, args, kwargs)
        if self.intercept and (replacement := self.intercept(name, operands)) is not NotImplemented:
            return replacement
        if name not in INFERENCE:
            raise UnsupportedError(f"the op builder cannot infer the result of {name}")
        inferred = INFERENCE[name](*operands)
        types = [inferred] if isinstance(inferred, TensorType) else inferred
        op = self.emit(name, operands, schemas.operand_types(name), [torch_tensor_type(*type_) for type_ in types])
        results = [Tensor(value, *type_) for value, type_ in zip(op.results, types, strict=True)]
        return results[0] if isinstance(inferred, TensorType) else results

    def emit(
        self, name: str, operands: Sequence[Any], kinds: Sequence[str], types: Sequence[ir.Type], opaque: bool = False
    ) -> ir.Operation:
        """An op with given result types; a `torch.operator` if the dialect does not know it, or on request."""
        is_known = schemas.in_dialect(name) and not opaque
        if is_known:  # the dialect has no boolean Scalar
            pairs = zip(operands, kinds, strict=True)
            operands = [int(x) if isinstance(x, bool) and "number" in kind else x for x, kind in pairs]
        values = [self.operand(*pair) for pair in zip(operands, kinds, strict=True)]
        if is_known:
            return ir.Operation.create(f"torch.{name}", types, values)
        return ir.Operation.create("torch.operator", types, values, {"name": ir.StringAttr.get(f"torch.{name}")})

    def literal(self, data: np.ndarray) -> Tensor:
        dtype = dtypes.lookup(data.dtype.name)
        if dtype.is_complex:
            pairs, type_ = self.literal(literals.as_pairs(data)), torch_tensor_type(data.shape, dtype)
            return Tensor(self.emit("aten.view_as_complex", [pairs], ["Tensor"], [type_]).result, data.shape, dtype)
        attribute = literals.to_attribute(data, signless=self.builtin)
        if self.builtin:
            return Tensor(create("arith.constant", attribute.type, value=attribute), data.shape, dtype)
        value = create("torch.vtensor.literal", torch_tensor_type(data.shape, dtype), value=attribute)
        return Tensor(value, data.shape, dtype)

    def adopt(self, value: ir.Value) -> Tensor:
        """A result that we have no formulas for: each dynamic size becomes a new symbol."""
        sizes, dtype = read_tensor_type(value.type)
        serial = len(self.size_sources)
        tensor = Tensor(value, [symbol(f"_{serial}_{dim}") if n is None else n for dim, n in enumerate(sizes)], dtype)
        self._note_sizes(tensor, tensor.shape)
        return tensor

    def require(self, condition: Size, message: str) -> None:
        if is_nonnegative(condition):
            return
        if isinstance(condition, int):
            raise ValueError(f"expected {message}")
        if symbols(condition) <= self._input_symbols and not self._is_conditional:
            self.guards.setdefault(condition, Guard(condition, message))
        elif self.builtin:
            operands, at_least = [self.index(condition), self.index(0)], integer(int(CmpIPredicate.sge))
            self.assertion(create("arith.cmpi", ir.IntegerType.get_signless(1), operands, predicate=at_least), message)
        else:
            operands = [self.integer(condition), self.integer(0)]
            self.assertion(create("torch.aten.ge.int", torch_type("bool"), operands), message)

    def assertion(self, holds: ir.Value, message: str) -> None:
        name, key = ("cf.assert", "msg") if self.builtin else ("torch.runtime.assert", "message")
        create(name, None, [holds], **{key: ir.StringAttr.get(message)})

    def operand(self, value: Any, kind: str) -> ir.Value:
        """`value` in the torch dialect, where the schema asks for `kind`."""
        kind = kind.removeprefix("Optional[")[:-1] if kind.startswith("Optional[") else kind
        if isinstance(value, Tensor):
            return self.as_torch(value)
        if isinstance(value, Number):
            if kind == "bool":
                return create("torch.aten.Bool.Tensor", torch_type("bool"), [self.as_torch(value.tensor)])
            type_ = torch_type("float" if number_dtype(value).is_float else "int")
            return create("torch.aten.item", type_, [self.as_torch(value.tensor)])
        if isinstance(value, list | tuple):
            element = kind.removeprefix("List[")[:-1]
            items = [self.operand(item, element) for item in value]
            type_ = torch_type(f"list<{_TORCH_TYPES.get(element, element)}>")
            return create("torch.prim.ListConstruct", type_, items)
        if value is not None and kind.startswith("List["):
            return self.operand([value], kind)
        if isinstance(value, complex):
            return self.emit(COMPLEX_NUMBER, [value.real, value.imag], ["float"] * 2, [torch_type("number")]).result
        if isinstance(value, DType):
            return self.integer(value.code)
        if isinstance(value, int | float) and kind in ("float", "bool"):
            value = float(value) if kind == "float" else bool(value)
        if isinstance(value, Formula) or type(value) is int:
            return self.integer(value)
        return self._constant(value, kind)

    def as_own(self, tensor: Tensor) -> ir.Value:
        """In the kind of type that this function has."""
        return self.as_builtin(tensor) if self.builtin else self.as_torch(tensor)

    def as_torch(self, tensor: Tensor) -> ir.Value:
        if not isinstance(tensor.value.type, ir.RankedTensorType):
            return tensor.value
        return self._cast(tensor.value, "from", torch_tensor_type(tensor.shape, tensor.dtype))

    def as_builtin(self, tensor: Tensor) -> ir.Value:
        if isinstance(tensor.value.type, ir.RankedTensorType):
            return tensor.value
        return self._cast(tensor.value, "to", builtin_tensor_type(tensor.shape, tensor.dtype))

    def at_function_level(self) -> ir.InsertionPoint:
        return ir.InsertionPoint(self._block if self._anchor is None else self._anchor)

    @contextmanager
    def inside(self, op: ir.Operation, block: ir.Block) -> Iterator[None]:
        """Fill a block of `op`, while what is shared still goes in front of it."""
        outer = self._anchor
        self._anchor = op if outer is None else outer
        try:
            with ir.InsertionPoint(block):
                yield
        finally:
            self._anchor = outer

    def _cast(self, value: ir.Value, direction: str, type_: ir.Type) -> ir.Value:
        if value not in self._casts:
            with self.at_function_level():
                self._casts[value] = create(f"torch_c.{direction}_builtin_tensor", type_, [value])
        return self._casts[value]

    def _constant(self, value: Any, kind: str) -> ir.Value:
        key = repr((value, kind == "Device"))
        if key not in self._constants:
            if value is None:
                name, type_, attributes = "none", "none", {}
            elif isinstance(value, bool):
                name, type_, attributes = "bool", "bool", {"value": ir.BoolAttr.get(value)}
            elif isinstance(value, float):
                name, type_, attributes = "float", "float", {"value": ir.FloatAttr.get_f64(value)}
            elif isinstance(value, str):
                name, type_ = ("device", "Device") if kind == "Device" else ("str", "str")
                attributes = {"value": ir.StringAttr.get(value)}
            else:
                raise UnsupportedError(f"an operand of type {type(value).__name__} is not supported")
            with self.at_function_level():
                self._constants[key] = create(f"torch.constant.{name}", torch_type(type_), **attributes)
        return self._constants[key]

    def _argument_type(self, spec: Spec) -> ir.Type:
        if spec.number is not None:
            return ir.IntegerType.get_signless(64) if self.builtin else torch_type("int")
        return (builtin_tensor_type if self.builtin else torch_tensor_type)(spec.shape, spec.dtype)

    def _argument(self, value: ir.Value, spec: Spec) -> Tensor | Size:
        if spec.number is not None:
            self._note_sizes(value, spec.sizes)
            return spec.number
        tensor = Tensor(value, spec.shape, spec.dtype)
        self._note_sizes(tensor, spec.sizes)
        return tensor

    def _note_sizes(self, source: Tensor | ir.Value, sizes: Sequence[Size]) -> None:
        for dim, size in enumerate(sizes):
            unknown = symbols(size) - self.size_sources.keys()
            if len(unknown) == 1 and (slope := coefficient(size, *unknown)) is not None:
                (name,) = unknown
                measured = size if size == name.formula else symbol(f"_size_of_{name}")
                solution = (measured - substitute(size, {name: 0})) // slope
                self.size_sources[name] = (source, dim, measured, solution)


def _argument_attributes(spec: Spec) -> dict[str, ir.Attribute]:
    attributes = {"confluir.name": ir.StringAttr.get(spec.name)}
    if any(symbols(size) for size in spec.sizes):
        attributes["confluir.sizes"] = ir.StringAttr.get(str(list(spec.sizes)))
    return attributes
