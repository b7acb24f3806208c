"""How long a call's workspace is kept."""

import threading
import weakref
from types import SimpleNamespace

import pytest

from confluir.runtime import memory
from confluir.runtime.memory import LARGE_BLOCK, BlockPool


def use(pool, size):
    """Refers to the block that a call got, without keeping it."""
    block = pool.take(size)
    assert block.size >= size
    pool.give_back(block)
    return weakref.ref(block)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(memory, "time", clock)
    monkeypatch.setattr(memory, "LINGER_SECONDS", 0.01)
    return clock


def test_one_large_call_leaves_nothing_behind(clock):
    pool = BlockPool()
    small = use(pool, 1000)
    for _ in range(3):
        assert use(pool, LARGE_BLOCK)() is None
        clock.now += 1
    assert use(pool, 1000)() is small() is not None


def test_large_calls_in_a_row_share_a_block_until_they_stop(clock):
    pool = BlockPool()
    use(pool, LARGE_BLOCK)
    kept = use(pool, LARGE_BLOCK)
    for _ in range(5):
        use(pool, 1000)
        assert use(pool, LARGE_BLOCK)() is kept() is not None
    released = threading.Event()
    weakref.finalize(kept(), released.set)
    clock.now += 1
    assert released.wait(60)


def test_growing_a_small_block_does_not_make_it_a_large_one():
    pool = BlockPool()
    use(pool, LARGE_BLOCK - 2000)
    assert use(pool, LARGE_BLOCK - 1000)() is not None
