"""Gives the blocks that were not read the steps of the one that was, on their own tensors."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from confluir.codegen.graph.expr import Checked, Expr, find
from confluir.codegen.graph.nodes import Node, next_serial
from confluir.codegen.graph.producers import EarlierBlocks, EndOfBlock, NotRepeatable
from confluir.codegen.kernels.steps import Fused, Step, parts


def with_earlier_blocks(steps: Sequence[Step], owner: Callable[[Node], Node]) -> list[Step]:
    """`owner` gives the node whose memory another shares, and has been applied to the buffers of `steps`."""
    done, start = list[Step](), 0
    for step in steps:
        if isinstance(step.kernel, EarlierBlocks):
            start = len(done)
        elif isinstance(step.kernel, EndOfBlock):
            marker, *block = done[start:]
            assert isinstance(marker.kernel, EarlierBlocks)
            done[start:] = _repeated(marker.kernel, step.kernel, block, done[:start], owner)
            continue
        done.append(step)
    return done


def _repeated(
    earlier: EarlierBlocks,
    end: EndOfBlock,
    block: Sequence[Step],
    before: Sequence[Step],
    owner: Callable[[Node], Node],
) -> list[Step]:
    first, taken, given = earlier.inputs[0], earlier.outputs[1], end.inputs[0]
    older = {taken, *(node for step in before for node in step.buffers)}
    written = {owner(node) for step in block for node in step.outputs}
    own = written | {node for step in block for node in step.buffers if node.slot is None and node not in older}
    if any(node in older or node.slot is not None or node.serial < taken.serial for node in own):
        raise NotRepeatable  # it shares memory with its neighbours
    if any(node.frozen for node in own - written):
        raise NotRepeatable  # a later step prepares it
    if first.frame or given.frame or given.strides != first.strides or owner(given) not in written:
        raise NotRepeatable
    if owner(taken) is not taken or sum(taken in step.buffers for step in block) < 2:
        raise NotRepeatable  # a single reader might have had no need for it to be stored
    if not all(isinstance(step.kernel, Fused) and not find(Checked, *parts(step.kernel, Expr)) for step in block):
        raise NotRepeatable  # these kernels name their own tensors, or places in the source

    own.update(node for step in block for node in step.outputs)
    common = _same_in_all_blocks(block, {taken, *own, *earlier.arguments[0]}, owner(given))
    own -= common
    steps, carried = list[Step](), owner(first)
    for arguments, locations in zip(earlier.arguments, earlier.locations, strict=True):
        nodes = {node: _twin(node, locations) for node in own} | arguments | {taken: carried}
        steps += [_moved(step, nodes, locations) for step in block]
        carried, block = nodes[owner(given)], [step for step in block if step.outputs[0] not in common]
    return steps + [_moved(step, {taken: carried}, {}) for step in block]


def _same_in_all_blocks(block: Sequence[Step], own: set[Node], given: Node) -> set[Node]:
    """What it computes from shared tensors alone, such as their panels. Only the first block has to."""
    writers, found = Counter(node for step in block for node in step.written), set[Node]()
    changing = own | writers.keys()
    for step in block:
        output = step.outputs[0]
        is_sole_writer = step.written == (output,) and writers[output] == 1
        if is_sole_writer and output is not given and changing.intersection(step.buffers) <= found | {output}:
            found.add(output)
    return found


def _twin(node: Node, locations: dict[str, str]) -> Node:
    """Only for its memory, since the kernels are built."""
    return replace(node, location=locations.get(node.location, node.location), expr=None, serial=next_serial())


def _moved(step: Step, nodes: dict[Node, Node], locations: dict[str, str]) -> Step:
    buffers, outputs = (tuple([nodes.get(node, node) for node in group]) for group in (step.buffers, step.outputs))
    location = locations.get(step.info.location, step.info.location)
    info = step.info if location == step.info.location else replace(step.info, location=location)
    return replace(step, buffers=buffers, outputs=outputs, info=info)
