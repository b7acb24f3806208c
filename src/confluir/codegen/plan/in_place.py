"""Finds the updates of inputs and state that can be made in the tensor itself, and not in a result that is copied back.

A failed call should change nothing, so that is done only if no call can fail. The exception is a scatter into a large
tensor, such as a KV cache, where the copies would cost far more than the update. As in the source, every
check that comes before such a scatter has passed by then (`graph/checks.py`).
"""

from collections.abc import Mapping, Sequence

from confluir.codegen.graph.expr import Argument, Checked, Expr, Load, Reduce, contains, find, loads
from confluir.codegen.graph.nodes import Node
from confluir.codegen.kernels.loops.kernel import LoopKernel
from confluir.codegen.kernels.scatter.kernel import ScatterKernel
from confluir.codegen.kernels.steps import Fused, Step, parts
from confluir.formula import estimate
from confluir.runtime.limits import WRITTEN_IN_PLACE_BYTES


def update_in_place(steps: Sequence[Step], updates: Mapping[Node, Node]) -> tuple[list[Step], set[Node]]:
    """`updates` has the argument that each result replaces. Returns the steps, and the results that they now skip."""
    is_safe = bool(updates) and not any(_can_fail(inner) for step in steps for inner in step.walk())
    last_use = {node: number for number, step in enumerate(steps) for node in step.buffers}
    first_use = {node: number for number, step in reversed(list(enumerate(steps))) for node in step.buffers}
    chosen, needless = {}, set()
    for result, argument in updates.items():
        if result not in first_use or last_use.get(argument, -1) > first_use[result]:
            continue
        writer = steps[first_use[result]]
        later = [step.kernel for step in steps[first_use[result] + 1 :] if result in step.buffers]
        is_scatter = bool(later) and isinstance(later[0], ScatterKernel) and _copies(writer, argument)
        if is_scatter:
            fits = estimate(result.nbytes) >= WRITTEN_IN_PLACE_BYTES
        else:
            fits = is_safe and (argument not in writer.buffers or _maps_elements(writer, argument))
        if fits and result.shape == argument.shape:
            chosen[result] = argument
            needless |= {first_use[result]} if is_scatter else set()
    steps = [step for number, step in enumerate(steps) if number not in needless]
    return [step.on(chosen.get(node, node) for node in step.buffers) for step in steps], set(chosen)


def _can_fail(step: Step) -> bool:
    if not isinstance(step.kernel, Fused):
        return True  # control flow too, since a loop may have to be cancelled
    return bool(find(Checked, *parts(step.kernel, Expr)))


def _copies(step: Step, argument: Node) -> bool:
    is_copy = isinstance(step.kernel, LoopKernel) and isinstance(step.kernel.value, Load)
    return is_copy and argument in step.buffers and _maps_elements(step, argument)


def _maps_elements(step: Step, argument: Node) -> bool:
    """Whether each element of `argument` is read only to compute the one that replaces it."""
    kernel = step.kernel
    if not isinstance(kernel, LoopKernel) or kernel.crosswise or contains(kernel.value, Reduce):
        return False
    own = [Argument(position) for position, node in enumerate(step.buffers) if node is argument]
    return all(load.offset == kernel.destination.offset for load in loads(kernel.value) if load.buffer in own)
