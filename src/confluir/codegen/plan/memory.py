"""Gives every tensor a place: an argument, the prepared block, or an offset in the arena."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from confluir.codegen.graph.nodes import Node
from confluir.codegen.kernels.steps import Step
from confluir.errors import UnsupportedError
from confluir.formula import Size, Symbol, ceildiv, estimate, is_nonnegative, largest, maximum
from confluir.runtime.abi import CACHE_LINE, Slot


class Place(NamedTuple):
    base: int  # the slot of the context that holds the base address
    offset: Size


@dataclass(eq=False)
class _Plot:
    size: Size
    tenants: list[Node] = field(default_factory=list)


def aligned(size: Size, alignment: int = CACHE_LINE) -> Size:
    return ceildiv(size, alignment) * alignment


def bounded(size: Size, unknown: Collection[Symbol], location: str) -> Size:
    if (bound := largest(size, unknown)) is None:
        raise UnsupportedError(f"the size of the tensor at {location} depends on data, and has no bound")
    return bound


def pack_prepared(nodes: Sequence[Node]) -> tuple[dict[Node, Place], int]:
    places, total = {}, 0
    for node in nodes:
        places[node] = Place(Slot.PREPARED, total)
        total += int(aligned(max(int(node.nbytes), 1)))
    return places, total


def plan_arena(
    steps: Sequence[Step],
    placed: Collection[Node],
    unknown: Collection[Symbol] = (),
    outliving: Collection[Node] = (),
    alignment: int = CACHE_LINE,
) -> tuple[dict[Node, Size], Size]:
    """Offsets for the tensors that have no place yet, and the arena's size, whatever the `unknown` symbols are.

    Sizes are formulas, so tensors share whole plots, each as large as its largest tenant. Among those that fit,
    the one that was freed last is taken, because it is the likeliest to be in the cache.
    """
    last_use = {node: number for number, step in enumerate(steps) for node in step.buffers}
    last_use |= dict.fromkeys(outliving, len(steps))
    plots: list[_Plot] = []
    free: list[_Plot] = []
    occupied: dict[Node, _Plot] = {}
    for number, step in enumerate(steps):
        for node in step.buffers:
            if node not in placed and node not in occupied:
                size = aligned(bounded(node.nbytes, unknown, node.location), alignment)
                fitting = [plot for plot in reversed(free) if is_nonnegative(plot.size - size)]
                roomiest = max(free, key=lambda plot: estimate(plot.size), default=None)
                plot = min(fitting, key=lambda plot: estimate(plot.size), default=roomiest)
                if plot is None:
                    plots.append(plot := _Plot(0))
                else:
                    free.remove(plot)
                plot.size = maximum(plot.size, size)
                plot.tenants.append(node)
                occupied[node] = plot
        free += [
            occupied[node] for node in dict.fromkeys(step.buffers) if node in occupied and last_use[node] == number
        ]

    places: dict[Node, Size] = {}
    total: Size = 0
    for plot in plots:
        places.update(dict.fromkeys(plot.tenants, total))
        total += maximum(plot.size, 0)
    # A failed index check reads element zero, even of an empty tensor at the very end.
    return places, total + CACHE_LINE
