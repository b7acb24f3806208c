"""The fallback, and the reference for the other families: an op as upstream's plain loops, with bounds checks."""

from collections.abc import Sequence
from dataclasses import replace

from torch_mlir import ir
from torch_mlir.dialects import func, llvm

from confluir.codegen.graph.nodes import Node
from confluir.codegen.graph.producers import PlainLoops
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.steps import Step
from confluir.codegen.llvm.builder import WORD, Code, Pointer, Value, passthrough
from confluir.codegen.llvm.frame import Frame
from confluir.codegen.llvm.scope import Scope
from confluir.codegen.read.plain import is_scalar_constant
from confluir.codegen.read.scalars import describe_assertion
from confluir.formula import Symbol, row_major_strides
from confluir.ir import locations
from confluir.ir.context import captured_values, clone, create, nested_ops
from confluir.ir.passes import run_passes
from confluir.ir.types import is_tensor
from confluir.runtime.abi import Check, Slot

_TO_BRANCHES = [
    "func.func(convert-elementwise-to-linalg)",
    "one-shot-bufferize{allow-return-allocs-from-loops}",
    "canonicalize,cse,canonicalize",
    "buffer-deallocation-pipeline,convert-bufferization-to-memref",
    "func.func(refback-munge-memref-copy,tm-tensor-to-loops,convert-linalg-to-loops)",  # the wheel lacks memrefCopy
    "expand-strided-metadata,lower-affine",
    "generate-runtime-verification{verbose-level=0}",
    "canonicalize,lower-affine,convert-scf-to-cf",
]
TO_LLVM = [
    "math-extend-to-supported-types,arith-emulate-unsupported-floats{source-types=bf16 target-type=f32}",
    "math-expand-ops{ops=rsqrt}",  # it would become a call that only the newest C libraries answer
    "convert-math-to-funcs,convert-math-to-libm,arith-expand{include-bf16=true}",
    "convert-scf-to-cf,convert-to-llvm,reconcile-unrealized-casts",
]
_OURS = "confluir check "


def emit_plain(steps: dict[str, Step], symbols: Sequence[Symbol], checks: list[Check], isa: Isa) -> ir.Module:
    code = Code(isa)
    for name, step in steps.items():
        _outline(code, name, step, symbols, checks)
    module = run_passes(_without_tm_tensor_values(code.module), _TO_BRANCHES)
    for function in (op for op in module.body if op.operation.name == "func.func"):
        function.attributes["llvm.passthrough"] = passthrough(isa)
        function.attributes["no_inline"] = ir.UnitAttr.get()
        for op in [op for op in nested_ops(function) if op.name == "cf.assert"]:
            if function.attributes["sym_name"].value in steps:
                _return_on_failure(code, op, function, checks)
            else:  # upstream's helper for deallocation, whose accesses are its own
                op.erase()
    return module


def _without_tm_tensor_values(module: ir.Module) -> ir.Module:
    """Their own pass gives those ops fresh buffers, but does not say so, and one-shot bufferization has to know."""
    if not any(op.name.startswith("tm_tensor.") for op in nested_ops(module.operation)):
        return module
    module = run_passes(module, ["func.func(tm-tensor-bufferize)"])
    for op in nested_ops(module.operation):
        if op.name == "bufferization.to_tensor":
            op.attributes["restrict"] = ir.UnitAttr.get()
    return module


