"""Signals during a native call."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._higher_order_ops import while_loop

import confluir
from tests.helpers import assert_same

ENDLESS = 1 << 60


@contextlib.contextmanager
def signalled(handler=signal.default_int_handler):
    """The timer counts the process's own work, so it goes off within the call however busy the machine is."""
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(100_000))

    def forward(self, x, steps):
        calls = self.calls.add_(1).sum()
        return calls, while_loop(lambda n, x: n < steps, lambda n, x: (n + 1, x.cos()), (torch.tensor(0), x))[1]


@pytest.fixture(scope="module")
def counting():
    return confluir.capture(Counting(), (torch.ones(50_000), torch.tensor(3)))


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_a_loop_and_leaves_the_state_as_it_was(counting, threads):
    executable, model, x = confluir.compile(counting, threads=threads), Counting(), torch.ones(50_000)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), signalled():
            executable(x, torch.tensor(ENDLESS))
        assert_same(executable(x, torch.tensor(2)), (model.calls.add_(1).sum(), x.cos().cos()))


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_a_single_long_kernel(threads):
    def source(x, y):
        return (x[:, None] * y).sin().sum(1)

    small, huge = torch.ones(40), torch.ones(3_000_000)
    executable = confluir.compile(source, (small, small + 1), dynamic_shapes=[{0: "n"}, {0: "m"}], threads=threads)
    with pytest.raises(KeyboardInterrupt), signalled():
        executable(huge, huge[:300_000])
    assert_same(executable(small, small), source(small, small))


def test_a_handler_decides_what_a_signal_means():
    def count(steps):
        return while_loop(lambda n: n < steps, lambda n: (n + 1,), (torch.tensor(0),))[0]

    executable, seen = confluir.compile(count, (torch.tensor(3),)), []

    def patient(*_):
        """It lets the call go on the first time, and may make calls of its own."""
        seen.append(executable(torch.tensor(5)))
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(executable, torch.tensor(6)).result())
        if len(seen) > 2:
            raise TimeoutError("enough")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)

    with pytest.raises(TimeoutError, match="enough"), signalled(patient):
        executable(torch.tensor(ENDLESS))
    assert [*seen, executable(torch.tensor(7))] == [5, 6, 5, 6, 7]
