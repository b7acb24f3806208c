"""The code generator's stages, in order."""

from collections.abc import Sequence
from dataclasses import replace

from confluir import dtypes
from confluir.codegen.graph.checks import name_checked_inputs
from confluir.codegen.graph.fusion import fuse
from confluir.codegen.graph.nodes import Node, dense_copy, reachable
from confluir.codegen.graph.producers import Measure
from confluir.codegen.isa import Isa, stand_in_for
from confluir.codegen.kernels.steps import Step
from confluir.codegen.plan.in_place import update_in_place
from confluir.codegen.plan.memory import Place, pack_prepared, plan_arena
from confluir.codegen.plan.offloading import place_sites
from confluir.codegen.plan.schedule import Schedule
from confluir.codegen.program.dump import describe_plan
from confluir.codegen.program.objects import Program, emit_objects
from confluir.codegen.read.function import Graph, read
from confluir.formula import Symbol, symbols
from confluir.ir.dumps import dump_text, is_dumping
from confluir.lowering.unit import Unit
from confluir.runtime.abi import Binary, Slot, Stage
from confluir.runtime.signature import Guard, Signature, Spec


def generate(unit: Unit, isa: Isa, *, plain_loops: bool = False) -> tuple[Binary, Signature]:
    """The binary, and the signature with the guards that reading the function added."""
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

    parts = _split_at_measures(run)
    measured = [step.kernel.symbol for step in run if isinstance(step.kernel, Measure)]
    sizes = [*unit.signature.symbols, *measured]

    first = Slot.VALUES + len(sizes)
    varying = [node for node in graph.arguments + graph.results if not node.frozen]
    given = places | {node: Place(first + (node.slot or 0), 0) for node in varying}
    weights = {node: Place(Slot.VALUES + (node.slot or 0), 0) for node in graph.arguments if node.frozen}
    programs = [_program("prepare", prepare, places | weights, Slot.ARENA)]
    arenas = [first + len(varying) + number if measured else Slot.ARENA for number in range(len(parts))]
    for number, (steps, arena) in enumerate(zip(parts, arenas, strict=True)):
        later = [step for part in parts[number + 1 :] for step in part]
        programs.append(_program(f"run_{number}", steps, given, arena, later))
        given = dict(programs[-1].places)
    dump_text("plan.json", lambda: describe_plan(programs[1:], arenas, unfused))

    code = emit_objects(programs, sizes, isa)
    guards: list[list[Guard]] = [[] for _ in parts]  # each is checked as soon as its sizes are known
    for guard in graph.guards:
        guards[max((n for n, s in enumerate(measured, 1) if s in symbols(guard.condition)), default=0)].append(guard)
    stages = zip(parts, measured, guards[1:], code.entries[2:], strict=False)
    binary = Binary(
        objects=code.objects,
        functions=code.functions,
        features=isa.features,
        prepare=code.entries[0],
        run=code.entries[1],
        prepared_bytes=prepared_bytes,
        results=_result_specs(graph, unit),
        checks=code.checks,
        kernels=tuple(inner.info for step in run for inner in step.walk() if inner.is_call),
        stages=tuple(Stage(size, part[-1].info.location, tuple(own), entry) for part, size, own, entry in stages),
        in_place=tuple(number for number, node in enumerate(graph.results) if node in in_place),
        sites=sites,
        device_bytes=device_bytes,
    )
    if (stand_in := stand_in_for(isa)) is not None:
        binary = replace(binary, preparer=_preparer(programs[0], prepared_bytes, sizes, stand_in))
    return binary, unit.with_module(unit.module, tuple(guards[0])).signature


def _preparer(program: Program, prepared_bytes: int, sizes: Sequence[Symbol], isa: Isa) -> Binary:
    """From the same schedule as the code that will read the weights, so that it lays them out alike."""
    code = emit_objects([program], sizes, isa)
    (entry,) = code.entries
    return Binary(code.objects, code.functions, isa.features, entry, entry, prepared_bytes, (), code.checks, ())


def _program(
    name: str, steps: list[Step], placed: dict[Node, Place], arena: int, later: Sequence[Step] = ()
) -> Program:
    offsets, arena_bytes = plan_arena(steps, placed, outliving={node for step in later for node in step.buffers})
    places = placed | {node: Place(arena, offset) for node, offset in offsets.items()}
    return Program(f"confluir_{name}", steps, places, arena_bytes)


def _split_at_measures(steps: Sequence[Step]) -> list[list[Step]]:
    """The runtime can only set memory aside for a size that depends on data once it has been measured."""
    parts: list[list[Step]] = [[]]
    for step in steps:
        parts[-1].append(step)
        if isinstance(step.kernel, Measure):
            parts.append([])
    return parts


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
    """Linalg's integers are signless, so the signature says which results are unsigned, and which are complex."""

    def spec(number: int, node: Node) -> Spec:
        if number in unit.signature.complex_results:
            return Spec(f"result {number}", node.dtype.complex, node.shape[:-1])
        is_unsigned = number in unit.signature.unsigned_results
        return Spec(f"result {number}", dtypes.lookup(f"u{node.dtype.name}") if is_unsigned else node.dtype, node.shape)

    return tuple(spec(*result) for result in enumerate(graph.results))
