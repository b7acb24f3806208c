"""Chooses the regions: the longest chains that fit a pattern, and that the provider agrees to compile.

Within a chain each value has the next op as its only use. So nothing outside needs a value from within, and a region
that stands where its last op stood cannot form a cycle.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from confluir.errors import CompileError, UnsupportedError
from confluir.formula import Size, Symbol, estimate, is_nonnegative, substitute, symbols
from confluir.ir.context import count_uses
from confluir.ir.tensor import Tensor as Value
from confluir.lowering.unit import Unit
from confluir.offload.cache import compiled_graph
from confluir.offload.partition.candidates import Candidate, frozen_values
from confluir.offload.patterns import Op, Pattern
from confluir.offload.provider import Provider
from confluir.offload.region import Operation, Region, Tensor
from confluir.runtime.report import Declined

Chain = tuple[Candidate, ...]

_COMMUTATIVE = ("aten.add.Tensor", "aten.mul.Tensor")


@dataclass(frozen=True)
class Match:
    chain: Chain
    region: Region  # its dynamic sizes are formulas
    inputs: list[ir.Value]  # one for each of the region's


def source_names(chain: Chain) -> tuple[str, ...]:
    return tuple(dict(source for candidate in chain for source in candidate.sources).values())


class Matcher:
    def __init__(self, unit: Unit, provider: Provider, example: Mapping[Symbol, Size], threads: int) -> None:
        self._provider, self._threads, self._frozen = provider, threads, frozen_values(unit)
        self._example = {s: max(int(example.get(s, estimate(s.formula))), 1) for s in unit.signature.symbols}

    def match(self, candidates: Sequence[Candidate]) -> tuple[list[Match], list[Declined]]:
        """Both in the program's order."""
        position = {candidate: number for number, candidate in enumerate(candidates)}
        taken: set[Candidate] = set()
        matches: list[Match] = []
        refusals: dict[Chain, str] = {}
        objections: dict[Chain, str] = {}
        for chain, pattern, links in sorted(self._options(candidates), key=lambda option: -len(option[0])):
            if not taken.isdisjoint(chain):
                continue
            match = self._describe(chain, pattern)
            if objection := self._obstacle(match.region) or self._objection(pattern, links, match.region):
                objections = {old: why for old, why in objections.items() if old[0] is not chain[0]}
                objections[chain] = objection
                continue
            try:
                example = match.region.with_sizes(lambda size: substitute(size, self._example))
                compiled_graph(self._provider, example, self._threads)
            except UnsupportedError as error:
                refusals[chain] = str(error)
                continue
            taken.update(chain)
            matches.append(match)
        answered = taken | {chain[0] for chain in refusals}
        reasons = refusals | {chain: why for chain, why in objections.items() if chain[0] not in answered}
        left = sorted(reasons, key=lambda chain: position[chain[0]])
        declined = [Declined(source_names(chain), chain[0].location, reasons[chain]) for chain in left]
        return sorted(matches, key=lambda match: position[match.chain[-1]]), declined

    def _options(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Chain, Pattern, tuple[Op, ...]]]:
        readers: dict[ir.Value, list[Candidate]] = {}
        for candidate in candidates:
            for tensor in candidate.tensors:
                readers.setdefault(tensor.value, []).append(candidate)
        for first in (candidate for candidate in candidates if candidate.result.value not in self._frozen):
            for pattern in self._provider.patterns:
                chain: Chain = (first,)
                while len(chain) <= len(pattern.ops):
                    yield from ((chain, pattern, links) for links in pattern.alignments([c.name for c in chain]))
                    value = chain[-1].result.value
                    if count_uses(value) != 1 or len(readers.get(value, ())) != 1:
                        break
                    chain += tuple(readers[value])

    def _describe(self, chain: Chain, pattern: Pattern) -> Match:
        inputs: list[ir.Value] = []
        inside: dict[ir.Value, Tensor] = {}
        operations: list[Operation] = []
        first_result = sum(len(candidate.tensors) for candidate in chain) - (len(chain) - 1)

        def described(name: str, value: Any, like: Value) -> Any:
            if not isinstance(value, Value):
                return tuple(value) if isinstance(value, list | tuple) else value
            if value.value in inside:
                return inside[value.value]
            inputs.append(value.value)
            if pattern.layout == "row-or-column-major" and not operations and _is_transposed(value.value):
                order = (*range(value.rank - 2), value.rank - 1, value.rank - 2)
            else:
                order = _order(pattern, like.rank, value.rank, name)
            return Tensor(len(inputs) - 1, value.shape, value.dtype.name, order, value.value in self._frozen)

        for number, candidate in enumerate(chain, first_result):
            arguments, result = dict(candidate.arguments), candidate.result
            if candidate.name in _COMMUTATIVE and arguments.get("alpha", 1) == 1 and arguments["other"].value in inside:
                arguments |= {"self": arguments["other"], "other": arguments["self"]}
            arguments = {name: described(name, value, result) for name, value in arguments.items()}
            inside[result.value] = Tensor(
                number, result.shape, result.dtype.name, _order(pattern, result.rank, result.rank)
            )
            operations.append(Operation(candidate.name, arguments, inside[result.value]))
        return Match(chain, Region(tuple(operations)), inputs)

    def _obstacle(self, region: Region) -> str | None:
        """What keeps a region from any provider."""
        for op in region.operations:
            for name, value in op.arguments.items():
                items = value if isinstance(value, tuple) else [value]
                if value not in op.tensors and not all(isinstance(x, int | float | str | None) for x in items):
                    return f"`{name}` is neither one tensor nor a constant"
        sizes = [size for x in (*region.inputs, *(op.result for op in region.operations)) for size in x.shape]
        if not all(symbols(size) <= self._example.keys() for size in sizes):
            return "a size does not follow from the sizes of the inputs"
        if any(int(substitute(size, self._example)) <= 0 for size in sizes):
            return "it has an empty tensor"
        outer = {symbol for size in region.output.shape for symbol in symbols(size)}
        if any(not is_nonnegative(size - 1) and not symbols(size) <= outer for size in sizes):
            return "it sums over a size that may be 0"
        return None

    def _objection(self, pattern: Pattern, links: Sequence[Op], region: Region) -> str | None:
        try:
            return pattern.objection(links, region)
        except Exception as error:
            is_dynamic = any(symbols(size) for x in region.inputs for size in x.shape)
            if is_dynamic and isinstance(error, TypeError):  # such a size cannot be compared
                return "the pattern tests a dynamic size"
            raise CompileError(f"a pattern of the provider {self._provider.name} failed: {error!r}") from error


def _order(pattern: Pattern, full_rank: int, rank: int, name: str = "") -> tuple[int, ...]:
    """A tensor of lower rank is laid out like the one that it is broadcast to."""
    is_channels_last = pattern.layout == "channels-last" and full_rank > 2 and name != "weight"
    order = (0, *range(2, full_rank), 1) if is_channels_last and rank <= full_rank else range(max(rank, full_rank))
    missing = len(order) - rank
    return tuple(dim - missing for dim in order if dim >= missing)


def _is_transposed(value: ir.Value) -> bool:
    if not isinstance(value, ir.OpResult) or value.owner.operation.name != "torch.aten.permute":
        return False
    order = [dim.owner.attributes["value"].value for dim in value.owner.operands[1].owner.operands]
    return len(order) > 1 and order[-2] % len(order) == len(order) - 1
