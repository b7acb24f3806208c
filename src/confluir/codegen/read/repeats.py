"""Of a run of blocks, reads only the last. `plan/repeats.py` later copies its steps for the others."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from torch_mlir import ir

from confluir import progress
from confluir.codegen.graph.expr import Load
from confluir.codegen.graph.nodes import Node, Producer, fresh_index, reachable
from confluir.codegen.graph.producers import EarlierBlocks, EndOfBlock, NotRepeatable
from confluir.codegen.read.blocks import Block, Run
from confluir.codegen.read.state import Reading
from confluir.ir import locations


def ops_to_read(
    reading: Reading, body: Sequence[ir.OpView], runs: Sequence[Run], writes: Collection[ir.Value]
) -> Iterator[ir.Operation]:
    """Each has to be read before the next is asked for. `writes` are the results that are made in their arguments."""
    ops, position = (view.operation for view in progress.counted(body)), 0
    for run in runs:
        yield from islice(ops, run[0].start - position)
        position, last = run[0].start, run[-1]
        if not _is_worth_cutting_at(reading.values.get(run[0].taken)) or not _are_alike(reading, run, writes):
            continue
        earlier = _skip_earlier_blocks(reading, body, run)
        yield from islice(ops, last.start - position, last.end - position)
        position, given = last.end, reading.values.get(last.given)
        if given is None or given.shape != reading.values[last.taken].shape:
            raise NotRepeatable
        reading.add(EndOfBlock([given], []))
        earlier.inputs += _shared_tensors(reading, earlier)
    yield from ops


def _is_worth_cutting_at(node: Node | None) -> bool:
    """Not if its readers would see through it, to a view's source or to the integers behind a quantized tensor."""
    if node is None or node.frozen or not isinstance(element := node.at(fresh_index(node.shape)), Load):
        return False
    return element.buffer is node and all(each.dtype.is_float for each in [node, *node.sources])


def _are_alike(reading: Reading, run: Run, writes: Collection[ir.Value]) -> bool:
    """In what the types of the module do not say."""
    nodes = [[reading.values[value] for value in block.arguments] for block in run]
    if not all(isinstance(node, Node) for own in nodes for node in own):
        return False
    layouts = {tuple((node.shape, node.dtype, node.strides, node.frozen) for node in own) for own in nodes}
    return len(layouts) == 1 and all(value in writes for block in run for value in block.returned)


def _skip_earlier_blocks(reading: Reading, body: Sequence[ir.OpView], run: Run) -> Producer:
    """The last block gets a tensor of which nothing is known, so its steps are right for what any other one gets."""
    *earlier, last = run
    first, offsets = reading.values[run[0].taken], dict[str, int]()
    for offset, op in enumerate(body[last.start : last.end]):
        offsets.setdefault(locations.describe(op.location), offset)

    def arguments(block: Block) -> dict[Node, Node]:
        pairs = zip(last.arguments, block.arguments, strict=True)
        return {reading.values[old]: reading.values[new] for old, new in pairs}

    def places(block: Block) -> dict[str, str]:
        return {old: locations.describe(body[block.start + offset].location) for old, offset in offsets.items()}

    replacements = list(map(arguments, earlier))
    inputs = [first, *(node for own in replacements for node in own.values() if not node.frozen)]
    reading.values[last.taken] = taken = Node(first.shape, first.dtype, first.location)
    reading.add(producer := EarlierBlocks(inputs, [], replacements, list(map(places, earlier))), [taken])
    for value in (value for block in earlier for value in block.returned):
        reading.values[value] = reading.values[value.owner.operands[1]]
    return producer


def _shared_tensors(reading: Reading, earlier: Producer) -> list[Node]:
    """Those that the last block reads. With it as their only reader they would be fused, and computed by each block.

    Integers are left out, since a product may want them stored in another type.
    """
    floor = earlier.outputs[1].serial
    block = [node for node in reachable(reading.effects, floor) if node.producer is not earlier]
    older = dict.fromkeys(source for node in block for source in node.sources if source.serial < floor)
    return [node for node in older if node.expr is not None and node.dtype.is_float and not node.frozen]
