"""The code that spreads kernels over threads.

One parallel region spans a whole call. The calling thread runs the program, and for each kernel gives every thread a
range of tasks. A thread that finishes its own range takes from the others, so the caller waits for tasks and never
for a thread: one that is late, descheduled or missing holds nobody up.

A thread that waits fetches the weights of its next tasks, so that memory is kept busy between kernels too.
"""

from collections.abc import Callable
from functools import partial

from confluir import dtypes
from confluir.codegen.llvm.builder import WORD, Code, Pointer, Value
from confluir.codegen.llvm.frame import is_sound
from confluir.codegen.program import polling
from confluir.runtime.abi import CACHE_LINE, Slot, Support

# The team's memory follows that of the polling. It has a line that only the leader uses, and one for each member. All
# that a member is told is on its own line, since a line can take a quarter of a microsecond from one core to another.
_LINE = CACHE_LINE // 8
_PROGRAM, _HANDED_OUT, _NEXT_WEIGHTS, _NEXT_TASK_BYTES, _NEXT_TASKS = range(5)
_STOP, _JOINED = _LINE, _LINE + 1
_MEMBERS = 2 * _LINE
# A member's range of tasks is `end << 32 | next`. It counts the tasks that it has done since the call began.
_RANGE, _KERNEL, _FRAME, _DONE, _AHEAD, _AHEAD_BYTES = range(6)
_END = 1 << 32

# How much of the workspace comes before the scratch memory: so much, and so much more for each member.
FIXED_BYTES, MEMBER_BYTES = polling.STATE_BYTES + 8 * _MEMBERS, CACHE_LINE

_SPINS_BEFORE_YIELD = 2000
_MAX_TASKS = 1 << 30
_LINES_BETWEEN_LOOKS = 8


def emit_team(code: Code) -> None:
    _emit_drain(code)
    _emit_member(code)
    _emit_start(code)
    _emit_launch(code)


class Announcer:
    """Names what the threads should fetch while they wait, from the next launch on."""

    def __init__(self, context: Pointer) -> None:
        team, _ = _team_of(context)
        self._weights, self._task_bytes, self._tasks = (
            team + n for n in (_NEXT_WEIGHTS, _NEXT_TASK_BYTES, _NEXT_TASKS)
        )

    def announce(self, weights: Pointer, task_bytes: Value, tasks: Value) -> None:
        self._weights.store_pointer(weights)
        self._task_bytes.store(task_bytes)
        self._tasks.store(tasks)


def wait_while(code: Code, condition: Callable[[], Value], meanwhile: Callable[[], None] = lambda: None) -> None:
    """Spins at first. If the wait drags on, does `meanwhile` and gives up the core in turn."""

    def give_way() -> None:
        meanwhile()
        code.call("sched_yield", result=dtypes.int32)

    def spin(spins: Value) -> list[Value]:
        waiting = condition()
        code.branch(
            waiting,
            lambda: code.branch(spins < _SPINS_BEFORE_YIELD, lambda: code.execute(code.isa.spin_hint), give_way),
        )
        return [waiting, spins + 1]

    code.repeat(spin, [code.word(0)])


def _prefetch_while(member: Pointer, condition: Callable[[], Value]) -> None:
    start, length = (member + _AHEAD).load_pointer(dtypes.int8), (member + _AHEAD_BYTES).atomic_load()

    def fetch(offset: Value) -> list[Value]:
        def some_lines() -> None:
            for line in range(_LINES_BETWEEN_LOOKS):
                (start + (offset + line * CACHE_LINE)).prefetch(level=2)

        goes_on = (offset < length) & condition()
        member.code.branch(goes_on, some_lines)
        return [goes_on, offset + _LINES_BETWEEN_LOOKS * CACHE_LINE]

    member.code.repeat(fetch, [member.code.word(0)])


def _has_tasks(word: Value) -> Value:
    return (word & (_END - 1)) < (word >> 32)


def _line_of(team: Pointer, thread: Value | int) -> Pointer:
    return team + (thread * _LINE + _MEMBERS)


def _team_of(context: Pointer) -> tuple[Pointer, Value]:
    """Its memory, and the number of its members."""
    return (context + Slot.WORKSPACE).load_pointer() + polling.STATE_BYTES // 8, (context + Slot.THREADS).load()


