"""Brings out a source's dependence on random numbers and on the time, which one more run alone might not show."""

import contextlib
import functools
import pickle
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from confluir.frontends.probing.reach import is_code_with, is_library

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
_STEP_SECONDS = 397 * 86_400 + 13 * 3_600 + 17 * 60 + 29  # changes every field of a date

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_NAMES_OF_CHANCE = frozenset(("random", "default_rng", "secrets", "urandom", "uuid4"))


@contextlib.contextmanager
def clocks_moved_on(steps: int) -> Iterator[None]:
    """Only for the user's code, on this thread. Without that, `int(time.time())` would seem to be a constant."""
    threads = [threading.get_ident()]

    def moved(clock: Callable[[], Any], distance: int) -> Callable[[], Any]:
        @functools.wraps(clock)
        def read() -> Any:
            is_moved = threading.get_ident() in threads and not is_library(sys._getframe(1).f_globals.get("__name__"))
            return clock() + distance * is_moved

        return read

    with contextlib.ExitStack() as undo:
        undo.callback(threads.clear)  # for whoever imports a clock by name meanwhile
        for name, unit in [*((name, 1) for name in _CLOCKS), *((f"{name}_ns", 10**9) for name in _CLOCKS)]:
            undo.callback(setattr, time, name, clock := getattr(time, name))
            setattr(time, name, moved(clock, steps * _STEP_SECONDS * unit))
        yield


def state_of_generators(reachable: Iterable[Any]) -> bytes:
    """It changes with each draw from `random`, from `numpy.random`, or from a generator among these."""
    own = [value for value in reachable if isinstance(value, _GENERATORS) and not may_draw_unseen(value)]
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), own))


def may_draw_unseen(value: Any) -> bool:
    """From the system's entropy, or from a generator that it makes anew."""
    return isinstance(value, random.SystemRandom) or is_code_with(value, _NAMES_OF_CHANCE)
