"""Reads a function in linalg on tensors as a graph of expressions, with every size as a formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from confluir import dtypes
from confluir.codegen import expr
from confluir.codegen.expr import Expr, Reduction
from confluir.codegen.folding import apply, as_condition
from confluir.codegen.graph import Node, PlainLoops, define, dense_copy, fresh_index, variables_of
from confluir.codegen.large_reductions import in_two_stages
from confluir.codegen.read_scalars import ScalarReader, Unreadable, evaluate_map
from confluir.codegen.read_tensors import TensorOp
from confluir.codegen.reductions import identity
from confluir.errors import CompileError, UnsupportedError
from confluir.formula import Size, is_equal, is_nonnegative, maximum, product, row_major_strides, symbols
from confluir.ir import locations
from confluir.ir.context import captured_values, main_function, nested_ops
from confluir.ir.types import is_tensor, read_tensor_type, scalar_dtype
from confluir.lowering.unit import Unit
from confluir.lowering.unsupported import Refusal, refuse
from confluir.runtime.signature import Guard

_PLAIN_DIALECTS = ("arith.", "math.", "linalg.", "tensor.", "scf.", "affine.", "cf.assert", "tm_tensor.")


@dataclass(frozen=True)
class Graph:
    arguments: list[Node]
    results: list[Node]
    assertions: list[Node]  # computed for their checks alone
    guards: tuple[Guard, ...]


def read(unit: Unit, *, plain_loops: bool = False) -> Graph:
    """With `plain_loops` every op is left to upstream, which gives the reference that the emitters are tested on."""
    return _Reader(plain_loops).function(unit)


class _Reader:
    def __init__(self, plain_loops: bool) -> None:
        self._plain_loops = plain_loops
        self._values: dict[ir.Value, Any] = {}
        self._guards: dict[Size, Guard] = {}
        self._assertions: list[Node] = []
        self._where = locations.UNKNOWN

    def function(self, unit: Unit) -> Graph:
        block = main_function(unit.module).regions[0].blocks[0]
        varying = len(unit.arguments) - len(unit.weights)
        arguments = []
        for slot, (value, spec) in enumerate(zip(block.arguments, unit.arguments, strict=True)):
            node = Node(spec.shape, dtypes.lookup(spec.dtype.signless), spec.name, frozen=slot >= varying)
            node.slot, node.strides = slot - varying * node.frozen, row_major_strides(spec.shape)
            arguments.append(node)
            self._values[value] = node if spec.number is None else expr.index(spec.number)

        *body, terminator = block.operations
        refusals = []
        for op in (view.operation for view in body):
            self._where = locations.describe(op.location)
            try:
                self._op(op)
            except UnsupportedError as error:
                refusals.append(Refusal(op.name, self._where, str(error)))
            except KeyError:
                if not refusals:  # otherwise the op merely follows a refused one
                    raise
        if refusals:
            raise refuse(refusals, "native code")

        results = [dense_copy(self._values[value]) for value in terminator.operands]
        for slot, node in enumerate(results, varying):
            node.slot, node.frozen = slot, False
        return Graph(arguments, results, self._assertions, tuple(self._guards.values()))

    def _op(self, op: ir.Operation) -> None:
        try:
            if op.name == "linalg.generic":
                nodes = self._generic(op)
            elif len(op.results) == 1 and is_tensor(op.result.type):
                shape, element = TensorOp(op, self._values, self._require).read()
                nodes = [define(shape, self._where, element)]
            else:
                return self._scalar(op)
        except Unreadable:
            return self._plain(op, None)
        for size in (size for node in nodes for size in node.shape if op.name in ("tensor.empty", "tensor.generate")):
            self._require(size, f"a size of {size} to be at least 0")
        if self._plain_loops and op.name not in ("arith.constant", "tensor.empty", "linalg.fill"):
            return self._plain(op, [node.shape for node in nodes])
        self._values.update(zip(op.results, nodes, strict=True))

    def _scalar(self, op: ir.Operation) -> None:
        reader = ScalarReader(self._values)
        reader.read(op)
        for check, (condition, *_) in reader.checks:
            if (formula := as_condition(condition)) is not None:
                self._require(formula, check.message)
            else:
                self._assertions.append(dense_copy(define((), self._where, lambda _: reader.checked(condition))))  # noqa: B023

    def _require(self, condition: Size, message: str) -> None:
        if isinstance(condition, int) and condition < 0:
            raise CompileError(f"expected {message}, at {self._where}")
        if not is_nonnegative(condition):
            self._guards.setdefault(condition, Guard(condition, f"{message} (at {self._where})"))

    def _generic(self, op: ir.Operation) -> list[Node]:
        operands = [self._values[value] for value in op.operands]
        operands = [define((), self._where, lambda _, x=x: x) if isinstance(x, Expr) else x for x in operands]  # type: ignore[misc]
        maps = [attribute.value for attribute in op.attributes["indexing_maps"]]
        first_out = len(operands) - len(op.results)
        extents = self._extents(operands, maps)
        block = op.regions[0].blocks[0]

        def result(number: int) -> Node:
            out, out_map = operands[first_out + number], maps[first_out + number]
            dims = [term.position if isinstance(term, ir.AffineDimExpr) else None for term in out_map.results]
            kept = [dim for dim in dims if dim is not None]
            if len(set(kept)) < len(kept) or any(d is None and n != 1 for d, n in zip(dims, out.shape, strict=True)):
                raise Unreadable
            folded = [dim for dim in range(len(extents)) if dim not in kept]
            inner = fresh_index([extents[dim] for dim in folded])
            previous = [
                Expr("given", x.dtype, detail=expr.Given(f"out{n}", ())) for n, x in enumerate(operands[first_out:])
            ]

            def body(i: Sequence[Size], outs: Sequence[Expr] | None) -> Expr:
                known = dict(zip([*dims, *folded], [*i, *inner], strict=True))
                positions = [known[dim] for dim in range(len(extents))]
                elements = [x.at(evaluate_map(m, positions)) for x, m in zip(operands, maps, strict=True)]
                arguments = elements if outs is None else [*elements[:first_out], *outs]
                return ScalarReader(self._values, positions).block(block, arguments)[number]

            if any(extents[dim] == 0 for dim in folded):
                return out
            if not variables_of(inner):
                return define(out.shape, self._where, lambda i: body(i, None))
            total = define(out.shape, self._where, lambda i: _reduction(body(i, previous), previous[number], inner))
            total = in_two_stages(total)
            assert total.expr is not None
            combine = total.expr.detail.combine
            if out.at(total.index) is identity(combine, out.dtype):
                return total
            return define(out.shape, self._where, lambda i: apply(combine, out.dtype, (total.at(i), out.at(i))))

        return [result(number) for number in range(len(op.results))]

    def _extents(self, operands: Sequence[Node], maps: Sequence[ir.AffineMap]) -> list[Size]:
        """Each loop's extent, with guards that keep every access inside its operand."""
        pairs = list(zip(operands, maps, strict=True))
        found: dict[int, Size] = {}
        for operand, affine_map in reversed(pairs):
            for term, size in zip(affine_map.results, operand.shape, strict=True):
                if isinstance(term, ir.AffineDimExpr) and found.setdefault(term.position, size) != size:
                    self._require(is_equal(found[term.position], size), f"{found[term.position]} == {size}")
        extents = [found[dim] for dim in range(maps[0].n_dims)]
        for operand, affine_map in pairs:
            if not affine_map.is_projected_permutation:
                for last, size in zip(evaluate_map(affine_map, [n - 1 for n in extents]), operand.shape, strict=True):
                    self._require(maximum(size - 1 - last, -product(extents)), f"{last} < {size}")
        return extents

    def _plain(self, op: ir.Operation, shapes: Sequence[tuple[Size, ...]] | None) -> None:
        for inner in nested_ops(op):
            if inner.name.startswith("ml_program."):
                raise UnsupportedError("random numbers are not supported")
            if not inner.name.startswith(_PLAIN_DIALECTS):
                raise UnsupportedError(f"the code generator does not know {inner.name}")
        values = [value for value in captured_values(op) if not is_scalar_constant(value)]
        sources = [self._values[value] for value in values]
        inputs = [dense_copy(x if isinstance(x, Node) else define((), self._where, lambda _, x=x: x)) for x in sources]  # type: ignore[misc]
        plain = PlainLoops(op, values, inputs, [], [])
        for number, value in enumerate(op.results):
            start = _start_operand(op, number) if is_tensor(value.type) else None
            sizes, dtype = read_tensor_type(value.type) if is_tensor(value.type) else ((), scalar_dtype(value.type))
            if not shapes and start is None and None in sizes:
                raise UnsupportedError("the size of its result depends on data")
            shape: Any = (
                shapes[number] if shapes else sizes if start is None else self._values[op.operands[start]].shape
            )
            node = Node(
                shape, dtypes.lookup(dtype.signless), self._where, producer=plain, strides=row_major_strides(shape)
            )
            plain.outputs.append(node)
            plain.starts.append(start)
            self._values[value] = node if is_tensor(value.type) else node.load(())
        if not plain.outputs:
            raise UnsupportedError("an op that only has side effects is not supported")
        is_frozen = all(x.frozen for x in inputs) and not any(symbols(n) for x in plain.outputs for n in x.shape)
        for node in plain.outputs:
            node.frozen = is_frozen


def is_scalar_constant(value: ir.Value) -> bool:
    return (
        isinstance(value, ir.OpResult) and value.owner.operation.name == "arith.constant" and not is_tensor(value.type)
    )


def _start_operand(op: ir.Operation, result: int) -> int | None:
    """The operand that a destination-passing op updates to give this result."""
    if op.name in ("tensor.insert", "tensor.insert_slice"):
        return 1
    passes_destinations = op.name == "scf.for" or op.name.startswith(("linalg.", "tm_tensor."))
    return len(op.operands) - len(op.results) + result if passes_destinations else None


def _reduction(step: Expr, previous: Expr, inner: Sequence[Size]) -> Expr:
    """`step` must combine the previous value with a term that depends on no result."""
    if previous not in step.args or len(step.args) != 2 or identity(step.op, step.dtype) is None:
        raise Unreadable
    term = step.args[step.args[0] is previous]
    if any(part.op == "given" for part in expr.walk(term)):
        raise Unreadable
    return Expr("reduce", step.dtype, (term,), Reduction(step.op, tuple(variables_of(inner))))
