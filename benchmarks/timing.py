"""The one way in which calls are timed."""

import statistics
import time
from functools import partial

SETTLE_SECONDS = 0.2  # an idle thread pool spins for a while before it sleeps
_LEAST_CALLS = 2


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_calls(call, seconds):
    """One turn: the time of each call that fits in it."""
    call()  # wakes the threads and refills the caches
    samples, deadline = [], time.perf_counter() + seconds
    while len(samples) < _LEAST_CALLS or time.perf_counter() < deadline:
        samples.append(seconds_of(call))
    return samples


def take_turns(turns, rounds, pause=0):
    """The median of the times that each returns. They alternate, so that a machine whose speed drifts favours none."""
    samples = [[] for _ in turns]
    for _ in range(rounds):
        for turn, own in zip(turns, samples, strict=True):
            time.sleep(pause)
            own += turn()
    return [statistics.median(own) for own in samples]


def median_seconds(calls, rounds=7, seconds=0.2, pause=0):
    """Of calls in this process. Those with thread pools of their own need a `pause` between their turns."""
    return take_turns([partial(time_calls, call, seconds) for call in calls], rounds, pause)
