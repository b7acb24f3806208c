"""An entry point's `plan`: binds the sizes, checks them, and works out the results' shapes and the workspace.

Every check is evaluated, and the first that fails is reported, so there is no early exit to branch to.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import count
from operator import or_

from confluir.codegen.llvm.builder import WORD, Code, Pointer, Value
from confluir.codegen.program import team
from confluir.codegen.program.checked_sizes import DOUBLE_WORD, CheckedSizes
from confluir.codegen.program.routines import Routine
from confluir.errors import UnsupportedError
from confluir.formula import UNBOUNDED, Size, Symbol, coefficient, is_nonnegative, product, substitute, symbols
from confluir.runtime.abi import Slot, Status, plan_symbol, verbatim
from confluir.runtime.signature import Guard, Signature, Spec

_TOO_LARGE = "cannot allocate the memory for these sizes: counting it overflows 63 bits"
# These stand for words of the context in the formula for the workspace.
_THREADS, _SCRATCH_BYTES = Symbol("(threads)"), Symbol("(scratch bytes)")


def emit_plan(
    code: Code, routine: Routine, sizes: Sequence[Symbol], scratch_bytes: Sequence[Size], messages: list[str]
) -> None:
    """`scratch_bytes` is for each stage. The checks that it emits add to `messages`."""
    if _TOO_LARGE not in messages:
        messages.append(_TOO_LARGE)
    with code.function(plan_symbol(routine.name), [Pointer], has_result=True, is_scalar=True) as (context,):

        def plan_stage(number: int) -> None:
            emitter = _PlanEmitter(context, routine, sizes, messages)
            if routine.signature is not None:
                emitter.check_sizes(routine.signature, number)
            emitter.count_memory(number, scratch_bytes[number])
            emitter.report_first_failure()

        current = (context + Slot.STAGE).load()
        for number in range(len(routine.stages)):
            code.branch(current == number, partial(plan_stage, number))
        check = (context + Slot.CHECK).load()
        failure = (check == messages.index(_TOO_LARGE) + 1).select(Status.TOO_LARGE, code.word(Status.BAD_INPUT))
        code.give_result((check == 0).select(Status.DONE, failure))


class _PlanEmitter:
    """Emits the code for one stage."""

    def __init__(self, context: Pointer, routine: Routine, sizes: Sequence[Symbol], messages: list[str]) -> None:
        self._code, self._context, self._routine, self._messages = context.code, context, routine, messages
        self._failures: list[tuple[Value, Value]] = []  # each condition, with the number of its message
        self._size_at = dict(zip(sizes, count(Slot.VALUES)))
        self._values = {symbol: (context + word).load() for symbol, word in self._size_at.items()}
        self._checked = CheckedSizes(self._code, self._values, WORD)
        # A guard is about numbers, which may well pass 63 bits without being the size of anything.
        self._exact = CheckedSizes(self._code, self._values, DOUBLE_WORD)

    def check_sizes(self, signature: Signature, stage: int) -> None:
        if stage == 0:
            words = count(self._routine.shapes_at)
            given = [(spec, [next(words) for _ in spec.sizes]) for spec in signature.inputs]
            self._bind(signature, [pair for spec, own in given for pair in zip(spec.sizes, own, strict=True)])
            for spec, own in given:
                self._check_shape(spec, own)
            for symbol in signature.symbols:
                self._check_range(signature, symbol)
        for guard in self._routine.stages[stage].guards:
            is_broken = self._exact(guard.condition) < 0
            self._fail_if(self._exact.overflowed, verbatim(f"the sizes are too large to check for {guard.message}"))
            self._fail_if(is_broken, self._guard_message(signature, guard, stage))

    def count_memory(self, stage: int, scratch_bytes: Size) -> None:
        context, checked = self._context, self._checked
        for result in self._routine.results:
            if result.stage == stage:
                checked(product(result.spec.shape) * result.spec.dtype.itemsize)  # so that the caller need not check it
                for word, size in enumerate(result.spec.shape, result.shape_at):
                    (context + word).store(checked(size))
        self._values[_THREADS], self._values[_SCRATCH_BYTES] = (context + Slot.THREADS).load(), checked(scratch_bytes)
        for_threads = team.FIXED_BYTES + _THREADS.formula * (team.MEMBER_BYTES + _SCRATCH_BYTES.formula)
        (context + Slot.SCRATCH_BYTES).store(self._values[_SCRATCH_BYTES])
        (context + Slot.WORKSPACE_BYTES).store(checked.apply("+", for_threads, self._routine.stages[stage].arena_bytes))
        self._fail_if(checked.overflowed, _TOO_LARGE)

    def _bind(self, signature: Signature, equations: Sequence[tuple[Size, int]]) -> None:
        """Each equation says that a formula equals a word of the context. Solving does not yet check it."""
        unknown = set(signature.symbols)
        while unknown:
            if (solvable := _first_solvable(equations, unknown)) is None:
                names = ", ".join(map(str, sorted(unknown)))
                raise UnsupportedError(f"{signature.origin(unknown)}: {names} cannot be worked out from the shapes")
            symbol, slope, size, word = solvable
            actual = Symbol(f"(word {word})", UNBOUNDED)
            self._values[actual] = (self._context + word).load()
            self._values[symbol] = self._checked((actual.formula - substitute(size, {symbol: 0})) // slope)
            (self._context + self._size_at[symbol]).store(self._values[symbol])
            unknown.remove(symbol)

    def _check_shape(self, spec: Spec, words: Sequence[int]) -> None:
        actual = [(self._context + word).load() for word in words]
        faults = [self._checked(size) != value for size, value in zip(spec.sizes, actual, strict=True)]
        faults += [value < 0 for size, value in zip(spec.shape, actual, strict=False) if not is_nonnegative(size)]
        used = sorted({symbol for size in spec.sizes for symbol in symbols(size)})
        what = "shape" if spec.number is None else "the value"
        expected = verbatim(f"input {spec.name!r}: expected {what} {list(spec.sizes)}")
        where = f" with {self._spelled(used)}" if used else ""
        came = ", ".join(f"{{{word}}}" for word in words)
        if faults:
            self._fail_if(reduce(or_, faults, self._checked.overflowed), f"{expected}{where}, got [{came}]")

    def _check_range(self, signature: Signature, symbol: Symbol) -> None:
        high = min(symbol.high, WORD.highest) if isinstance(symbol.high, int) else WORD.highest
        is_outside = (self._values[symbol] < max(symbol.low, WORD.lowest)) | (self._values[symbol] > high)
        limits = f"at least {symbol.low}" if symbol.high is None else f"from {symbol.low} to {symbol.high}"
        expected = verbatim(f"{signature.origin([symbol])}: expected {symbol} to be {limits}")
        self._fail_if(is_outside, f"{expected}, got {{{self._size_at[symbol]}}}")

    def _guard_message(self, signature: Signature, guard: Guard, stage: int) -> str:
        if stage == 0:
            used = sorted(symbols(guard.condition))
            return verbatim(f"{signature.origin(used)}: expected {guard.message}, got ") + self._spelled(used)
        before = self._routine.stages[stage - 1]
        assert before.measures is not None
        measured, location = self._size_at[before.measures], verbatim(before.steps[-1].info.location)
        return f"expected {verbatim(guard.message)}, but the data gave {{{measured}}} at {location}"

    def _spelled(self, used: Iterable[Symbol]) -> str:
        return ", ".join(f"{verbatim(symbol.name)} = {{{self._size_at[symbol]}}}" for symbol in used)

    def _fail_if(self, condition: Value, message: str) -> None:
        if message not in self._messages:
            self._messages.append(message)
        number = self._code.word(self._messages.index(message) + 1)
        self._failures.append((condition, number))

    def report_first_failure(self) -> None:
        check = self._context + Slot.CHECK
        first, earlier = self._code.word(0), check.load()
        for condition, number in reversed(self._failures):
            first = condition.select(number, first)
        check.store((earlier == 0).select(first, earlier))


def _first_solvable(
    equations: Sequence[tuple[Size, int]], unknown: set[Symbol]
) -> tuple[Symbol, Size, Size, int] | None:
    """The one unknown of a size such as `n`, `2*n + 1` or `known*n`, its slope, and the equation.

    A constant slope is preferred, since any other may turn out to be zero.
    """
    found = []
    for size, word in equations:
        if len(open_symbols := symbols(size) & unknown) == 1:
            (symbol,) = open_symbols
            if (slope := coefficient(size, symbol)) is not None:
                found.append((symbol, slope, size, word))
    return min(found, key=lambda item: not isinstance(item[1], int), default=None)
