"""The code generator's stages, in order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from confluir import progress
from confluir.codegen.graph.checks import name_checked_inputs
from confluir.codegen.graph.fusion import fuse
from confluir.codegen.graph.nodes import Node, dense_copy, reachable
from confluir.codegen.graph.producers import NotRepeatable
from confluir.codegen.isa import Isa, stand_in_for
from confluir.codegen.kernels.loops.build import add_loops
from confluir.codegen.kernels.steps import Step
from confluir.codegen.plan.in_place import update_in_place
from confluir.codegen.plan.memory import pack_prepared
from confluir.codegen.plan.offloading import place_sites
from confluir.codegen.plan.schedule import Schedule
from confluir.codegen.plan.sharing import Preparation
from confluir.codegen.program.dump import describe_plan
from confluir.codegen.program.layout import lay_out_main, lay_out_prepare, measured_sizes
from confluir.codegen.program.objects import emit_binary
from confluir.codegen.read.blocks import find_runs
from confluir.codegen.read.function import Graph, read, read_weights
from confluir.ir.context import main_function
from confluir.ir.dumps import dump_text, is_dumping
from confluir.lowering.unit import Unit
from confluir.runtime.abi import Binary, entry_name
from confluir.runtime.signature import Signature


class _Scheduled(NamedTuple):
    """One entry point, before its tensors have their places."""

    signature: Signature
    graph: Graph
    steps: list[Step]
    in_place: set[Node]
    unfused: dict[Node, list[Node]]  # what each node read before fusion, for dumps


def generate(units: Sequence[Unit], isa: Isa, *, plain_loops: bool = False) -> Binary:
    """Each unit becomes an entry point. All take the same weights."""
    weights, shared, entries = read_weights(units[0]), Preparation(), list[_Scheduled]()
    # A dump shows every node, and plain loops are the reference for all the rest.
    modules = {} if plain_loops or is_dumping() else {id(unit.module): unit.module for unit in units}
    runs = {number: find_runs(main_function(module)) for number, module in modules.items()}
    for unit in units:
        earlier_arguments = sum(len(each.signature.inputs + each.signature.state) for each in entries)
        try:
            graph = read(unit, weights, runs.get(id(unit.module), ()), plain_loops=plain_loops)
            entries.append(_schedule(unit.signature, graph, isa, shared, earlier_arguments))
        except NotRepeatable:
            del runs[id(unit.module)]
            entries.append(_schedule(unit.signature, read(unit, weights), isa, shared, earlier_arguments))
    all_steps = [step for entry in entries for step in entry.steps]
    places, prepared_bytes = pack_prepared(_frozen_buffers(all_steps))
    steps, sites, device_bytes = place_sites(entries[0].steps, places)  # a program with a provider has no others
    entries[0] = entries[0]._replace(steps=steps)

    given = [symbol for unit in units for symbol in unit.signature.symbols]
    seed_words = [word for entry in entries for word in entry.graph.seed_words]
    sizes = tuple(dict.fromkeys([*given, *measured_sizes(all_steps), *seed_words]))
    preparation = lay_out_prepare(shared.steps, weights, places, sizes)
    routines = []
    for number, entry in enumerate(entries):
        routine = lay_out_main(entry.steps, entry.graph, entry.signature, places, entry.in_place, sizes)
        routines.append(replace(routine, name=entry_name(number)))
        dump_text("plan.json", partial(describe_plan, routine, entry.unfused))

    # A CPU that cannot run the target's code prepares the weights from the same schedule, and so lays them out alike.
    stand_in = stand_in_for(isa)
    calls = [(n, inner) for n, entry in enumerate(entries) for step in entry.steps for inner in step.walk()]
    return replace(
        emit_binary([preparation, *routines], sizes, prepared_bytes, isa),
        kernels=tuple(replace(step.info, entry=number) for number, step in calls if step.is_call),
        sites=sites,
        device_bytes=device_bytes,
        preparer=None if stand_in is None else emit_binary([preparation], sizes, prepared_bytes, stand_in),
    )


def _schedule(signature: Signature, graph: Graph, isa: Isa, shared: Preparation, earlier_arguments: int) -> _Scheduled:
    roots = [*graph.effects, *(node for node in graph.results if node not in graph.written_in_place)]
    unfused = {node: node.sources for node in reachable(roots, 0)} if is_dumping() else {}
    progress.stage("planning kernels")
    nodes = fuse(roots)
    name_checked_inputs(nodes, earlier_arguments)
    dump_text(
        "fuse.txt", lambda: "".join(f"{n}{list(n.index)}: {list(n.shape)} = {n.expr or n.location}\n" for n in nodes)
    )
    prepare, run = _split_off_preparation(Schedule(nodes, isa, homes={}))
    shared.add(prepare)
    updates = {graph.results[n]: graph.arguments[position] for n, position in enumerate(signature.updates)}
    run, in_place = update_in_place(list(map(shared.reading_shared, run)), updates)
    return _Scheduled(signature, graph, run, in_place | graph.written_in_place, unfused)


def _frozen_buffers(steps: Sequence[Step]) -> list[Node]:
    return list(dict.fromkeys(node for step in steps for node in step.buffers if node.frozen))


def _split_off_preparation(schedule: Schedule) -> tuple[list[Step], list[Step]]:
    """The steps that depend on weights alone, and the others."""
    run = schedule.stored(step for step in schedule.steps if not step.outputs[0].frozen)
    # The executable owns all that it reads, so a weight that is used as it is gets copied.
    copies = {node: dense_copy(node) for node in _frozen_buffers(run) if node.slot is not None}
    for copy in copies.values():
        add_loops(schedule, copy, "copy")
    prepare = schedule.stored(step for step in schedule.steps if step.outputs[0].frozen)
    run = [step.on(copies.get(node, node) for node in step.buffers) for step in run]
    return prepare, run
