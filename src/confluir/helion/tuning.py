"""Chooses among configs by timing them."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import helion
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from confluir.frontends.helion.internals import BoundView
from confluir.helion.configs import default_config

_TIMING_SECONDS = 0.05
_TOLERANCE = 1e-2  # Helion's own default, as block sizes change the order of sums


def autotune(bound_kernel: Any, args: Sequence[Any], force: bool) -> Any:
    """The fastest of the kernel's own configs; with none, our default; if forced, the best that a search finds."""
    view, given = BoundView(bound_kernel), bound_kernel.kernel.configs
    searches = force and bound_kernel.settings.autotune_effort != "none"
    if not given and not searches:
        return default_config(view)
    trials = _Trials(bound_kernel, args)
    best = min([*given, default_config(view)] if searches else given, key=trials.seconds)
    if trials.seconds(best) == math.inf:
        raise trials.failures[0]
    while searches:
        better = min(_neighbours(view, view.complete(best)), key=trials.seconds, default=best)
        if trials.seconds(better) >= 0.97 * trials.seconds(best):
            break
        best = better
    return best


def _neighbours(view: BoundView, config: Any) -> Iterator[Any]:
    for position, (least, most) in enumerate(view.open_blocks().values()):
        for size in (config.block_sizes[position] // 2, config.block_sizes[position] * 2):
            if least <= size <= most:
                sizes = [*config.block_sizes[:position], size, *config.block_sizes[position + 1 :]]
                yield helion.Config(**{**config, "block_sizes": sizes})
    for name, fragment in view.tunables().items():
        for value in fragment.pattern_neighbors(config[name]):
            yield helion.Config(**{**config, name: value})


class _Trials:
    """The first config that runs sets the results. One that fails, or gives others, takes for ever."""

    def __init__(self, bound_kernel: Any, args: Sequence[Any]) -> None:
        self._bound, self._args = bound_kernel, tuple(args)
        self._times: dict[str, float] = {}
        self._expected: list[torch.Tensor] | None = None
        self.failures: list[Exception] = []

    def seconds(self, config: Any) -> float:
        if str(config) not in self._times:
            try:
                with torch.random.fork_rng(devices=[]):  # every config draws the same numbers
                    self._times[str(config)] = self._measure(self._bound.compile_config(config))
            except Exception as error:  # host code runs too, and may refuse a block size in any way
                self.failures.append(error)
                self._times[str(config)] = math.inf
        return self._times[str(config)]

    def _measure(self, run: Callable[..., Any]) -> float:
        copies = self._copies()
        results = [x for x in tree_leaves((run(*copies), copies)) if isinstance(x, torch.Tensor)]
        if self._expected is None:
            self._expected = results
        elif self._bound.settings.autotune_accuracy_check:
            self._compare(results, self._expected)
        times: list[float] = []
        end = time.perf_counter() + _TIMING_SECONDS
        while len(times) < 3 or time.perf_counter() < end:
            copies = self._copies()
            start = time.perf_counter()
            run(*copies)
            times.append(time.perf_counter() - start)
        return min(times)

    def _copies(self) -> tuple[Any, ...]:
        """The kernel may update its arguments."""
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), self._args)

    def _compare(self, results: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
        given = self._bound.settings.autotune_baseline_atol, self._bound.settings.autotune_baseline_rtol
        for result, model in zip(results, expected, strict=True):
            atol, rtol = ((_TOLERANCE if x is None else x) if model.is_floating_point() else 0 for x in given)
            torch.testing.assert_close(result, model, atol=atol, rtol=rtol, equal_nan=True)
