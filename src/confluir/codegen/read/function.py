"""Reads a function in linalg on tensors as a graph of expressions, with every size as a formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch_mlir import ir

from confluir import dtypes, progress
from confluir.codegen.graph import folding
from confluir.codegen.graph.checks import check_before_updating
from confluir.codegen.graph.nodes import Node, as_node, define, dense_copy, pinned_copy
from confluir.codegen.graph.padding import padded_before_widening
from confluir.codegen.read.blocks import Run
from confluir.codegen.read.control import ControlReader, is_control_flow
from confluir.codegen.read.linalg import Generic
from confluir.codegen.read.memory import MemoryReader, Window
from confluir.codegen.read.ordered import read_ordered
from confluir.codegen.read.plain import read_as_plain_loops
from confluir.codegen.read.provider import read_provider_op
from confluir.codegen.read.repeats import ops_to_read
from confluir.codegen.read.scalars import ScalarReader
from confluir.codegen.read.seeds import read_seed_op
from confluir.codegen.read.slice_writes import read_slice_write, slice_writes
from confluir.codegen.read.state import Reading, Unreadable
from confluir.codegen.read.tensors import TensorOp
from confluir.errors import UnsupportedError
from confluir.formula import Symbol, row_major_strides, symbols
from confluir.ir import locations
from confluir.ir.context import main_function
from confluir.ir.helion_dialects import READ_ONLY
from confluir.ir.types import is_tensor
from confluir.lowering.unit import Unit
from confluir.lowering.unsupported import Refusal, refuse
from confluir.runtime.signature import Guard, Spec


@dataclass(frozen=True)
class Graph:
    arguments: list[Node]
    results: list[Node]
    effects: list[Node]  # checks, stores and control flow, which have to run even if nothing reads them
    guards: tuple[Guard, ...]
    written_in_place: set[Node]  # the results that `effects` leave in the arguments that they update
    seed_words: tuple[Symbol, ...]  # none, unless it draws random numbers


def read_weights(unit: Unit) -> list[Node]:
    """Entry points share these nodes."""
    specs = unit.arguments[len(unit.arguments) - len(unit.weights) :]
    return [_argument(spec, slot, frozen=True) for slot, spec in enumerate(specs)]


def read(unit: Unit, weights: Sequence[Node], runs: Sequence[Run] = (), *, plain_loops: bool = False) -> Graph:
    """With `plain_loops` every op is left to upstream, which gives the reference that the kernels are tested on."""
    reading, function = Reading(), main_function(unit.module)
    arguments = _read_arguments(reading, unit, weights, function)
    *body, terminator = function.regions[0].blocks[0].operations
    updated = [arguments[position] for position in unit.signature.updates]
    writes, stores, refusals = {} if plain_loops else slice_writes(reading, terminator, updated), [], []
    progress.stage("reading ops")
    for op in ops_to_read(reading, body, runs, writes):
        try:
            if op.name == "tensor.insert_slice" and op.result in writes:
                stores.append(read_slice_write(reading, op))
            else:
                _read_op(reading, plain_loops, op)
        except UnsupportedError as error:
            refusals.append(Refusal(op.name, reading.where, str(error)))
        except KeyError:
            if not refusals:  # otherwise the op merely follows a refused one
                raise
    if refusals:
        raise refuse(refusals, "native code")

    results = [dense_copy(value) for value in reading.operands(terminator)]
    for slot, node in enumerate(results, len(unit.arguments) - len(unit.weights)):
        node.slot, node.frozen = slot, False
    check_before_updating([*reading.effects, *results], results[: len(updated)], stores)
    in_place = {results[number] for number in writes.values()}
    return Graph(arguments, results, reading.effects, tuple(reading.guards.values()), in_place, reading.seed_words)


def _argument(spec: Spec, slot: int, *, frozen: bool) -> Node:
    strides = spec.strides or row_major_strides(spec.shape)
    return Node(spec.shape, dtypes.lookup(spec.dtype.signless), spec.name, slot=slot, frozen=frozen, strides=strides)


def _read_arguments(reading: Reading, unit: Unit, weights: Sequence[Node], function: ir.OpView) -> list[Node]:
    varying, arguments = len(unit.arguments) - len(unit.weights), []
    for slot, (value, spec) in enumerate(zip(function.regions[0].blocks[0].arguments, unit.arguments, strict=True)):
        node = _argument(spec, slot, frozen=False) if slot < varying else weights[slot - varying]
        arguments.append(node)
        reading.values[value] = node if spec.number is None else folding.index(spec.number)
        if isinstance(value.type, ir.MemRefType):
            reading.values[value] = Window.whole(node, READ_ONLY in function.attributes["arg_attrs"][slot])
    numbers = frozenset().union(*(symbols(spec.number) for spec in unit.arguments if spec.number is not None))
    reading.plain_integers = numbers.difference(*(symbols(size) for spec in unit.arguments for size in spec.shape))
    return arguments


def _read_op(reading: Reading, plain_loops: bool, op: ir.Operation) -> None:
    reading.where = locations.describe(op.location)
    if read_provider_op(reading, op) or read_seed_op(reading, op) or MemoryReader(reading).read(op):
        return None
    if is_control_flow(op):
        return ControlReader(reading, partial(_read_op, reading, plain_loops)).read(op)
    if not plain_loops and read_ordered(reading, op):
        return None
    if op.name == "arith.index_cast" and isinstance(op.result.type, ir.IndexType):
        reading.values[op.result] = folding.index(reading.size(*reading.operands(op)))
        return None
    try:
        if op.name == "linalg.generic":
            nodes = Generic(reading, op).results()
        elif len(op.results) == 1 and is_tensor(op.result.type):
            shape, element = TensorOp(reading, op).read()
            nodes = [padded_before_widening(define(shape, reading.where, element))]
        else:
            return _read_scalar(reading, op)
    except Unreadable:
        return read_as_plain_loops(reading, op, None)
    for size in (size for node in nodes for size in node.shape if op.name in ("tensor.empty", "tensor.generate")):
        reading.require(size, f"a size of {size} to be at least 0")
    if plain_loops and op.name not in ("arith.constant", "tensor.empty", "linalg.fill"):
        return read_as_plain_loops(reading, op, [node.shape for node in nodes])
    reading.values.update(zip(op.results, nodes, strict=True))


def _read_scalar(reading: Reading, op: ir.Operation) -> None:
    reader = ScalarReader(reading)
    reader.read(op)
    for check, (condition, *_) in reader.checks:
        if (formula := folding.as_condition(condition)) is not None:
            reading.require(formula, check.message)
        else:
            reading.effects.append(pinned_copy(as_node(reader.checked(condition), reading.where)))
