"""What Confluir has to achieve on the rows that were measured."""

import statistics
from dataclasses import dataclass

from benchmarks.measure import TOLERANCE

LEAST_RELATIVE_SPEED = 0.8
MOST_COMPILE_SECONDS = 30


@dataclass(frozen=True)
class Goal:
    text: str
    measured: str
    is_met: bool


def relative_speed(result, engine):
    """Against the fastest engine other than Confluir; above 1 is faster."""
    peers = [measurement.latency_seconds for name, measurement in result.measurements.items() if name != "confluir"]
    return min(peers) / result.measurements[engine].latency_seconds


def memory_limit(result):
    return 3 * result.weight_bytes + 10**9


def assess(results):
    failures = [f"{name} on {result.title}: {why}" for result in results for name, why in result.failures.items()]
    agreement = f"Every engine matches eager within {TOLERANCE:g} of the largest output"
    goals = [Goal(agreement, "; ".join(failures) or "all do", not failures)]
    ours = [(result, result.measurements["confluir"]) for result in results if "confluir" in result.measurements]
    if not ours:
        return goals

    speed, slowest = min((r.measurements["eager"].latency_seconds / m.latency_seconds, r.title) for r, m in ours)
    mean = statistics.geometric_mean(relative_speed(result, "confluir") for result, _ in ours)
    seconds, longest = max((m.compile_seconds, r.title) for r, m in ours)
    share, largest = max((m.peak_bytes / memory_limit(r), r.title) for r, m in ours)
    return [
        *goals,
        Goal("No row is slower than eager", f"at worst {speed:.2f}x ({slowest})", speed >= 1),
        Goal(
            f"The geometric mean is at least {LEAST_RELATIVE_SPEED}x the fastest peer's speed",
            f"{mean:.2f}x",
            mean >= LEAST_RELATIVE_SPEED,
        ),
        Goal(
            f"Every row compiles in under {MOST_COMPILE_SECONDS} s",
            f"at worst {seconds:.1f} s ({longest})",
            seconds < MOST_COMPILE_SECONDS,
        ),
        Goal("Every row compiles in under 3x its weights + 1 GB", f"at worst {share:.0%} of it ({largest})", share < 1),
    ]
