"""Emits the code between kernels: filling frames, and calling."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from confluir.codegen.graph.nodes import Node
from confluir.codegen.graph.producers import Measure, ProviderCall, Require
from confluir.codegen.kernels.steps import Kernel, Step
from confluir.codegen.llvm.builder import WORD, Pointer, Value
from confluir.codegen.llvm.frame import is_sound
from confluir.codegen.llvm.scope import Scope
from confluir.formula import Size, Symbol
from confluir.runtime.abi import Support
from confluir.runtime.offload_abi import RUN_SCRIPT


@dataclass(frozen=True)
class Stream:
    """A buffer that a kernel's tasks read once, each the stretch behind that of the task before."""

    buffer: int
    task_bytes: Size


@dataclass(frozen=True)
class Callee:
    symbol: str
    tasks: Size
    stream: Stream | None


Callees = Mapping[tuple[Kernel, tuple[Symbol, ...]], Callee]


def emit_steps(
    scope: Scope,
    steps: Sequence[Step],
    callees: Callees,
    address: Callable[[Node], Pointer],
    scratch: Pointer | None = None,
    before_call: Callable[[Step], None] = lambda step: None,
) -> None:
    """With `scratch` the kernels run on this thread alone; without, on the whole team."""
    code, context = scope.code, scope.frame.context
    words = code.stack(1 + max((len(step.buffers) + len(step.sizes) for step in steps), default=0), WORD)
    words.store_pointer(context)
    word, function = cache(words.__add__), cache(lambda symbol: code.address_of(symbol, [Pointer, Value, Pointer]))
    for step in steps:
        if isinstance(step.kernel, Measure):
            scope.bound[step.kernel.symbol] = address(step.buffers[0]).of(WORD).load()
            continue
        if isinstance(step.kernel, Require):
            code.branch(scope.size(step.kernel.condition) < 0, partial(scope.frame.fail, step.kernel.check, []))
            continue
        for position, node in enumerate(step.buffers, 1):
            word(position).store_pointer(address(node))
        if isinstance(step.kernel, ProviderCall):
            code.call(RUN_SCRIPT, context, code.word(step.kernel.site), words + 1, code.word(len(step.buffers)))
            continue
        for position, size in enumerate(step.sizes, 1 + len(step.buffers)):
            word(position).store(scope.bound[size])
        callee = callees[step.kernel, step.sizes]
        kernel, tasks = function(callee.symbol), scope.size(callee.tasks)
        if step.condition != 0:
            tasks = (scope.size(step.condition) >= 0).select(tasks, 0)
        before_call(step)
        if scratch is None:
            code.call(Support.LAUNCH, context, kernel, words, tasks)
        else:
            count = is_sound(context).select(tasks, 0)
            code.loop(0, count, 1, lambda task, kernel=kernel: code.call(kernel, words, task, scratch))
