"""An entry point's `run`: launches the steps of one stage, and says how that went."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby, pairwise

from confluir import dtypes
from confluir.codegen.graph.nodes import Node
from confluir.codegen.graph.producers import ProviderCall
from confluir.codegen.kernels.calls import Callees, emit_steps
from confluir.codegen.kernels.steps import Step
from confluir.codegen.llvm.builder import WORD, Code, Pointer, Value
from confluir.codegen.llvm.frame import Frame, is_sound
from confluir.codegen.llvm.scope import Scope
from confluir.codegen.program import polling, team
from confluir.codegen.program.routines import Routine, Stage
from confluir.formula import Symbol
from confluir.runtime.abi import Check, Slot, Status, Support, run_symbol

_STEPS_PER_FUNCTION = 48  # LLVM's time grows faster than a function's length


def calls_provider(step: Step) -> bool:
    return isinstance(step.kernel, ProviderCall)


def emit_run(
    code: Code,
    routine: Routine,
    sizes: Sequence[Symbol],
    callees: Callees,
    checks: list[Check],
    needs_team: Callable[[Sequence[Step]], bool],
) -> None:
    def scope_in(context: Pointer) -> Scope:
        return Scope(Frame(code, context, sizes, checks))

    def emit_piece(name: str, stage: Stage, steps: Sequence[Step]) -> str:
        def announce_next(step: Step) -> None:
            if (following := next_streams.get(id(step))) is not None:
                callee = callees[following.kernel, following.sizes]
                assert callee.stream is not None
                weights = address(following.buffers[callee.stream.buffer])
                announcer.announce(weights, scope.size(callee.stream.task_bytes), scope.size(callee.tasks))

        with code.function(name, [Pointer], exported=False, is_scalar=True) as (context,):
            scope = scope_in(context)
            address, announcer = _addresses(scope, stage), team.Announcer(context)
            if steps[0] is routine.point_of_no_return:
                (context + Slot.POLL).store(0)
            emit_steps(scope, steps, callees, address, before_call=announce_next)
            if stage.measures is not None and steps[-1] is stage.steps[-1]:
                (context + (Slot.VALUES + sizes.index(stage.measures))).store(scope.bound[stage.measures])
        return name

    def emit_stretch(name: str, stage: Stage, steps: Sequence[Step]) -> str:
        pieces = _pieces(steps, routine.point_of_no_return)
        names = [emit_piece(f"{name}_piece_{number}", stage, piece) for number, piece in enumerate(pieces)]
        if len(names) == 1:
            return names[0]
        with code.function(name, [Pointer], exported=False) as (context,):
            for piece in names:
                code.call(piece, context)
        return name

    def emit_stage(name: str, stage: Stage) -> str:
        # A provider's library has threads of its own, so ours disband while it runs.
        stretches = [list(steps) for _, steps in groupby(stage.steps, calls_provider)]
        names = [emit_stretch(f"{name}_stretch_{number}", stage, steps) for number, steps in enumerate(stretches)]
        with code.function(name, [Pointer], exported=False) as (context,):
            _divide_workspace(context, stage)
            for stretch, steps in zip(names, stretches, strict=True):
                if needs_team(steps):
                    code.call(Support.START_TEAM, context, code.address_of(stretch))
                else:
                    code.call(stretch, context)
            if routine.new_state and stage is routine.stages[-1]:
                code.branch(is_sound(context), lambda: _commit_state(scope_in(context), routine))
        return name

    next_streams = {
        id(step): following for stage in routine.stages for step, following in pairwise(_streaming(stage, callees))
    }
    stages = [emit_stage(f"{routine.name}_stage_{number}", stage) for number, stage in enumerate(routine.stages)]
    with code.function(run_symbol(routine.name), [Pointer], has_result=True) as (context,):
        polling.start_polling(context)
        _replace_null_addresses(context, routine)
        current = (context + Slot.STAGE).load()
        for number, name in enumerate(stages):
            code.branch(current == number, partial(code.call, name, context))
        (context + Slot.STAGE).store(current + 1)
        code.give_result(_status(context, is_last=current == len(stages) - 1))


def _streaming(stage: Stage, callees: Callees) -> list[Step]:
    """The steps that stream weights, which are there to be fetched before the steps' turn comes."""
    calls = ((step, callees[step.kernel, step.sizes].stream) for step in stage.steps if step.is_call)
    return [step for step, stream in calls if stream is not None and step.buffers[stream.buffer].frozen]


def _pieces(steps: Sequence[Step], starts_one: Step | None) -> list[list[Step]]:
    pieces: list[list[Step]] = []
    for step in steps:
        if not pieces or len(pieces[-1]) == _STEPS_PER_FUNCTION or step is starts_one:
            pieces.append([])
        pieces[-1].append(step)
    return pieces


def _addresses(scope: Scope, stage: Stage) -> Callable[[Node], Pointer]:
    """For one block of code. Each is worked out once, since LLVM cannot know that no launch changes the bases."""
    base = cache(lambda word: (scope.frame.context + word).load_pointer(dtypes.int8))
    address = cache(lambda place: base(place.base) + scope.size(place.offset))
    return lambda node: address(stage.places[node])


def _divide_workspace(context: Pointer, stage: Stage) -> None:
    """It has the team's memory, each thread's scratch memory, and the arena, as `plan` has counted them."""
    threads = (context + Slot.THREADS).load()
    scratch = (context + Slot.WORKSPACE).load() + threads * team.MEMBER_BYTES + team.FIXED_BYTES
    (context + Slot.SCRATCH).store(scratch)
    (context + stage.arena_at).store(scratch + threads * (context + Slot.SCRATCH_BYTES).load())


def _replace_null_addresses(context: Pointer, routine: Routine) -> None:
    """An empty tensor may have no address, yet a failed index check reads element zero."""
    workspace = (context + Slot.WORKSPACE).load()

    def replace(word: Value) -> None:
        address = (context + word).load()
        (context + word).store((address == 0).select(workspace, address))

    context.code.loop(routine.arguments_at, routine.shapes_at, 1, replace)


def _commit_state(scope: Scope, routine: Routine) -> None:
    address = _addresses(scope, routine.stages[-1])
    for state, value in routine.new_state.items():
        scope.code.call("memcpy", address(state), address(value), scope.size(state.nbytes), result=WORD)


def _status(context: Pointer, is_last: Value) -> Value:
    word, check = context.code.word, (context + Slot.CHECK).load()
    failure = (check > 0).select(Status.BAD_INPUT, (check < 0).select(Status.PROVIDER_FAILED, word(Status.CANCELLED)))
    return is_sound(context).select(is_last.select(Status.DONE, word(Status.UNFINISHED)), failure)
