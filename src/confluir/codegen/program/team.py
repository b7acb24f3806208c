"""The code that spreads kernels over threads.

One parallel region spans a whole call. The calling thread runs the program, and for each kernel gives every thread a
range of tasks. A thread that finishes its own range takes from the others, so the caller waits for tasks and never
for a thread: one that is late, descheduled or missing holds nobody up.
"""

from collections.abc import Callable

from confluir import dtypes
from confluir.codegen.llvm.builder import WORD, Code, Pointer, Value
from confluir.runtime.abi import CACHE_LINE, POOL_SEMAPHORE_OFFSET, TEAM_HEADER_BYTES, Slot, Support

_LINE = CACHE_LINE // 8

# Words of the team's memory. Each thread's range follows, on a line of its own, as `end << 32 | next`.
_KERNEL, _FRAME, _PROGRAM, _LEADER, _SCRATCH_BYTES = range(5)
_DONE = _LINE
_STOP, _JOINED = 2 * _LINE, 2 * _LINE + 1
_RANGES = TEAM_HEADER_BYTES // 8

# Words of the pool's memory.
_BUSY, _BODY, _ARGUMENT, _TICKETS, _FINISHED = range(5)

_SPINS_BEFORE_YIELD = 2000
_SPINS_BEFORE_SLEEP = 20000
_MAX_TASKS = 1 << 30


def emit_support(code: Code) -> None:
    _emit_drain(code)
    _emit_member(code)
    _emit_start(code)
    _emit_launch(code)
    _emit_pool_fork_join(code)
    _emit_pool_worker(code)


def _wait_while(code: Code, condition: Callable[[], Value]) -> None:
    def spin(spins: Value) -> list[Value]:
        waiting = condition()
        code.branch(
            waiting, lambda: code.branch(spins < _SPINS_BEFORE_YIELD, lambda: _pause(code), lambda: _yield(code))
        )
        return [waiting, spins + 1]

    code.repeat(spin, [code.word(0)])


def _pause(code: Code) -> None:
    code.call(code.isa.spin_hint)


def _yield(code: Code) -> None:
    code.call("sched_yield", result=dtypes.int32)


def _has_tasks(word: Value) -> Value:
    return (word & 0xFFFFFFFF) < (word >> 32)


def _range_of(team: Pointer, thread: Value) -> Pointer:
    return team + (thread * _LINE + _RANGES)


def _emit_drain(code: Code) -> None:
    """Run tasks until none is left, starting with the thread's own."""
    with code.function("confluir_drain", [Pointer, Value], exported=False) as (context, thread):
        team, threads = (context + Slot.TEAM).load_pointer(), (context + Slot.THREADS).load()
        scratch = (context + Slot.SCRATCH).load_pointer(dtypes.int8) + thread * (team + _SCRATCH_BYTES).load()

        def take_from(offset: Value, done: Value) -> list[Value]:
            tasks = _range_of(team, (thread + offset) % threads)

            def take(count: Value) -> list[Value]:
                claim = code.branch(
                    _has_tasks(tasks.atomic_load()),
                    lambda: [tasks.atomic("add", 1)],
                    lambda: [code.word(0)],
                    [(WORD, 0)],
                )[0]

                # The kernel is read only after a claim: it cannot change while a claimed task is unfinished.
                def run() -> None:
                    code.call(
                        (team + _KERNEL).load_pointer(), (team + _FRAME).load_pointer(), claim & 0xFFFFFFFF, scratch
                    )

                code.branch(_has_tasks(claim), run)
                return [_has_tasks(claim), count + _has_tasks(claim).convert("extui", WORD)]

            return code.repeat(take, [done])

        (done,) = code.loop(0, threads, 1, take_from, [code.word(0)])
        code.branch(done > 0, lambda: (team + _DONE).atomic("add", done))


def _emit_member(code: Code) -> None:
    with code.function("confluir_member", [Pointer], exported=False) as (context,):
        team = (context + Slot.TEAM).load_pointer()

        def lead() -> None:
            code.call((team + _PROGRAM).load_pointer(), context)
            (team + _STOP).atomic_store(1)

        def follow() -> None:
            thread = (team + _JOINED).atomic("add", 1) + 1

            def serve() -> list[Value]:
                _wait_while(code, lambda: ~_has_tasks(_range_of(team, thread).atomic_load()) & is_running())
                code.call("confluir_drain", context, thread)
                return [is_running()]

            code.repeat(serve)

        def is_running() -> Value:
            return (team + _STOP).atomic_load() == 0

        code.branch(code.call("pthread_self", result=WORD) == (team + _LEADER).load(), lead, follow)