def _emit_drain(code: Code) -> None:
    """Run tasks until none is left, starting with the thread's own. After a failure they are only counted."""
    with code.function("drain", [Pointer, Value], exported=False) as (context, thread):
        team, threads = _team_of(context)
        scratch = (context + Slot.SCRATCH).load_pointer(dtypes.int8) + thread * (context + Slot.SCRATCH_BYTES).load()

        def take_from(offset: Value) -> None:
            owner, done = _line_of(team, (thread + offset) % threads), _line_of(team, thread) + _DONE

            def take(count: Value) -> list[Value]:
                # Others take from the end of a range, so that its owner reads on through what it has prefetched.
                claim = code.branch(
                    _has_tasks((owner + _RANGE).atomic_load()),
                    lambda: [(owner + _RANGE).atomic("add", (offset == 0).select(code.word(1), -_END))],
                    lambda: [code.word(0)],
                    [(WORD, 0)],
                )[0]

                # The kernel is read only after a claim: it cannot change while a claimed task is unfinished.
                def run() -> None:
                    task = (offset == 0).select(claim & (_END - 1), (claim >> 32) - 1)
                    code.call((owner + _KERNEL).load_pointer(), (owner + _FRAME).load_pointer(), task, scratch)
                    code.branch(thread == 0, lambda: polling.poll_on_calling_thread(context))

                code.branch(_has_tasks(claim) & is_sound(context), run)
                return [_has_tasks(claim), count + _has_tasks(claim).convert("extui", WORD)]

            (count,) = code.repeat(take, [code.word(0)])
            code.branch(count > 0, lambda: done.atomic_store(done.load() + count))

        code.loop(0, threads, 1, take_from)


def _emit_member(code: Code) -> None:
    with code.function("member", [Pointer], exported=False) as (context,):
        team, _ = _team_of(context)

        def lead() -> None:
            code.call((team + _PROGRAM).load_pointer(), context)
            (team + _STOP).atomic_store(1)

        def follow() -> None:
            thread = (team + _JOINED).atomic("add", 1) + 1
            own = _line_of(team, thread)

            def is_idle() -> Value:
                return ~_has_tasks((own + _RANGE).atomic_load()) & is_running()

            def serve() -> list[Value]:
                _prefetch_while(own, is_idle)
                wait_while(code, is_idle)
                code.call("drain", context, thread)
                return [is_running()]

            code.repeat(serve)

        def is_running() -> Value:
            return (team + _STOP).atomic_load() == 0

        code.branch(polling.is_calling_thread(context), lead, follow)


def _emit_start(code: Code) -> None:
    """start_team(context, program)"""
    with code.function(Support.START_TEAM, [Pointer, Pointer]) as (context, program):
        team, threads = _team_of(context)

        def together() -> None:
            code.loop(0, threads * _LINE + _MEMBERS, 1, lambda word: (team + word).store(0))
            (team + _PROGRAM).store_pointer(program)
            fork_join, data = (context + Slot.FORK_JOIN).load_pointer(), (context + Slot.FORK_JOIN_DATA).load_pointer()
            code.call(fork_join, code.address_of("member"), context, threads, data)

        code.branch(threads > 1, together, lambda: code.call(program, context))


def _emit_launch(code: Code) -> None:
    """launch(context, kernel, frame, tasks)"""
    with code.function(Support.LAUNCH, [Pointer, Pointer, Pointer, Value]) as (context, kernel, frame, tasks):
        team, threads = _team_of(context)

        def run_alone(task: Value) -> list[Value]:
            def run() -> None:
                code.call(kernel, frame, task, (context + Slot.SCRATCH).load_pointer())
                polling.poll_on_calling_thread(context)

            goes_on = (task < tasks) & is_sound(context)
            code.branch(goes_on, run)
            return [goes_on, task + 1]

        def share(count: Value, thread: Value) -> list[Value]:
            """The leader's is the smaller, since it has had no time to prefetch."""
            return [count * number / threads for number in (thread, thread + 1)]

        def hand_out(thread: Value) -> None:
            member, task_bytes = _line_of(team, thread), (team + _NEXT_TASK_BYTES).load()
            first, end = share((team + _NEXT_TASKS).load(), thread)
            (member + _AHEAD).store((team + _NEXT_WEIGHTS).load() + first * task_bytes)
            (member + _AHEAD_BYTES).store(((end - first) * task_bytes).minimum(code.isa.l2_bytes // 2))
            (member + _KERNEL).store_pointer(kernel)
            (member + _FRAME).store_pointer(frame)
            first, end = share(tasks, thread)
            (member + _RANGE).atomic_store((end << 32) | first)

        def is_unfinished() -> Value:
            def add(thread: Value, done: Value) -> list[Value]:
                return [done + (_line_of(team, thread) + _DONE).atomic_load()]

            return code.loop(0, threads, 1, add, [code.word(0)])[0] != (team + _HANDED_OUT).load()

        def together() -> None:
            (team + _HANDED_OUT).store((team + _HANDED_OUT).load() + tasks)
            code.loop(0, threads, 1, hand_out)
            code.call("drain", context, code.word(0))
            _prefetch_while(_line_of(team, 0), is_unfinished)
            wait_while(code, is_unfinished, partial(polling.poll_on_calling_thread, context))

        is_shared = (threads > 1) & (tasks > 1) & (tasks < _MAX_TASKS) & is_sound(context)
        code.branch(is_shared, together, lambda: code.repeat(run_alone, [code.word(0)]))
