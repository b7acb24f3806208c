"""Times each kernel, by standing in for the function through which compiled code launches them."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from confluir.formula import Size, Symbol
from confluir.runtime.abi import Slot, Support
from confluir.runtime.executable import Executable
from confluir.runtime.loader import address_of

_Launch = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_SECONDS, _MIN_CALLS, _MAX_CALLS = 0.5, 3, 200


@dataclass(frozen=True)
class Profile:
    """Medians, in seconds."""

    call: float  # without the cost of timing kernels
    launches: list[float]  # of the kernels that the program itself launches; a loop includes those in it
    gaps: list[float]  # before each of those and after the last, which is when a provider runs
    sizes: Mapping[Symbol, Size]


def profile(executable: Executable, arguments: Callable[[], tuple[Any, Any]]) -> Profile:
    marks: list[float] = []
    depth, image, symbols = 0, executable._image, executable._binary.sizes
    launch = _Launch(image.address(Support.LAUNCH))
    sizes = dict(executable._example_sizes)  # each launch adds those that the call has measured by then

    def timed_launch(context: int, *operands: Any) -> None:
        nonlocal depth
        depth, start = depth + 1, time.perf_counter()
        launch(context, *operands)
        depth, end = depth - 1, time.perf_counter()
        if not depth:
            marks.extend((start, end))
            words = (ctypes.c_int64 * (Slot.VALUES + len(symbols))).from_address(context)
            sizes.update(zip(symbols, words[Slot.VALUES :], strict=True))

    def intervals() -> list[float]:
        calls: list[list[float]] = []
        deadline = time.perf_counter() + _SECONDS
        while len(calls) < _MIN_CALLS or (time.perf_counter() < deadline and len(calls) < _MAX_CALLS):
            args, kwargs = arguments()
            marks[:] = [time.perf_counter()]
            executable(*args, **kwargs)
            marks.append(time.perf_counter())
            calls.append([end - start for start, end in pairwise(marks)])
        return [statistics.median(column) for column in zip(*calls, strict=True)]

    (call,) = intervals()
    callback = _Launch(timed_launch)
    with image.redirecting(Support.LAUNCH, address_of(callback)):
        parts = intervals()
    return Profile(call, parts[1::2], parts[::2], sizes)
