"""Whether rules may leave an op whole for a kernel of our code generator, which no other consumer would know."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_are_at_hand = ContextVar("has_own_kernels", default=False)


@contextmanager
def for_own_kernels() -> Iterator[None]:
    token = _are_at_hand.set(True)
    try:
        yield
    finally:
        _are_at_hand.reset(token)


def has_own_kernels() -> bool:
    return _are_at_hand.get()
