"""The function that makes a provider's calls, from the scripts that `runtime/offload_abi.py` describes."""

from confluir import dtypes
from confluir.codegen.llvm.builder import WORD, Code, Pointer, Value
from confluir.runtime.abi import Slot
from confluir.runtime.offload_abi import FLOAT_ARGUMENTS, FRAME_WORDS, INTEGER_ARGUMENTS, RUN_SCRIPT, UNCHECKED, Word

_FUNCTION, _NUMBER, _EXPECTED, _MOVE_COUNT, _MOVES = range(5)
_NONE_FAILED = 1 << 40


def emit_run_script(code: Code) -> None:
    with code.function(RUN_SCRIPT, [Pointer, Value, Pointer, Value]) as (context, site, buffers, count):
        frame, script = code.stack(FRAME_WORDS, WORD), ((context + Slot.SCRIPTS).load_pointer() + site).load_pointer()

        def run(_: Value, position: Value, failed: Value) -> list[Value]:
            step = script + position
            number = (step + _NUMBER).load()

            def attempt() -> list[Value]:
                status, expected = _call(code, step, frame), (step + _EXPECTED).load()
                has_failed = (expected != UNCHECKED) & (status != expected)
                code.branch(has_failed, lambda: fail(number, status))
                return [has_failed.select(number, failed)]

            (following,) = code.branch(number < failed, attempt, lambda: [failed], [(WORD, 0)])
            return [position + (step + _MOVE_COUNT).load() * 3 + _MOVES, following]

        def fail(number: Value, status: Value) -> None:
            record = {Slot.CHECK: -1 - site, Slot.OFFENDER: status, Slot.LIMIT: number, Slot.FAILURES: 1}
            for slot, value in record.items():
                (context + slot).store(value)

        def run_all() -> None:
            (frame + Word.ZERO).store(0)
            (frame + Word.FRAME).store(frame.address)
            (frame + Word.MEMORY).store((context + Slot.PROVIDER_MEMORY).load())
            code.loop(0, count, 1, lambda n: (frame + (n + Word.BUFFERS)).store((buffers + n).load()))
            code.loop(0, script.load(), 1, run, [code.word(1), code.word(_NONE_FAILED)])

        code.branch((context + Slot.FAILURES).load() == 0, run_all)


def _call(code: Code, step: Pointer, frame: Pointer) -> Value:
    def move(number: Value) -> None:
        to, source, constant = ((step + (number * 3 + _MOVES + part)).load() for part in range(3))
        (frame + to).store((frame + source).load() + constant)

    code.loop(0, (step + _MOVE_COUNT).load(), 1, move)
    # The C calling convention fills registers with integers and floats independently, a callee ignores arguments beyond
    # its own, and a `float` is the low half of a register. So this one signature fits every function.
    integers = [(frame + (Word.INTEGERS + n)).load() for n in range(INTEGER_ARGUMENTS)]
    floats = [(frame + (Word.FLOATS + n)).of(dtypes.float64).load() for n in range(FLOAT_ARGUMENTS)]
    status = code.call((step + _FUNCTION).load_pointer(), *integers, *floats, result=dtypes.int32)
    return status.convert("extsi", WORD)