def _emit_start(code: Code) -> None:
    """start(context, program, scratch_bytes)"""
    with code.function(Support.START.symbol, [Pointer, Pointer, Value]) as (context, program, scratch_bytes):
        team, threads = (context + Slot.TEAM).load_pointer(), (context + Slot.THREADS).load()

        def together() -> None:
            code.loop(0, threads * _LINE + _RANGES, 1, lambda word: (team + word).store(0))
            (team + _PROGRAM).store_pointer(program)
            (team + _LEADER).store(code.call("pthread_self", result=WORD))
            (team + _SCRATCH_BYTES).store(scratch_bytes)
            fork_join, data = (context + Slot.FORK_JOIN).load_pointer(), (context + Slot.FORK_JOIN_DATA).load_pointer()
            code.call(fork_join, code.address_of("confluir_member"), context, threads, data)

        code.branch(threads > 1, together, lambda: code.call(program, context))


def _emit_launch(code: Code) -> None:
    """launch(context, kernel, frame, tasks)"""
    with code.function(Support.LAUNCH.symbol, [Pointer, Pointer, Pointer, Value]) as (context, kernel, frame, tasks):
        team, threads = (context + Slot.TEAM).load_pointer(), (context + Slot.THREADS).load()

        def alone() -> None:
            code.loop(0, tasks, 1, lambda task: code.call(kernel, frame, task, (context + Slot.SCRATCH).load_pointer()))

        def hand_out(thread: Value) -> None:
            first, end = ((tasks * number + threads - 1) / threads for number in (thread, thread + 1))
            _range_of(team, thread).atomic_store((end << 32) | first)

        def together() -> None:
            (team + _KERNEL).store_pointer(kernel)
            (team + _FRAME).store_pointer(frame)
            (team + _DONE).atomic_store(0)
            code.loop(0, threads, 1, hand_out)
            code.call("confluir_drain", context, code.word(0))
            _wait_while(code, lambda: (team + _DONE).atomic_load() != tasks)

        is_shared = (threads > 1) & (tasks > 1) & (tasks < _MAX_TASKS)
        code.branch((context + Slot.FAILURES).atomic_load() == 0, lambda: code.branch(is_shared, together, alone))


def _emit_pool_fork_join(code: Code) -> None:
    """Stands in for GOMP_parallel. A call that finds the pool busy runs on its own thread."""
    with code.function(Support.POOL_FORK_JOIN.symbol, [Pointer, Pointer, Value, Pointer]) as (
        body,
        argument,
        threads,
        pool,
    ):
        semaphore = pool.of(dtypes.int8) + POOL_SEMAPHORE_OFFSET

        def wake(_: Value) -> None:
            code.call("sem_post", semaphore, result=dtypes.int32)

        def together() -> None:
            (pool + _BODY).store_pointer(body)
            (pool + _ARGUMENT).store_pointer(argument)
            (pool + _FINISHED).atomic_store(0)
            (pool + _TICKETS).atomic_store(threads - 1)
            code.loop(1, threads, 1, wake)
            code.call(body, argument)
            joined = threads - 1 - (pool + _TICKETS).atomic("xchg", 0).maximum(0)
            _wait_while(code, lambda: (pool + _FINISHED).atomic_load() != joined)
            (pool + _BUSY).atomic_store(0)

        code.branch((pool + _BUSY).atomic("xchg", 1) == 0, together, lambda: code.call(body, argument))


def _emit_pool_worker(code: Code) -> None:
    with code.function(Support.POOL_WORKER.symbol, [Pointer]) as (pool,):
        semaphore = pool.of(dtypes.int8) + POOL_SEMAPHORE_OFFSET

        def poll(spins: Value) -> list[Value]:
            _pause(code)
            is_idle = code.call("sem_trywait", semaphore, result=dtypes.int32) != 0
            code.branch(is_idle & (spins == 0), lambda: code.call("sem_wait", semaphore, result=dtypes.int32))
            return [is_idle & (spins > 0), spins - 1]

        def join() -> None:
            code.call((pool + _BODY).load_pointer(), (pool + _ARGUMENT).load_pointer())
            (pool + _FINISHED).atomic("add", 1)

        def serve() -> list[Value]:
            code.repeat(poll, [code.word(_SPINS_BEFORE_SLEEP)])
            code.branch((pool + _TICKETS).atomic("add", -1) > 0, join)
            return [code.constant(1, dtypes.bool_)]

        code.repeat(serve)
