"""Reads the nests of loops that fill a tensor one element at a time, where they are a scan, a scatter or a sort.

What such an op reads becomes a node of its own, so that fusion gathers into it whatever leads up to the op.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from confluir import dtypes
from confluir.codegen.graph import folding
from confluir.codegen.graph.expr import Apply, Constant, Expr, Given, Indirect, loads, walk
from confluir.codegen.graph.nodes import Node, define, dense_copy, fresh_index
from confluir.codegen.graph.ops import Op
from confluir.codegen.graph.producers import Elimination, Fourier, Operand, Ordered, Scan, Scatter, Segments, Sort
from confluir.codegen.graph.rewriting import instantiate, rewrite, variables_of
from confluir.codegen.read.scalars import ScalarReader
from confluir.codegen.read.state import Reading, Unreadable
from confluir.formula import Formula, Size, extent, row_major_strides, symbols
from confluir.ir.context import captured_values
from confluir.ir.types import is_tensor
from confluir.lowering.linalg.kernel_calls import ELIMINATE, FOURIER
from confluir.lowering.linalg.segments import SEGMENTS
from confluir.lowering.linalg.sorting import SORT


@dataclass(frozen=True)
class _Nest:
    counters: tuple[Size, ...]  # of each loop; 0 if it has one step
    innermost: ir.Operation
    ops: Sequence[ir.Operation]  # of its body, up to the insertion
    insertion: ir.Operation
    reader: ScalarReader

    @property
    def block(self) -> ir.Block:
        return self.innermost.regions[0].blocks[0]


def read_ordered(reading: Reading, op: ir.Operation) -> bool:
    """Whether `op` is one of the three, a Fourier transform, an elimination or a reduction of segments."""
    if op.name == "linalg.generic" and SEGMENTS in op.attributes and (totals := _segments(reading, op)):
        reading.values[op.result] = totals
        return True
    if op.name == "func.call" and FOURIER in op.attributes:
        reading.values[op.result] = _fourier(reading, op)
        return True
    if op.name == "func.call" and ELIMINATE in op.attributes:
        reading.values[op.result] = _elimination(reading, op)
        return True
    if op.name != "scf.for" or not len(op.results) or not is_tensor(op.results[0].type):
        return False
    start = reading.values[op.operands[3]]
    try:
        if not isinstance(start, Node) or start.numel == 0 or any(list(other.uses) for other in list(op.results)[1:]):
            raise Unreadable
        if SORT in op.attributes:
            result = _sort(reading, op, start)
        else:
            nest = _read_nest(reading, op)
            result = (_scatter if len(nest.innermost.results) == 1 else _scan)(reading, nest, start)
    except Unreadable:
        return False
    reading.values[op.results[0]] = result
    return True


def _read_nest(reading: Reading, loop: ir.Operation) -> _Nest:
    counters: list[Size] = []
    reader = ScalarReader(reading, positions=())
    while True:
        first, count, step = (folding.as_formula(reading.values[bound]) for bound in list(loop.operands)[:3])
        if first != 0 or step != 1 or count is None or count == 0 or any(s.varies for s in symbols(count)):
            raise Unreadable
        block = loop.regions[0].blocks[0]
        counters += fresh_index([count])
        reading.values[block.arguments[0]] = folding.index(counters[-1])
        *ops, terminator = (view.operation for view in block)
        updated = terminator.operands[0]
        if not isinstance(updated, ir.OpResult) or updated.result_number:
            raise Unreadable
        writer = updated.owner.operation
        if not ops or writer != ops[-1]:
            raise Unreadable
        if writer.name == "tensor.insert" and writer.operands[1] == block.arguments[1]:
            return _Nest(tuple(counters), loop, ops[:-1], writer, reader)
        if writer.name != "scf.for" or len(loop.results) > 1 or writer.operands[3] != block.arguments[1]:
            raise Unreadable
        for op in ops[:-1]:
            if block.arguments[1] in captured_values(op):
                raise Unreadable
            reader.read(op)
        if len(list(block.arguments[1].uses)) != 1:
            raise Unreadable
        loop = writer


def _scan(reading: Reading, nest: _Nest, start: Node) -> Node:
    """The innermost loop carries a scalar, and each element is read and written once, where the counters say."""
    extractions = [op for op in nest.ops if op.name == "tensor.extract"]
    if len(nest.innermost.results) != 2 or len(extractions) != 1 or len(list(nest.block.arguments[1].uses)) != 1:
        raise Unreadable
    source, *read_at = extractions[0].operands
    first = reading.values[nest.innermost.operands[4]]
    if list(read_at) != list(nest.insertion.operands)[2:] or not isinstance(first, Constant):
        raise Unreadable
    terms = reading.values[source]
    reading.values[nest.block.arguments[2]] = Given(first.dtype, Scan.SO_FAR, ())
    reading.values[extractions[0].result] = Given(terms.dtype, Scan.TERM, ())
    for op in nest.ops:
        if op != extractions[0]:
            nest.reader.read(op)
    index = [folding.as_formula(reading.values[position]) for position in read_at]
    variables, step = variables_of(nest.counters), reading.values[list(nest.block)[-1].operands[1]]
    covered: dict[Size | None, Size | None] = {v.formula: extent(v) for v in variables}
    is_whole = [covered.pop(position, 1 if position == 0 else None) for position in index] == list(start.shape)
    result = rewrite(reading.values[nest.insertion.operands[0]], expansions={step: Given(step.dtype, Scan.TOTAL, ())})
    depends_on_step_alone = all(part.name == Scan.TOTAL for part in walk(result) if isinstance(part, Given))
    is_simple = is_whole and not covered and terms.shape == start.shape and not nest.reader.checks
    if not (is_simple and depends_on_step_alone and not step.loops and not result.loops and nest.counters[-1] != 0):
        raise Unreadable
    operand = define(start.shape, reading.where, terms.at)
    scan = Scan([operand], [], index.index(nest.counters[-1]), first, step, result)
    return _output(scan, Node(start.shape, start.dtype, reading.where, operand.index))


def _scatter(reading: Reading, nest: _Nest, start: Node) -> Node:
    """Each step writes a term, or combines one with the element that it replaces."""
    current = reading.values[nest.block.arguments[1]] = Node(start.shape, start.dtype, reading.where)
    for op in nest.ops:
        nest.reader.read(op)
    value, _, *positions = reading.operands(nest.insertion)
    index = [folding.as_index(position, size) for position, size in zip(positions, start.shape, strict=True)]
    combine, term = None, value
    if isinstance(value, Apply) and len(value.args) == 2 and value.args[0] is current.load(index):
        combine, term = value.op, value.args[1]
    conditions = [part for _, parts in nest.reader.checks for part in parts]
    if any(load.buffer is current for load in loads(term, *positions, *conditions)):
        raise Unreadable

    from_data = [dim for dim, entry in enumerate(index) if isinstance(entry, Formula) and _is_data(entry)]
    exprs = [*(positions[dim] for dim in from_data), term]
    exprs[0] = nest.reader.checked(exprs[0])
    *chosen, terms = operands = [_operand(expr, reading.where) for expr in exprs]
    places: list[Size | Operand] = list(index)
    for dim, operand in zip(from_data, chosen, strict=True):
        places[dim] = operand
    inputs = [dense_copy(start), *(operand.node for operand in operands)]
    scatter = Scatter(inputs, [], tuple(variables_of(nest.counters)), tuple(places), terms, combine)
    output = Node(start.shape, start.dtype, reading.where, strides=row_major_strides(start.shape))
    return _output(scatter, output, [extent(variable) for variable in scatter.loops])


def _sort(reading: Reading, op: ir.Operation, planes: Node) -> Node:
    """Of the two planes that the loops merge between, only the first has a meaning: it is the order."""
    read = [reading.values[value] for value in captured_values(op) if is_tensor(value.type) and value != op.operands[3]]
    if len(read) != 1 or planes.shape != (2, *read[0].shape) or read[0].dtype not in (dtypes.int32, dtypes.int64):
        raise Unreadable
    keys = define(read[0].shape, reading.where, read[0].at)
    if not keys.shape or keys.index[-1] == 0 or planes.dtype is not dtypes.int64:
        raise Unreadable
    order = _output(Sort([keys], []), Node(keys.shape, dtypes.int64, reading.where, keys.index))
    return define(planes.shape, reading.where, lambda i: order.at(i[1:]))


def _segments(reading: Reading, op: ir.Operation) -> Node | None:
    model = reading.values[op.operands[-1]]
    read = [reading.values[x] for x in captured_values(op) if is_tensor(x.type) and x != op.operands[-1]]
    read.sort(key=lambda node: -len(node.shape))
    if model.numel == 0:
        return model
    if [len(node.shape) for node in read] != [2, 1] or (read[1].shape[0] - 1, read[0].shape[1]) != model.shape:
        return None
    combine = Op.ADDF if op.attributes[SEGMENTS].value == "sum" else Op.MAXIMUMF
    segments = Segments([define(x.shape, reading.where, x.at) for x in read], [], combine)
    return _output(segments, Node(model.shape, model.dtype, reading.where, strides=row_major_strides(model.shape)))


def _fourier(reading: Reading, op: ir.Operation) -> Node:
    *parts, cosines, sines, model, length = reading.operands(op)
    if model.numel == 0:
        return model
    dim, sign = op.attributes[FOURIER]
    tables = [dense_copy(cosines), dense_copy(sines)]
    fourier = Fourier([define(x.shape, reading.where, x.at) for x in parts], [], dim, reading.size(length), sign)
    output = _output(fourier, Node(model.shape, model.dtype, reading.where, fresh_index(model.shape)), [fourier.length])
    fourier.inputs += tables  # which are prepared once, even if the terms are not
    return output


def _elimination(reading: Reading, op: ir.Operation) -> Node:
    *matrices, model = reading.operands(op)
    if matrices[0].numel == 0:
        return model
    elimination = Elimination(
        [define(x.shape, reading.where, x.at) for x in matrices], [], op.attributes[ELIMINATE].value
    )
    return _output(elimination, Node(model.shape, model.dtype, reading.where, fresh_index(model.shape)))


def _is_data(position: Formula) -> bool:
    return isinstance(position.atom, Indirect)


def _operand(value: Expr, location: str) -> Operand:
    """It has a dimension for each loop along which the value changes."""
    variables = sorted(value.loops)
    shape = list(map(extent, variables))
    node = define(shape, location, lambda i: instantiate(value, dict(zip(variables, i, strict=True))))
    return Operand(node, tuple(variable.formula for variable in variables))


def _output(producer: Ordered, output: Node, extents: Sequence[Size] = ()) -> Node:
    is_static = not any(map(symbols, [*output.shape, *extents]))
    is_frozen = is_static and all(node.frozen for node in producer.inputs)
    for node in (*producer.inputs, output):
        node.frozen = is_frozen
    producer.outputs, output.producer = [output], producer
    return output
