"""The code generator's stages, in order."""

from dataclasses import replace

from confluir import dtypes
from confluir.codegen.blame import name_checked_inputs
from confluir.codegen.emit.objects import Program, emit_objects
from confluir.codegen.fusion import fuse
from confluir.codegen.graph import Node, dense_copy
from confluir.codegen.kernels import Step
from confluir.codegen.memory import Place, pack_prepared, plan_arena
from confluir.codegen.read import Graph, read
from confluir.codegen.schedule import Schedule
from confluir.codegen.target import Target
from confluir.ir.dumps import dump_text
from confluir.lowering.unit import Unit
from confluir.runtime.abi import Binary, Slot
from confluir.runtime.signature import Signature, Spec


def generate(unit: Unit, target: Target, *, plain_loops: bool = False) -> tuple[Binary, Signature]:
    """The binary, and the signature with the guards that reading the function added."""
    graph = read(unit, plain_loops=plain_loops)
    nodes = fuse([*graph.effects, *graph.results])
    name_checked_inputs(nodes)
    dump_text(
        "fuse.txt", lambda: "".join(f"{n}{list(n.index)}: {list(n.shape)} = {n.expr or n.location}\n" for n in nodes)
    )
    schedule = Schedule(nodes, target, homes={})
    prepare, run, prepared = _split_off_preparation(schedule)

    places, prepared_bytes = pack_prepared(prepared)
    symbols = unit.signature.symbols
    weights = {
        node: Place(Slot.VALUES + node.slot, 0) for node in graph.arguments if node.frozen and node.slot is not None
    }
    varying = [node for node in graph.arguments + graph.results if not node.frozen]
    given = {node: Place(Slot.VALUES + len(symbols) + (node.slot or 0), 0) for node in varying}
    programs = []
    for name, steps, known in (("prepare", prepare, weights), ("run", run, given)):
        offsets, arena_bytes = plan_arena(steps, places | known)
        arena = {node: Place(Slot.ARENA, offset) for node, offset in offsets.items()}
        programs.append(Program(f"confluir_{name}", steps, places | known | arena, arena_bytes))

    code = emit_objects(programs, symbols, target)
    binary = Binary(
        objects=code.objects,
        functions=code.functions,
        features=target.features,
        prepare=code.entries[0],
        run=code.entries[1],
        prepared_bytes=prepared_bytes,
        results=_result_specs(graph, unit),
        checks=code.checks,
        kernels=tuple(inner.info for step in run for inner in step.walk() if inner.is_call),
    )
    return binary, unit.with_module(unit.module, graph.guards).signature


def _split_off_preparation(schedule: Schedule) -> tuple[list[Step], list[Step], list[Node]]:
    """The steps that depend on weights alone, the others, and what the first leave for the second."""
    run = schedule.stored(step for step in schedule.steps if not step.outputs[0].frozen)
    needed = list(dict.fromkeys(node for step in run for node in step.buffers if node.frozen))
    # The executable owns all that it reads, so a weight that is used as it is gets copied.
    copies = {node: dense_copy(node) for node in needed if node.slot is not None}
    for copy in copies.values():
        schedule.add_loops(copy, "copy")
    prepare = schedule.stored(step for step in schedule.steps if step.outputs[0].frozen)
    run = [replace(step, buffers=tuple(copies.get(node, node) for node in step.buffers)) for step in run]
    return prepare, run, [copies.get(node, node) for node in needed]


def _result_specs(graph: Graph, unit: Unit) -> tuple[Spec, ...]:
    """Linalg's integers are signless, so the signature says which results are unsigned."""
    unsigned = unit.signature.unsigned_results
    return tuple(
        Spec(f"result {number}", dtypes.lookup(f"u{node.dtype.name}") if number in unsigned else node.dtype, node.shape)
        for number, node in enumerate(graph.results)
    )
