"""A thin layer over MLIR's builders: values with operators, structured control flow, and memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import llvm, scf

from confluir import dtypes
from confluir.codegen.isa import Intrinsic, Isa
from confluir.dtypes import DType
from confluir.ir.arithmetic import Arithmetic, by_kind
from confluir.ir.context import create
from confluir.ir.types import element_type, integer
from confluir.runtime.abi import CACHE_LINE

WORD = dtypes.int64
_DYNAMIC_INDEX = -(1 << 31)
_EFFORT_OF_FUNCTION = 100
_NO_UNROLLING = (
    "#llvm.loop_annotation<vectorize = <disable = true>, interleave = <count = 1 : i32>, unroll = <disable = true>>"
)
_FULL_UNROLLING = _NO_UNROLLING.replace("unroll = <disable", "unroll = <full")


class Value(Arithmetic):
    """A scalar, or a vector of `width` lanes. A scalar that meets a vector is broadcast. Integers count as signed."""

    def __init__(self, code: Code, ssa: ir.Value, dtype: DType, width: int = 0) -> None:
        self.code, self.ssa, self.dtype, self.width = code, ssa, dtype, width

    @property
    def kind(self) -> str:
        return "float" if self.dtype.is_float else "int"

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype, self.width)

    def spread(self, width: int) -> Value:
        if self.width or not width:
            return self
        return self.code.value("vector.broadcast", self.dtype, width, [self.ssa])

    def apply(self, name: str, *others: Value | float, dtype: DType | None = None, **attributes: Any) -> Value:
        operands = [self, *map(self.like, others)]
        width, dtype = max(operand.width for operand in operands), dtype or self.dtype
        values = [operand.spread(width).ssa for operand in operands]
        return self.code.value(name, dtype, width, values, **attributes)

    def convert(self, name: str, dtype: DType) -> Value:
        return self.apply(f"arith.{name}", dtype=dtype)

    def reinterpreted(self, dtype: DType, width: int) -> Value:
        """The same bits, in lanes of another size."""
        return self.code.value("llvm.bitcast", dtype, width, [self.ssa])

    def multiply_add(self, factor: Value | float, addend: Value | float) -> Value:
        if self.dtype.is_float and self.code.isa.has_fma:
            return self.apply("math.fma", factor, addend)
        return self * factor + addend

    def minimum(self, other: Value | float) -> Value:
        """Keeps `self` if either is NaN, which is what the instruction does."""
        return (self > other).select(self.like(other), self)

    def maximum(self, other: Value | float) -> Value:
        return (self < other).select(self.like(other), self)

    def in_vector_register(self) -> Value:
        """For Arm. It costs no instruction, and hides from LLVM where the value comes from."""
        return Value(self.code, llvm.InlineAsmOp(self.ssa.type, [self.ssa], "", "=w,0").res, self.dtype, self.width)

    def lane(self, position: Value | int) -> Value:
        return self.code.value("llvm.extractelement", self.dtype, 0, [self.ssa, self.code.word(position).ssa])

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        mask = ir.DenseI64ArrayAttr.get(list(lanes))
        return self.code.value("vector.shuffle", self.dtype, len(lanes), [self.ssa, other.ssa], mask=mask)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes, whose number is a power of two, by halving."""
        value = self
        while value.width > 1:
            half = value.width // 2
            value = combine(value.shuffle(value, range(half)), value.shuffle(value, range(half, 2 * half)))
        return value.lane(0) if value.width else value

    def any(self) -> Value:
        return self.code.value("llvm.intr.vector.reduce.or", dtypes.bool_, 0, [self.ssa]) if self.width else self

    # For integers that are not negative.
    __truediv__ = by_kind("divf", "divui", "divui", "divui")
    __mod__ = by_kind("remf", "remui", "remui", "remui")


