"""The code generator's stages, in order."""

from dataclasses import replace

from confluir.codegen.graph.checks import name_checked_inputs
from confluir.codegen.graph.fusion import fuse
from confluir.codegen.graph.nodes import Node, dense_copy, reachable
from confluir.codegen.isa import Isa, stand_in_for
from confluir.codegen.kernels.loops.build import add_loops
from confluir.codegen.kernels.steps import Step
from confluir.codegen.plan.in_place import update_in_place
from confluir.codegen.plan.memory import pack_prepared
from confluir.codegen.plan.offloading import place_sites
from confluir.codegen.plan.schedule import Schedule
from confluir.codegen.program.dump import describe_plan
from confluir.codegen.program.layout import lay_out_main, lay_out_prepare, measured_sizes
from confluir.codegen.program.objects import emit_binary
from confluir.codegen.read.function import read
from confluir.ir.dumps import dump_text, is_dumping
from confluir.lowering.unit import Unit
from confluir.runtime.abi import Binary


def generate(unit: Unit, isa: Isa, *, plain_loops: bool = False) -> Binary:
    graph = read(unit, plain_loops=plain_loops)
    roots = [*graph.effects, *graph.results]
    unfused = {node: node.sources for node in reachable(roots, 0)} if is_dumping() else {}
    nodes = fuse(roots)
    name_checked_inputs(nodes)
    dump_text(
        "fuse.txt", lambda: "".join(f"{n}{list(n.index)}: {list(n.shape)} = {n.expr or n.location}\n" for n in nodes)
    )
    schedule = Schedule(nodes, isa, homes={})
    prepare, run, prepared = _split_off_preparation(schedule)
    updates = {graph.results[n]: graph.arguments[position] for n, position in enumerate(unit.signature.updates)}
    run, in_place = update_in_place(run, updates)
    places, prepared_bytes = pack_prepared(prepared)
    run, sites, device_bytes = place_sites(run, places)

    sizes = (*unit.signature.symbols, *measured_sizes(run))
    preparation = lay_out_prepare(prepare, graph, places, sizes)
    main = lay_out_main(run, graph, unit.signature, places, in_place, sizes)
    dump_text("plan.json", lambda: describe_plan(main, unfused))

    # A CPU that cannot run the target's code prepares the weights from the same schedule, and so lays them out alike.
    stand_in = stand_in_for(isa)
    return replace(
        emit_binary([preparation, main], sizes, prepared_bytes, isa),
        kernels=tuple(inner.info for step in run for inner in step.walk() if inner.is_call),
        sites=sites,
        device_bytes=device_bytes,
        preparer=None if stand_in is None else emit_binary([preparation], sizes, prepared_bytes, stand_in),
    )


def _split_off_preparation(schedule: Schedule) -> tuple[list[Step], list[Step], list[Node]]:
    """The steps that depend on weights alone, the others, and what the first leave for the second."""
    run = schedule.stored(step for step in schedule.steps if not step.outputs[0].frozen)
    needed = list(dict.fromkeys(node for step in run for node in step.buffers if node.frozen))
    # The executable owns all that it reads, so a weight that is used as it is gets copied.
    copies = {node: dense_copy(node) for node in needed if node.slot is not None}
    for copy in copies.values():
        add_loops(schedule, copy, "copy")
    prepare = schedule.stored(step for step in schedule.steps if step.outputs[0].frozen)
    run = [replace(step, buffers=tuple(copies.get(node, node) for node in step.buffers)) for step in run]
    return prepare, run, [copies.get(node, node) for node in needed]
