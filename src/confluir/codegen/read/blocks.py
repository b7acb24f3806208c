"""Finds runs of blocks that do the same to other arguments, as the layers of a deep model do."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from torch_mlir import ir

_MIN_LENGTH = 8  # ops in a block
_MIN_SPARED_OPS = 100


class Block(NamedTuple):
    """Consecutive ops of a function. The op in front of them gives `taken`, and the last of them gives `given`."""

    start: int
    end: int
    taken: ir.Value
    given: ir.Value
    arguments: list[ir.Value]  # those of the function that nothing else uses
    returned: list[ir.Value]  # what the function returns of its values


Run = list[Block]  # each takes what the one before gives, and whatever else it uses from outside, all of them use


def find_runs(function: ir.OpView) -> list[Run]:
    """In order, and without overlap."""
    if len(function.regions[0].blocks[0].operations) < 2 * _MIN_SPARED_OPS:
        return []
    body, runs = _Body(function.regions[0].blocks[0]), list[Run]()
    for start, end, length in _periodic_stretches(body.kinds):
        if all(end <= run[0].start or run[-1].end <= start for run in runs):
            # Layers may take turns at what they share, such as two masks.
            runs += list(body.runs(start, end, length)) or body.runs(start, end, 2 * length)
    return sorted(runs, key=lambda run: run[0].start)


class _Body:
    """Ops are known by their positions. Two of one kind differ in nothing but their locations and what they use."""

    def __init__(self, block: ir.Block) -> None:
        self._ops = [view.operation for view in block.operations]
        self._results = [list(op.results) for op in self._ops]
        self._used: list[list[ir.Value]] = [[] for _ in self._ops]
        numbers: dict[Hashable, int] = {}
        kinds = map(_kind, self._ops, self._used)
        self.kinds = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self._arguments, self._returned = set(block.arguments), set(self._used[-1])
        self._users: dict[ir.Value, list[int]] = defaultdict(list)
        for position, values in enumerate(self._used[:-1]):
            for value in values:
                self._users[value].append(position)

    def runs(self, start: int, end: int, length: int) -> Iterator[Run]:
        """Within a periodic stretch. Some of it is left on both sides, so that the blocks have like neighbours."""
        middle = (start + end - length) // 2
        if end - start < 3 * length or (carrier := self._carrier(middle, length)) is None:
            return
        first = start + length // 2 + (carrier + 1 - start - length // 2) % length
        cuts = range(first, end - (self._last_use(carrier) - carrier) + 1, length)
        for form, group in groupby((self._block(*ends) for ends in pairwise(cuts)), lambda pair: pair[0]):
            run = [block for _, block in group]
            if form is not None and (len(run) - 1) * length >= _MIN_SPARED_OPS:
                yield run

    def _carrier(self, start: int, length: int) -> int | None:
        """The op whose result alone lives on, and does so longest. In a residual network that is in memory anyway."""
        found, horizon = [], 0
        for position in range(max(start - length, 0), start + length):
            last_use, results = self._last_use(position), self._results[position]
            is_computed = self._ops[position].name == "linalg.generic" and len(results) == 1
            if position >= start and horizon <= position and is_computed and len(set(self._users[results[0]])) > 1:
                found.append(position)
            if last_use <= position + length:  # or else the blocks share it
                horizon = max(horizon, last_use)
        return max(found, key=lambda position: self._last_use(position) - position, default=None)

    def _last_use(self, position: int) -> int:
        return max((user for value in self._results[position] for user in self._users[value][-1:]), default=position)

    def _block(self, start: int, end: int) -> tuple[object, Block]:
        """With a form that equals another's if they compute alike, and is None if more than one value leaves it."""
        made = [value for results in self._results[start:end] for value in results]
        used = [value for values in self._used[start:end] for value in values]

        def is_confined(value: ir.Value, low: int = start, high: int = end) -> bool:
            users = self._users[value]
            return not users or (low <= users[0] and users[-1] < high)

        arguments = [x for x in dict.fromkeys(used) if x in self._arguments and is_confined(x)]
        returned = [value for value in made if value in self._returned]
        block = Block(start, end, self._results[start - 1][0], made[-1], arguments, returned)
        if not all(map(is_confined, made[:-1])) or not is_confined(block.given, end, 2 * end - start):
            return None, block
        names = {value: number for number, value in enumerate([block.taken, *arguments, *made])}
        shared = [value for value in used if value not in names]
        return (self.kinds[start:end], [names.get(x) for x in used], shared, [names[x] for x in returned]), block


def _kind(op: ir.Operation, used: list[ir.Value], inner: dict[ir.Value, int] | None = None) -> Hashable:
    """Adds to `used` the values from outside. Those within its regions get numbers."""
    inner = {} if inner is None else inner
    attributes, operands = op.attributes, list(op.operands)
    used += [value for value in operands if value not in inner]
    parts: list[Hashable] = [op.name, *[inner.get(value) for value in operands], *op.results.types]
    for number in range(len(attributes)):
        named = attributes[number]
        parts += named.name, named.attr
    for region in op.regions:
        parts.append("region")
        for block in region:
            parts.append(tuple(block.arguments.types))
            for value in block.arguments:
                inner[value] = len(inner)
            for view in block:
                parts.append(_kind(view.operation, used, inner))
                for value in view.results:
                    inner[value] = len(inner)
    return tuple(parts)


def _periodic_stretches(kinds: Sequence[int]) -> list[tuple[int, int, int]]:
    """The start, the end and the period of each, the most repetitive first. Some kind has to occur once a period."""
    latest, gaps, periods = dict[int, int](), dict[int, int](), set[int]()
    for position, kind in enumerate(kinds):
        gap = position - latest.get(kind, position)
        if gap >= _MIN_LENGTH and gap == gaps.get(kind):
            periods.add(gap)
        latest[kind], gaps[kind] = position, gap
    sequence, found = np.array(kinds), []
    for period in sorted(periods):
        edges = np.flatnonzero(np.diff(sequence[period:] == sequence[:-period], prepend=False, append=False))
        stretches = edges.reshape(-1, 2)
        long = stretches[stretches[:, 1] - stretches[:, 0] >= max(2 * period, _MIN_SPARED_OPS)]
        found += [(start, end + period, period) for start, end in long.tolist()]
    return sorted(found, key=lambda stretch: stretch[0] + 2 * stretch[2] - stretch[1])
