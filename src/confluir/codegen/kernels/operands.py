"""Finds the operands of a kernel that are worth copying first, so that it can read them in order."""

from collections.abc import Sequence

from confluir.codegen.graph import iteration
from confluir.codegen.graph.expr import Expr, loads, walk
from confluir.codegen.graph.nodes import Node
from confluir.codegen.kernels.loops.build import offset
from confluir.formula import Size, Symbol, coefficient, estimate, extent, loop_symbols, product
from confluir.runtime.abi import CACHE_LINE

_MIN_REUSE = 64
_PAGE = 4096
_LONG_DEPTH = 256
_MANY_PANELS = 12


def gathered_weights(value: Expr, lanes: Symbol) -> list[Expr]:
    """Loads of weights that are not contiguous along the lanes, such as a depthwise convolution's."""

    def is_gathered(load: Expr) -> bool:
        weight, size = load.detail.buffer, _elements(load)
        is_small = isinstance(size, int) and size <= 2 * weight.numel
        return lanes in load.free and coefficient(offset(load), lanes) != 1 and is_small

    return [load for load in _movable_loads(value) if load.detail.buffer.frozen and is_gathered(load)]


def repeated_operands(node: Node) -> list[Expr]:
    """Small operands with an index like `channel // 4`, which would cut the loop into pieces shorter than a vector."""
    assert node.expr is not None

    def is_repeated(load: Expr) -> bool:
        pairs = list(zip(load.detail.indices, load.detail.buffer.shape, strict=True))
        is_divided = any(coefficient(index, v) is None for index, _ in pairs for v in loop_symbols(index))
        # The copy is made even if the node turns out empty, and so must not read an operand that is empty with it.
        walked = [(v.formula, extent(v)) for v in load.loops]
        is_filled = all(isinstance(size, int) or (index, size) in walked for index, size in pairs)
        return is_divided and is_filled

    largest = 0 if node.frozen or node.is_store else estimate(node.numel) // _MIN_REUSE
    own = [load for load in _movable_loads(node.expr) if load.loops <= set(node.variables)]
    return [load for load in own if estimate(_elements(load)) <= largest and is_repeated(load)]


def is_worth_transposing(left: Expr, depth: Sequence[Symbol], panels: Size) -> bool:
    """Whether each step along a long depth takes a new line: for many panels, or in the same few sets of the cache."""
    stride = min(iteration.stride(offset(left), variable) for variable in depth) * left.dtype.bits // 8
    is_long = estimate(product(map(extent, depth))) >= _LONG_DEPTH
    return is_long and (stride >= _PAGE // 2 or (stride > CACHE_LINE and estimate(panels) >= _MANY_PANELS))


def _movable_loads(value: Expr) -> list[Expr]:
    """Those that depend on loop variables alone, and that no condition keeps in bounds."""
    guarded = set(walk(*(part for part in walk(value) if part.op == "when")))
    return [load for load in loads(value) if load not in guarded and not load.children and load.free == load.loops]


def _elements(load: Expr) -> Size:
    return product(map(extent, load.loops))