class Pointer:
    """An address, counted in elements of `dtype`."""

    def __init__(self, code: Code, ssa: ir.Value, dtype: DType) -> None:
        self.code, self.ssa, self.dtype = code, ssa, dtype

    def of(self, dtype: DType) -> Pointer:
        return Pointer(self.code, self.ssa, dtype)

    def __add__(self, offset: Value | int) -> Pointer:
        """With a vector of offsets the result is a vector of addresses."""
        index = self.code.word(offset)
        self.code.effort += 1
        type_ = ir.VectorType.get([index.width], self.code.pointer) if index.width else self.code.pointer
        indices, element = ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]), ir.TypeAttr.get(self.code.type(self.dtype))
        ssa = create("llvm.getelementptr", type_, [self.ssa, index.ssa], rawConstantIndices=indices, elem_type=element)
        return Pointer(self.code, ssa, self.dtype)

    def load(self, width: int = 0, mask: Value | None = None) -> Value:
        """Lanes that are masked off read as zero, and their addresses are not touched."""
        is_gather = isinstance(self.ssa.type, ir.VectorType)
        if mask is None and not is_gather:
            return self.code.value("llvm.load", self.dtype, width, [self.ssa], alignment=self._alignment(64))
        operands = [self.ssa, self._mask(mask, width), self.code.constant(0, self.dtype, width).ssa]
        name = "llvm.intr.masked.gather" if is_gather else "llvm.intr.masked.load"
        return self.code.value(name, self.dtype, width, operands, alignment=self._alignment(32))

    def store(self, value: Value | int, mask: Value | None = None) -> None:
        value = value if isinstance(value, Value) else self.code.constant(value, self.dtype)
        if isinstance(self.ssa.type, ir.VectorType):
            operands = [value.ssa, self.ssa, self._mask(mask, value.width)]
            create("llvm.intr.masked.scatter", None, operands, alignment=self._alignment(32))
        elif mask is None:
            create("llvm.store", None, [value.ssa, self.ssa], alignment=self._alignment(64))
        else:
            create("llvm.intr.masked.store", None, [value.ssa, self.ssa, mask.ssa], alignment=self._alignment(32))

    def store_past_cache(self, vector: Value) -> None:
        """If the address is aligned for that. A fence has to follow the last such store."""

        def bypass() -> None:
            create(
                "llvm.store", None, [vector.ssa, self.ssa], alignment=integer(CACHE_LINE), nontemporal=ir.UnitAttr.get()
            )

        self.code.branch((self.address & (CACHE_LINE - 1)) == 0, bypass, lambda: self.store(vector))

    def copy_from(self, source: Pointer, count: int) -> None:
        """LLVM makes a few moves of a short copy."""
        llvm.MemcpyOp(self.ssa, source.ssa, self.code.word(count * self.dtype.itemsize).ssa, False)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        return Pointer(
            self.code, create("llvm.select", self.code.pointer, [condition.ssa, other.ssa, self.ssa]), self.dtype
        )

    @property
    def address(self) -> Value:
        return self.code.value("llvm.ptrtoint", WORD, 0, [self.ssa])

    def load_pointer(self, dtype: DType = WORD) -> Pointer:
        return Pointer(self.code, create("llvm.load", self.code.pointer, [self.ssa]), dtype)

    def store_pointer(self, pointer: Pointer) -> None:
        create("llvm.store", None, [pointer.ssa, self.ssa])

    def prefetch(self, level: int) -> None:
        llvm.Prefetch(self.ssa, 0, 4 - level, 1)

    def atomic_load(self) -> Value:
        ssa = llvm.LoadOp(self.code.type(WORD), self.ssa, alignment=8, ordering=llvm.AtomicOrdering.acquire).result
        return Value(self.code, ssa, WORD)

    def atomic_store(self, value: Value | int) -> None:
        llvm.StoreOp(self.code.word(value).ssa, self.ssa, alignment=8, ordering=llvm.AtomicOrdering.release)

    def atomic(self, operation: str, value: Value | int) -> Value:
        """`add` or `xchg`; returns what was there before."""
        op = llvm.AtomicRMWOp(
            llvm.AtomicBinOp[operation], self.ssa, self.code.word(value).ssa, llvm.AtomicOrdering.acq_rel
        )
        return Value(self.code, op.result, WORD)

    def _alignment(self, bits: int) -> ir.Attribute:
        return integer(self.dtype.bits // 8, bits)

    def _mask(self, mask: Value | None, width: int) -> ir.Value:
        return (self.code.constant(1, dtypes.bool_, width) if mask is None else mask).ssa


Parameters = Sequence[type[Pointer | Value]]  # of a function: each is a pointer or a word


class Code:
    """One module that is being emitted for `isa`."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.module = ir.Module.create()
        self.pointer = llvm.PointerType.get()
        self.functions: list[str] = []
        self.effort = 0  # roughly what LLVM will have to do, counted in values
        self._types: dict[tuple[DType, int], ir.Type] = {}
        self._declared: dict[str, llvm.LLVMFuncOp] = {}
        self._constants: dict[tuple[str, DType, int], Value] = {}
        self._entry: ir.Block = None

    def type(self, dtype: DType, width: int = 0) -> ir.Type:
        if (dtype, width) not in self._types:
            self._types[dtype, width] = (
                ir.VectorType.get([width], element_type(dtype)) if width else element_type(dtype)
            )
        return self._types[dtype, width]

    def value(self, op: str, dtype: DType, width: int, operands: Sequence[ir.Value], /, **attributes: Any) -> Value:
        self.effort += 1
        return Value(self, create(op, self.type(dtype, width), operands, **attributes), dtype, width)

    @contextmanager
    def function(
        self,
        name: str,
        parameters: Parameters,
        *,
        exported: bool = True,
        has_result: bool = False,
        is_scalar: bool = False,
    ) -> Iterator[list[Any]]:
        """One that has a result, which is a word, has to end in `give_result`.

        With `is_scalar`, LLVM does not look for vectors in it, which takes long in a long block.
        """
        self.effort += _EFFORT_OF_FUNCTION
        if name in self._declared:  # an earlier function refers to it
            self._declared[name].erase()
        op = self._declare(name, self._parameter_types(parameters), self.type(WORD) if has_result else None)
        # The engine adds a wrapper for each function; inlining into it would double the work.
        op.no_inline = op.no_unwind = True
        op.attributes["passthrough"] = passthrough(self.isa, *["noimplicitfloat"] * is_scalar)
        if exported:
            self.functions.append(name)
        else:
            op.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
        with self.filling(op.regions[0].blocks.append(*self._parameter_types(parameters))):
            yield [kind(self, ssa, WORD) for kind, ssa in zip(parameters, self._entry.arguments, strict=True)]
            if not has_result:
                create("llvm.return")

    def give_result(self, value: Value) -> None:
        create("llvm.return", None, [value.ssa])

    def filling(self, block: ir.Block) -> ir.InsertionPoint:
        """Emit into `block`, at whose start the constants go."""
        self._entry, self._constants = block, {}
        return ir.InsertionPoint(block)

    def constant(self, number: float | tuple[int, ...], dtype: DType, width: int = 0) -> Value:
        """A tuple gives each lane a value of its own."""
        key = repr(number), dtype, width
        if key not in self._constants:
            numbers: Any = number if isinstance(number, tuple) else [number]
            scalar = self.type(dtype)
            items = [ir.FloatAttr.get(scalar, n) if dtype.is_float else integer(int(n), dtype.bits) for n in numbers]
            attribute = ir.DenseElementsAttr.get(items, self.type(dtype, width)) if width else items[0]
            with ir.InsertionPoint.at_block_begin(self._entry):
                self._constants[key] = self.value("arith.constant", dtype, width, [], value=attribute)
        return self._constants[key]

    def word(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value, WORD)

    def stack(self, count: int, dtype: DType) -> Pointer:
        with ir.InsertionPoint.at_block_begin(self._entry):
            size = create("arith.constant", self.type(WORD), value=integer(count))
            return Pointer(self, llvm.AllocaOp(self.pointer, size, self.type(dtype), alignment=64).result, dtype)

    def loop(
        self,
        start: Value | int,
        end: Value | int,
        step: Value | int,
        body: Callable[..., Sequence[Value] | None],
        carried: Sequence[Value] = (),
        *,
        unrolled: bool = False,
    ) -> list[Value]:
        """`body` takes the counter and the carried values, and returns their next ones."""
        op = scf.ForOp(*(self.word(bound).ssa for bound in (start, end, step)), [value.ssa for value in carried])
        # Loops come out of the emitters as they are meant to run; LLVM's attempts on them only cost compile time.
        op.attributes["loop_annotation"] = ir.Attribute.parse(_FULL_UNROLLING if unrolled else _NO_UNROLLING)
        with ir.InsertionPoint(op.body):
            results = body(Value(self, op.induction_variable, WORD), *self._retyped(op.inner_iter_args, carried))
            scf.YieldOp([value.ssa for value in results or ()])
        return self._retyped(op.results, carried)

    def repeat(self, body: Callable[..., Sequence[Value]], carried: Sequence[Value] = ()) -> list[Value]:
        """Run `body` for as long as the first value that it returns is true; the others are carried."""
        types = [value.ssa.type for value in carried]
        op = scf.WhileOp(types, [value.ssa for value in carried])
        before, after = op.before.blocks.append(*types), op.after.blocks.append(*types)
        with ir.InsertionPoint(before):
            again, *results = body(*self._retyped(before.arguments, carried))
            scf.ConditionOp(again.ssa, [value.ssa for value in results])
        with ir.InsertionPoint(after):
            scf.YieldOp(list(after.arguments))
        return self._retyped(op.results, carried)

    def branch(
        self,
        condition: Value,
        then: Callable[[], Any],
        otherwise: Callable[[], Any] | None = None,
        results: Sequence[tuple[DType, int]] = (),
    ) -> list[Value]:
        op = scf.IfOp(condition.ssa, [self.type(*result) for result in results], has_else=otherwise is not None)
        for region, body in zip(op.regions, filter(None, (then, otherwise)), strict=False):
            with ir.InsertionPoint(region.blocks[0]):
                values = body()
                scf.YieldOp([value.ssa for value in values] if results else [])
        return [Value(self, ssa, *result) for ssa, result in zip(op.results, results, strict=True)]

    def call(
        self, callee: str | Pointer, *arguments: Value | Pointer, result: DType | None = None, width: int = 0
    ) -> Any:
        """A name that is not defined here is looked up in the other objects and then in the C library."""
        values, type_ = [argument.ssa for argument in arguments], None if result is None else self.type(result, width)
        if isinstance(callee, Pointer):
            op = llvm.CallOp(type_, [callee.ssa, *values], [], [])
        elif callee.startswith("llvm."):
            op = llvm.CallIntrinsicOp(type_, callee, values, [], [])
        else:
            if callee not in self._declared:
                self._declare(callee, [value.type for value in values], type_)
            op = llvm.CallOp(type_, values, [], [], callee=callee)
        return None if result is None else Value(self, op.results[0], result, width)

    def call_intrinsic(self, intrinsic: Intrinsic, inputs: Sequence[Value], like: Value) -> Value:
        """Its result has the type of `like`."""
        operands = [inputs[number] for number in intrinsic.operands]
        operands += [self.constant(*constant) for constant in intrinsic.constants]
        return self.call(intrinsic.name, *operands, result=like.dtype, width=like.width)

    def execute(self, intrinsic: Intrinsic) -> None:
        """One that has neither inputs nor a result."""
        self.call(intrinsic.name, *(self.constant(*constant) for constant in intrinsic.constants))

    def vacate_vector_registers(self) -> None:
        """No value stays in one across this point. It costs no instruction."""
        clobbers = ",".join(f"~{{{self.isa.register_prefix}{number}}}" for number in range(self.isa.registers))
        llvm.InlineAsmOp(None, [], "", clobbers, has_side_effects=True)

    def address_of(self, function: str, parameters: Parameters = ()) -> Pointer:
        """`parameters` are needed for a function that is not yet defined here."""
        if function not in self._declared:
            self._declare(function, self._parameter_types(parameters), None)
        return Pointer(
            self, create("llvm.mlir.addressof", self.pointer, global_name=ir.FlatSymbolRefAttr.get(function)), WORD
        )

    def _declare(self, name: str, parameters: Sequence[ir.Type], result: ir.Type | None) -> llvm.LLVMFuncOp:
        signature = ir.TypeAttr.get(llvm.FunctionType.get(result or ir.Type.parse("!llvm.void"), parameters))
        self._declared[name] = llvm.LLVMFuncOp(name, signature, ip=ir.InsertionPoint(self.module.body))
        return self._declared[name]

    def _parameter_types(self, parameters: Parameters) -> list[ir.Type]:
        return [self.pointer if kind is Pointer else self.type(WORD) for kind in parameters]

    def _retyped(self, values: Sequence[ir.Value], models: Sequence[Value]) -> list[Value]:
        return [Value(self, ssa, model.dtype, model.width) for ssa, model in zip(values, models, strict=True)]


def passthrough(isa: Isa, *flags: str) -> ir.Attribute:
    """Function attributes that override the engine's choice, which is always the host's CPU."""
    width = str(isa.vector_bits)
    features = ",".join(f"+{feature}" for feature in isa.llvm_features)
    pairs = {"target-cpu": isa.cpu, "target-features": features, "tune-cpu": "generic"}
    pairs |= {"prefer-vector-width": width, "min-legal-vector-width": width}
    settings = [ir.ArrayAttr.get([ir.StringAttr.get(text) for text in pair]) for pair in pairs.items()]
    return ir.ArrayAttr.get([*map(ir.StringAttr.get, flags), *settings])