def _outline(code: Code, name: str, step: Step, symbols: Sequence[Symbol], checks: list[Check]) -> None:
    kernel = step.kernel
    assert isinstance(kernel, PlainLoops)
    types = [code.pointer, code.type(WORD), code.pointer]
    block = func.FuncOp(name, (types, []), ip=ir.InsertionPoint(code.module.body)).add_entry_block()
    with code.filling(block), kernel.op.location:
        frame = Frame.of_kernel(
            code, Pointer(code, block.arguments[0], WORD), len(step.buffers), step.sizes, symbols, checks
        )
        scope = Scope(frame)
        pairs = zip([*kernel.inputs, *kernel.outputs], [*kernel.values, *kernel.op.results], frame.buffers, strict=True)
        buffers = [_memref(scope, node, value.type, pointer) for node, value, pointer in pairs]
        sources, destinations = dict(zip(kernel.values, buffers, strict=False)), buffers[len(kernel.inputs) :]

        values = {value: _read(buffer, value.type) for value, buffer in sources.items()}
        values |= {v: clone(v.owner, {}).result for v in captured_values(kernel.op) if is_scalar_constant(v)}
        starts = {}
        for start, destination, node in zip(kernel.starts, destinations, step.buffers[len(sources) :], strict=True):
            if start is not None:  # so that the op works in place, in our memory
                if step.buffers[kernel.values.index(kernel.op.operands[start])] is not node:
                    create("memref.copy", None, [sources[kernel.op.operands[start]], destination])
                starts[start] = _read(destination, kernel.op.operands[start].type, writable=ir.UnitAttr.get())
        copy = clone(kernel.op, values)
        for start, value in starts.items():
            copy.operands[start] = value
        for op in (op for op in nested_ops(copy) if op.name == "cf.assert"):
            number = frame.number_of(replace(describe_assertion(op)[0], inputs=kernel.checked_inputs))
            op.attributes["msg"] = ir.StringAttr.get(f"{_OURS}{number} index")
        for result, destination in zip(copy.results, destinations, strict=True):
            _write(result, destination)
        func.ReturnOp([])


def _memref(scope: Scope, node: Node, type_: ir.Type, pointer: Pointer) -> ir.Value:
    """Builds the descriptor by hand; the cast to a memref cancels against the lowering's own."""
    code, rank = scope.code, len(node.shape)
    word = code.type(WORD)
    fields = [code.pointer, code.pointer, word] + [llvm.ArrayType.get(word, rank)] * (2 if rank else 0)
    entries: dict[tuple[int, ...], ir.Value] = {(0,): pointer.ssa, (1,): pointer.ssa, (2,): code.word(0).ssa}
    for field, sizes in ((3, node.shape), (4, row_major_strides(node.shape))):
        entries |= {(field, dim): scope.size(size).ssa for dim, size in enumerate(sizes)}
    descriptor = create("llvm.mlir.poison", llvm.StructType.get_literal(fields))
    for position, value in entries.items():
        descriptor = create(
            "llvm.insertvalue", descriptor.type, [descriptor, value], position=ir.DenseI64ArrayAttr.get(position)
        )
    memref = ir.MemRefType.get(type_.shape, type_.element_type) if is_tensor(type_) else ir.MemRefType.get([], type_)
    return create("builtin.unrealized_conversion_cast", memref, [descriptor])


def _read(buffer: ir.Value, type_: ir.Type, **attributes: ir.Attribute) -> ir.Value:
    if not is_tensor(type_):
        return create("memref.load", type_, [buffer])
    return create("bufferization.to_tensor", type_, [buffer], restrict=ir.UnitAttr.get(), **attributes)


def _write(value: ir.Value, buffer: ir.Value) -> None:
    if is_tensor(value.type):
        create("bufferization.materialize_in_destination", None, [value, buffer], writable=ir.UnitAttr.get())
    else:
        create("memref.store", None, [value, buffer])


def _return_on_failure(code: Code, op: ir.Operation, function: ir.OpView, checks: list[Check]) -> None:
    """A failed `cf.assert` would abort the process, so record the failure and leave the kernel."""
    message, reported = op.attributes["msg"].value, describe_assertion(op)[1]
    if message.startswith(_OURS):
        number = int(message.split()[2])
        if checks[number - 1].reports_values and not reported:  # upstream has rewritten the comparison
            checks[number - 1] = replace(checks[number - 1], reports_values=False)
    else:
        checks.append(Check("an access is out of bounds", locations.describe(op.location), (), False))
        number = len(checks)
    block = op.block
    failed, passed = block.create_after(), block.create_after()
    following = list(block.operations)
    for later in following[[other.operation for other in following].index(op) + 1 :]:
        passed.append(later)
    with code.filling(failed):
        context = Pointer(code, function.regions[0].blocks[0].arguments[0], WORD).load_pointer()
        values = [code.word(number), *(Value(code, value, WORD) for value in reported)]
        for slot, value in zip((Slot.CHECK, Slot.OFFENDER, Slot.LIMIT), values, strict=False):
            (context + slot).store(value)
        (context + Slot.FAILURES).store(1)
        func.ReturnOp([])
    sizes = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 0, 0])}
    ir.Operation.create("cf.cond_br", [], [op.operands[0]], sizes, [passed, failed], ip=ir.InsertionPoint(block))
    op.erase()
