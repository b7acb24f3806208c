"""Asks the caller now and then whether to cancel the call.

A cancelled call is one that has failed with no check to blame: what skips the work after a failure skips it here too.

Reading the clock costs more than a small kernel. So while the clock stands still between two readings, the number of
chances that pass until the next one doubles.
"""

from confluir import dtypes
from confluir.codegen.llvm.builder import WORD, Code, Pointer, Value
from confluir.runtime.abi import CACHE_LINE, Slot, Support

# The calling thread keeps these words at the start of the workspace, on a line that no other thread reads.
STATE_BYTES = CACHE_LINE
_COUNTDOWN, _STRIDE, _LAST_READING, _NEXT_QUESTION = _WORDS = range(4)

_INTERVAL_MILLISECONDS = 100  # Python's answer can take five, while another thread has the GIL
_MAX_STRIDE = 64
_COARSE_CLOCK = 6  # Linux's CLOCK_MONOTONIC_COARSE
_LOOK_AT_CLOCK = "look_at_clock"


def emit_poll(code: Code) -> None:
    """poll(context), which any thread may call at any rate. A call that is shorter than the interval never asks."""
    _emit_look_at_clock(code)
    with code.function(Support.POLL, [Pointer]) as (context,):
        code.branch(is_calling_thread(context), lambda: poll_on_calling_thread(context))


def start_polling(context: Pointer) -> None:
    (context + Slot.CALLING_THREAD).store(context.code.call("pthread_self", result=WORD))
    for word in _WORDS:
        (_state(context) + word).store(0)


def is_calling_thread(context: Pointer) -> Value:
    return context.code.call("pthread_self", result=WORD) == (context + Slot.CALLING_THREAD).load()


def poll_on_calling_thread(context: Pointer) -> None:
    """For the object that `emit_poll` has written into."""
    countdown = _state(context) + _COUNTDOWN
    remaining = countdown.load()
    countdown.store(remaining - 1)
    context.code.branch(remaining <= 0, lambda: context.code.call(_LOOK_AT_CLOCK, context))


def _state(context: Pointer) -> Pointer:
    return (context + Slot.WORKSPACE).load_pointer()


def _emit_look_at_clock(code: Code) -> None:
    with code.function(_LOOK_AT_CLOCK, [Pointer], exported=False) as (context,):
        state, now = _state(context), _milliseconds(code)
        longer = ((state + _STRIDE).load() * 2 + 1).minimum(_MAX_STRIDE)
        stride, due = (now == (state + _LAST_READING).load()).select(longer, 0), (state + _NEXT_QUESTION).load()
        for word, value in {_COUNTDOWN: stride, _STRIDE: stride, _LAST_READING: now}.items():
            (state + word).store(value)

        def ask() -> None:
            function, data = (context + Slot.POLL).load_pointer(), (context + Slot.POLL_DATA).load_pointer()
            code.branch(code.call(function, data, result=WORD) != 0, lambda: (context + Slot.FAILURES).atomic("add", 1))

        def on_time() -> None:
            (state + _NEXT_QUESTION).store(now + _INTERVAL_MILLISECONDS)
            code.branch((due != 0) & ((context + Slot.POLL).load() != 0), ask)

        code.branch(now >= due, on_time)


def _milliseconds(code: Code) -> Value:
    seconds = code.stack(2, WORD)  # and nanoseconds
    code.call("clock_gettime", code.constant(_COARSE_CLOCK, dtypes.int32), seconds, result=dtypes.int32)
    return seconds.load() * 1000 + (seconds + 1).load() / 1_000_000
