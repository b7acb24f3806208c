"""Emits the code between kernels: filling frames, calling, and the loops and branches of a region."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from confluir import dtypes
from confluir.codegen.graph.nodes import Node, ProviderCall
from confluir.codegen.graph.producers import Measure, Require
from confluir.codegen.kernels.loops.emit import coordinates
from confluir.codegen.kernels.steps import Kernel, RegionKernel, Step
from confluir.codegen.llvm.builder import WORD, Pointer, Value
from confluir.codegen.llvm.scope import Scope
from confluir.formula import Size, Symbol, maximum
from confluir.ir.context import create
from confluir.runtime.abi import Slot, Support
from confluir.runtime.offload_abi import RUN_SCRIPT


@dataclass(frozen=True)
class Callee:
    slot: int  # in the table of functions
    tasks: Size


Callees = Mapping[tuple[Kernel, tuple[Symbol, ...]], Callee]


def function_at(context: Pointer, slot: int) -> Pointer:
    return ((context + Slot.FUNCTIONS).load_pointer() + slot).load_pointer()


def emit_steps(
    scope: Scope,
    steps: Sequence[Step],
    callees: Callees,
    address: Callable[[Node], Pointer],
    scratch: Pointer | None = None,
) -> None:
    """With `scratch` the kernels run on this thread alone; without, on the whole team."""
    code, context = scope.code, scope.frame.context
    words = code.stack(1 + max((len(step.buffers) + len(step.sizes) for step in steps), default=0), WORD)
    words.store_pointer(context)
    for step in steps:
        if isinstance(step.kernel, Measure):
            scope.bound[step.kernel.symbol] = address(step.buffers[0]).of(WORD).load()
            continue
        if isinstance(step.kernel, Require):
            code.branch(scope.size(step.kernel.condition) < 0, partial(scope.frame.fail, step.kernel.check, []))
            continue
        for position, node in enumerate(step.buffers, 1):
            (words + position).store_pointer(address(node))
        if isinstance(step.kernel, ProviderCall):
            code.call(RUN_SCRIPT, context, code.word(step.kernel.site), words + 1, code.word(len(step.buffers)))
            continue
        for position, size in enumerate(step.sizes, 1 + len(step.buffers)):
            (words + position).store(scope.bound[size])
        callee = callees[step.kernel, step.sizes]
        kernel, tasks = function_at(context, callee.slot), scope.size(callee.tasks)
        if scratch is None:
            code.call(function_at(context, Support.LAUNCH), context, kernel, words, tasks)
        else:
            count = _is_sound(scope).select(tasks, 0)
            code.loop(0, count, 1, lambda task, kernel=kernel: code.call(kernel, words, task, scratch))


def emit_region(scope: Scope, kernel: RegionKernel, callees: Callees, task: Value, scratch: Pointer) -> None:
    """Unless it leads, its bodies' tensors live in the thread's scratch memory, in front of their kernels' scratch."""
    code, region = scope.code, kernel.region
    outer = dict(zip(kernel.buffers, scope.frame.buffers, strict=True))
    temporaries = (scope.frame.buffers[-1] if kernel.leads else scratch).of(dtypes.int8)
    spare = None if kernel.leads else temporaries + scope.size(kernel.arena_bytes)

    def is_flagged() -> Value:
        assert region.flag is not None
        return outer[region.flag].of(dtypes.int8).load() != 0

    def run(at: Scope, number: int, is_swapped: Value | None = None) -> None:
        body, places = kernel.bodies[number], dict(outer)
        for pair in region.carried if is_swapped is not None else ():
            for node, other in (pair, pair[::-1]):
                chosen = create("llvm.select", code.pointer, [is_swapped.ssa, outer[other].ssa, outer[node].ssa])  # type: ignore[union-attr]
                places[node] = Pointer(code, chosen, WORD)

        def address(node: Node) -> Pointer:
            return places[node] if node in places else temporaries + at.size(body.offsets[node])

        emit_steps(at, body.steps, callees, address, spare)

    def settle(is_swapped: Value) -> None:
        def copy_back() -> None:
            for current, other in region.carried:
                code.call("memcpy", outer[current], outer[other], scope.size(current.nbytes), result=WORD)

        code.branch(is_swapped, copy_back)

    def step(at: Scope, is_swapped: Value) -> list[Value]:
        run(at, len(kernel.bodies) - 1, is_swapped)
        return [~is_swapped]

    def test_and_step(is_swapped: Value) -> list[Value]:
        run(scope.inner(), 0, is_swapped)
        goes_on = is_flagged() & _is_sound(scope)
        return [
            goes_on,
            *code.branch(goes_on, lambda: step(scope.inner(), is_swapped), lambda: [is_swapped], [(dtypes.bool_, 0)]),
        ]

    unswapped = [code.constant(0, dtypes.bool_)]
    if region.kind == "grid":
        grid = [maximum(count, 0) for count in region.counters.values()]
        run(scope.inner(dict(zip(region.counters, coordinates(scope, task, grid), strict=True))), 0)
    elif region.kind == "for":
        ((counter, count),) = region.counters.items()
        settle(
            *code.loop(
                0, scope.size(count), 1, lambda n, is_swapped: step(scope.inner({counter: n}), is_swapped), unswapped
            )
        )
    elif region.kind == "while":
        settle(*code.repeat(test_and_step, unswapped))
    else:
        otherwise = (lambda: run(scope.inner(), 1)) if len(kernel.bodies) > 1 else None
        holds = scope.size(region.condition) >= 0 if region.flag is None else is_flagged()
        code.branch(holds, lambda: run(scope.inner(), 0), otherwise)


def _is_sound(scope: Scope) -> Value:
    return (scope.frame.context + Slot.FAILURES).atomic_load() == 0
