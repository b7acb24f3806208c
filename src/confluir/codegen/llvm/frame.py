"""What a kernel is called with: `kernel(frame, task, scratch)`, the frame being a context, buffers and sizes."""

from collections.abc import Sequence

from confluir.codegen.llvm.builder import Code, Pointer, Value
from confluir.codegen.llvm.storage import stored_type
from confluir.dtypes import DType
from confluir.formula import Symbol
from confluir.runtime.abi import Check, Slot


def is_sound(context: Pointer) -> Value:
    """Whether the call has neither failed nor been cancelled."""
    return (context + Slot.FAILURES).atomic_load() == 0


class Frame:
    def __init__(self, code: Code, context: Pointer, symbols: Sequence[Symbol], checks: list[Check]) -> None:
        self.code, self.context, self._checks = code, context, checks
        self.sizes = {symbol: (context + (Slot.VALUES + number)).load() for number, symbol in enumerate(symbols)}
        self.buffers: list[Pointer] = []

    @staticmethod
    def of_kernel(
        code: Code,
        words: Pointer,
        buffers: int,
        own_sizes: Sequence[Symbol],
        symbols: Sequence[Symbol],
        checks: list[Check],
    ) -> "Frame":
        """`words` holds the context's address, then those of the `buffers`, then the values of `own_sizes`."""
        frame = Frame(code, words.load_pointer(), symbols, checks)
        frame.buffers = [(words + position).load_pointer() for position in range(1, 1 + buffers)]
        frame.sizes |= {size: (words + position).load() for position, size in enumerate(own_sizes, 1 + buffers)}
        return frame

    def buffer(self, position: int, dtype: DType) -> Pointer:
        return self.buffers[position].of(stored_type(dtype))

    def number_of(self, check: Check) -> int:
        if check not in self._checks:
            self._checks.append(check)
        return self._checks.index(check) + 1

    def fail(self, check: Check, values: Sequence[Value]) -> None:
        """Record the failure, unless another came first. The kernel goes on, and later ones are skipped."""

        def record() -> None:
            for slot, value in zip((Slot.OFFENDER, Slot.LIMIT), values, strict=False):
                (self.context + slot).store(value)
            (self.context + Slot.CHECK).atomic_store(self.number_of(check))

        self.code.branch((self.context + Slot.FAILURES).atomic("add", 1) == 0, record)
