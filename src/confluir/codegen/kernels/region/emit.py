"""Emits a loop or a branch around the steps of its bodies."""

from collections.abc import Callable

from confluir import dtypes
from confluir.codegen.graph.nodes import Node
from confluir.codegen.kernels.calls import emit_steps
from confluir.codegen.kernels.family import Task, Tiling
from confluir.codegen.kernels.region.build import RegionKernel
from confluir.codegen.kernels.tasks import coordinates
from confluir.codegen.llvm.builder import WORD, Pointer, Value
from confluir.codegen.llvm.frame import is_sound
from confluir.codegen.llvm.scope import Scope
from confluir.formula import maximum
from confluir.ir.context import create
from confluir.runtime.abi import Support

_ITERATIONS_PER_POLL = 16


def emit(scope: Scope, kernel: RegionKernel, tiling: Tiling, task: Task) -> None:
    code, context, flow = scope.code, scope.frame.context, kernel.flow
    outer = dict(zip(kernel.buffers, scope.frame.buffers, strict=True))
    temporaries = (scope.frame.buffers[-1] if kernel.uses_all_threads else task.scratch).of(dtypes.int8)
    spare = None if kernel.uses_all_threads else temporaries + scope.size(kernel.arena_bytes)

    def is_flagged() -> Value:
        assert flow.flag is not None
        return outer[flow.flag].of(dtypes.int8).load() != 0

    def run(at: Scope, number: int, is_swapped: Value | None = None) -> None:
        body, places = kernel.bodies[number], dict(outer)
        if is_swapped is not None:
            for node, other in [*flow.carried, *(pair[::-1] for pair in flow.carried)]:
                chosen = create("llvm.select", code.pointer, [is_swapped.ssa, outer[other].ssa, outer[node].ssa])
                places[node] = Pointer(code, chosen, WORD)

        def address(node: Node) -> Pointer:
            return places[node] if node in places else temporaries + at.size(body.offsets[node])

        emit_steps(at, body.steps, task.callees, address, spare)

    def settle(is_swapped: Value) -> None:
        def copy_back() -> None:
            for current, other in flow.carried:
                code.call("memcpy", outer[current], outer[other], scope.size(current.nbytes), result=WORD)

        code.branch(is_swapped, copy_back)

    def loop(goes_on: Callable[[Value, Value], Value]) -> None:
        """Repeats the last body. It also ends when the call has failed or been cancelled."""

        def iterate(number: Value, is_swapped: Value) -> list[Value]:
            def step() -> None:
                run(scope.inner(dict.fromkeys(flow.counters, number)), len(kernel.bodies) - 1, is_swapped)
                code.branch((number + 1) % _ITERATIONS_PER_POLL == 0, lambda: code.call(Support.POLL, context))

            steps = goes_on(number, is_swapped) & is_sound(context)
            code.branch(steps, step)
            return [steps, number + 1, is_swapped ^ steps]

        _, is_swapped = code.repeat(iterate, [code.word(0), code.constant(0, dtypes.bool_)])
        settle(is_swapped)

    def passes_test(_: Value, is_swapped: Value) -> Value:
        run(scope.inner(), 0, is_swapped)
        return is_flagged()

    if flow.kind == "grid":
        grid = [maximum(count, 0) for count in flow.counters.values()]
        run(scope.inner(dict(zip(flow.counters, coordinates(scope, task.number, grid), strict=True))), 0)
    elif flow.kind == "for":
        (count,) = map(scope.size, flow.counters.values())
        loop(lambda number, _: number < count)
    elif flow.kind == "while":
        loop(passes_test)
    else:
        otherwise = (lambda: run(scope.inner(), 1)) if len(kernel.bodies) > 1 else None
        holds = scope.size(flow.condition) >= 0 if flow.flag is None else is_flagged()
        code.branch(holds, lambda: run(scope.inner(), 0), otherwise)
