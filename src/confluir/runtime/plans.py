"""What follows from the sizes of one call: checks passed, memory needed and the shapes of results."""

from collections.abc import Mapping
from dataclasses import dataclass

from confluir.errors import InputError
from confluir.formula import Size, Symbol, substitute, symbols
from confluir.runtime.abi import CACHE_LINE, TEAM_HEADER_BYTES, Binary, Entry, Stage
from confluir.runtime.host import require_features
from confluir.runtime.signature import Signature

Shapes = tuple[tuple[int, ...], ...]

_MAX_PLANS = 512


@dataclass(frozen=True)
class Plan:
    """For one entry point."""

    entry: Entry
    scratch_offset: int
    arena_offset: int
    total_bytes: int
    sizes: tuple[int, ...] = ()
    results: tuple[tuple[int, tuple[int, ...]], ...] = ()  # the number and shape of those that it is the first to know
    shapes: Shapes = ()
    measured: tuple[int, ...] = ()


class Plans(dict[tuple[Shapes, tuple[int, ...]], Plan]):
    """By the shapes of the inputs and the sizes measured so far."""

    def __init__(self, binary: Binary, signature: Signature, threads: int) -> None:
        self._binary, self._signature, self._threads = binary, signature, threads

    def preparation(self) -> Plan:
        require_features(self._binary.features)
        return Plan(self._binary.prepare, *self._memory(self._binary.prepare, {}))

    def __missing__(self, key: tuple[Shapes, tuple[int, ...]]) -> Plan:
        require_features(self._binary.features)  # code for a better CPU can be saved here, but not called
        shapes, measured = key
        values, stages = self._signature.bind(shapes), self._binary.stages
        sizes = (*(int(values[symbol]) for symbol in sorted(values)), *measured, *[0] * (len(stages) - len(measured)))
        values.update(zip((stage.size for stage in stages), measured, strict=False))
        stage = stages[len(measured) - 1] if measured else None
        if stage is not None:
            _check(stage, values)
        results = []
        for number, spec in enumerate(self._binary.results):
            needed = {symbol for size in spec.shape for symbol in symbols(size)}
            if needed <= values.keys() and (stage is None or stage.size in needed):
                results.append((number, tuple(int(substitute(size, values)) for size in spec.shape)))
        entry = self._binary.run if stage is None else stage.entry
        if len(self) >= _MAX_PLANS:
            self.clear()
        plan = self[key] = Plan(entry, *self._memory(entry, values), sizes, tuple(results), shapes, measured)
        return plan

    def _memory(self, entry: Entry, values: Mapping[Symbol, Size]) -> tuple[int, int, int]:
        scratch_offset = TEAM_HEADER_BYTES + CACHE_LINE * self._threads
        arena_offset = scratch_offset + self._threads * int(substitute(entry.scratch_bytes, values))
        return scratch_offset, arena_offset, arena_offset + int(substitute(entry.arena_bytes, values))


def _check(stage: Stage, values: Mapping[Symbol, Size]) -> None:
    for guard in stage.guards:
        if int(substitute(guard.condition, values)) < 0:
            raise InputError(f"expected {guard.message}, but the data gave {values[stage.size]} at {stage.location}")
