"""The builder's branches and loops, and sizes and checks that depend on data.

They come out as `torch.prim.If` and `torch.prim.Loop`, or as `scf` ops once the function has builtin types. A Python
number that crosses a region's boundary travels as a rank-0 tensor.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch_mlir import ir

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import UNBOUNDED, Formula, Size, Symbol, is_nonnegative, largest, maximum, minimum, symbols
from confluir.ir import ops, shapes
from confluir.ir.builder import Builder, active_builder
from confluir.ir.context import create
from confluir.ir.numbers import Condition, to_tensor
from confluir.ir.tensor import Number, Tensor, as_tensor, number_dtype, typed_like
from confluir.ir.types import element_type, torch_tensor_type, torch_type

Truth = Tensor | Number | bool
ENDLESS = (1 << 63) - 1


class ShapeChangeError(UnsupportedError):
    """A loop's body returns a tensor of another shape than it was given."""


def measure(x: Tensor | Number | Size, low: int = UNBOUNDED, high: Size | None = None) -> Size:
    """The only element of `x` as a size. A call fails unless it lies between `low` and `high`."""
    builder = active_builder.get()
    if not isinstance(builder, Builder):  # a stand-in, which runs rules without making IR
        x = builder.measure(x)
    if isinstance(x, Tensor | Number):
        held = x.tensor if isinstance(x, Number) else x
        if held.value not in builder.measured:
            builder.measured[held.value] = _new_size(held.reshape([]).to(dtypes.int64), low, high)
        x = builder.measured[held.value]
    _require_between(x, low, high)
    return x


def check(condition: Truth, message: str) -> None:
    """Fail the call with `message` unless `condition` holds."""
    builder = active_builder.get()
    if isinstance(condition, Condition):
        shapes.require(condition.formula, message)
    elif not isinstance(builder, Builder):
        builder.check(condition, message)
    elif condition is not True:
        builder.assertion(_truth(condition), message)


def cond(predicate: Truth, then: Callable[[], Sequence[Any]], otherwise: Callable[[], Sequence[Any]]) -> list[Any]:
    """What one of the two functions returns: tensors, which must agree in rank and dtype, or numbers."""
    if isinstance(predicate, bool):
        return list((then if predicate else otherwise)())
    builder, test = active_builder.get(), _truth(predicate)
    outer = set(builder.size_sources)
    with _draft(2) as (draft, blocks):
        returned = []
        for block, branch in zip(blocks, (then, otherwise), strict=True):
            with builder.region(draft, block, conditional=True):
                returned.append(list(branch()))
        if len(returned[0]) != len(returned[1]):
            raise UnsupportedError(f"one branch has {len(returned[0])} results, and the other {len(returned[1])}")
        merges = [_Merge(pair, builder.size_sources.keys() - outer) for pair in zip(*returned, strict=True)]
        for side, block in enumerate(blocks):
            with builder.region(draft, block, conditional=True):
                yielded = [tensor for merge in merges for tensor in merge.packed(side)]
                values = [builder.as_own(tensor) for tensor in yielded]
                create("scf.yield" if builder.builtin else "torch.prim.If.yield", None, values)
        op = _with_blocks("scf.if" if builder.builtin else "torch.prim.If", values, [test], blocks)
    results = iter(typed_like(op.results, yielded))
    return [merge.unpacked(results) for merge in merges]


def while_loop(test: Callable[..., Truth], body: Callable[..., Sequence[Any]], initial: Sequence[Any]) -> list[Any]:
    def step(_: Any, carried: list[Any]) -> tuple[Truth, Sequence[Any]]:
        following = body(*carried)
        return test(*following), following

    return loop_while(test(*initial), step, initial)


def repeat(count: Size, body: Callable[[Size, list[Any]], Sequence[Any]], initial: Sequence[Any]) -> list[Any]:
    """`carried = body(step, carried)` for each step below `count`."""
    if is_nonnegative(-count):
        return list(initial)
    builder, starts = active_builder.get(), [_boxed(x) for x in initial]
    values = [builder.as_own(x) for x in starts]
    if builder.builtin:
        bounds, counter = [builder.index(bound) for bound in (0, count, 1)], ir.IndexType.get()
    else:
        bounds, counter = [builder.integer(count), builder.operand(True, "bool")], torch_type("int")
    with _draft(1, [counter, *(value.type for value in values)]) as (draft, (block,)):
        with builder.region(draft, block, conditional=True):
            position, *arguments = block.arguments
            step = builder.define_size(_fresh_symbol(0, count - 1), position)
            following = _conformed(body(step, _unboxed(typed_like(arguments, starts), initial)), starts)
            ending = ("scf.yield", []) if builder.builtin else ("torch.prim.Loop.condition", bounds[1:])
            create(ending[0], None, ending[1] + [builder.as_own(x) for x in following])
        op = _with_blocks("scf.for" if builder.builtin else "torch.prim.Loop", values, bounds + values, [block])
    return _unboxed(typed_like(op.results, starts), initial)


def loop_while(
    first: Truth,
    body: Callable[[Number, list[Any]], tuple[Truth, Sequence[Any]]],
    initial: Sequence[Any],
    limit: Size = ENDLESS,
) -> list[Any]:
    """`again, carried = body(step, carried)`, starting with `again = first`, for at most `limit` steps."""
    if first is False or is_nonnegative(-limit):
        return list(initial)
    starts = [_boxed(x) for x in initial]

    def step(position: Tensor, carried: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        again, following = body(Number(position), _unboxed(carried, initial))
        return _flag(again), _conformed(following, starts)

    build = _scf_while if active_builder.get().builtin else _torch_while
    return _unboxed(build(_flag(first), step, starts, limit), initial)


def rehearse(count: Size, body: Callable[[Size], Sequence[Any]]) -> list[Any]:
    """What one of `count` steps would return, of which only the types are left: its ops are thrown away."""
    builder = active_builder.get()
    with (
        _draft(1, [ir.IndexType.get() if builder.builtin else torch_type("int")]) as (draft, (block,)),
        builder.region(draft, block, conditional=True),
    ):
        return list(body(builder.define_size(_fresh_symbol(0, count - 1), block.arguments[0])))


def _torch_while(first: Tensor, step: Callable[..., Any], starts: list[Tensor], limit: Size) -> list[Tensor]:
    builder = active_builder.get()
    values = [builder.as_torch(x) for x in starts]
    operands = [builder.integer(limit), _truth(first), *values]
    with _draft(1, [torch_type("int"), *(value.type for value in values)]) as (draft, (block,)):
        with builder.region(draft, block, conditional=True):
            position, *arguments = block.arguments
            boxed = create("torch.prim.NumToTensor.Scalar", torch_tensor_type((), dtypes.int64), [position])
            again, following = step(Tensor(boxed, (), dtypes.int64), typed_like(arguments, starts))
            create("torch.prim.Loop.condition", None, [_truth(again), *map(builder.as_torch, following)])
        return typed_like(_with_blocks("torch.prim.Loop", values, operands, [block]).results, starts)


def _scf_while(first: Tensor, step: Callable[..., Any], starts: list[Tensor], limit: Size) -> list[Tensor]:
    builder = active_builder.get()

    def state(again: Tensor, position: Tensor, carried: list[Tensor]) -> list[Tensor]:
        return [again if limit == ENDLESS else again & (position < limit), position, *carried]

    starts = state(first, as_tensor(0, dtypes.int64), starts)
    values = [builder.as_builtin(x) for x in starts]
    with _draft(2, [value.type for value in values]) as (draft, (test, block)):
        with builder.region(draft, test):
            create("scf.condition", None, [_truth(typed_like(test.arguments, starts)[0]), *test.arguments])
        with builder.region(draft, block, conditional=True):
            _, position, *carried = typed_like(block.arguments, starts)
            again, following = step(position, carried)
            create("scf.yield", None, [builder.as_builtin(x) for x in state(again, position + 1, following)])
        return typed_like(_with_blocks("scf.while", values, values, [test, block]).results, starts)[2:]


class _Merge:
    """One result of a branch. Where the two shapes differ, both are padded to one, and the true size goes along."""

    def __init__(self, pair: tuple[Any, Any], inner: set[Symbol]) -> None:
        a, b = self._pair = pair
        is_plain = not isinstance(a, Tensor | Number) and not (isinstance(a, Formula) and symbols(a) & inner)
        self._is_shared = a is b or (is_plain and type(a) is type(b) and repr(a) == repr(b))
        self._bounds: dict[int, Size] = {}
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.rank == b.rank and a.dtype is b.dtype:
            for dim, sizes in enumerate(zip(a.shape, b.shape, strict=True)):
                if sizes[0] != sizes[1]:
                    bounds: list[Any] = [largest(size, inner) for size in sizes]
                    if None in bounds:
                        raise UnsupportedError("a branch returns a tensor whose size depends on data, without a bound")
                    self._bounds[dim] = maximum(*bounds)
        elif not self._is_shared and (_kind(a) != _kind(b) or a is None):
            raise UnsupportedError(f"one branch returns {_kind(a)}, and the other {_kind(b)}")

    def packed(self, side: int) -> list[Tensor]:
        if self._is_shared:
            return []
        x = _boxed(self._pair[side])
        padded = ops.pad(x, [0] * x.rank, [self._bounds.get(dim, size) - size for dim, size in enumerate(x.shape)])
        return [padded, *(as_tensor(x.shape[dim], dtypes.int64) for dim in self._bounds)]

    def unpacked(self, results: Iterator[Tensor]) -> Any:
        if self._is_shared:
            return self._pair[0]
        x = next(results)
        for dim, bound in self._bounds.items():
            x = x.narrow(dim, 0, measure(next(results), 0, bound))
        return _unboxed([x], self._pair[:1])[0]


def _kind(x: Any) -> str:
    if isinstance(x, Tensor):
        return f"a rank-{x.rank} tensor of {x.dtype}"
    is_number = isinstance(x, Number | Formula | int | float)
    return f"a number of {number_dtype(x)}" if is_number else repr(x)


def _conformed(following: Sequence[Any], starts: Sequence[Tensor]) -> list[Tensor]:
    if len(following) != len(starts):
        raise UnsupportedError(f"a loop carries {len(starts)} values, but its body returns {len(following)}")
    results = []
    for new, old in zip(map(_boxed, following), starts, strict=True):
        is_alike = new.dtype is old.dtype and new.rank == old.rank
        pairs = list(zip(new.shape, old.shape, strict=False))
        if not is_alike or any(is_nonnegative(a - b - 1) or is_nonnegative(b - a - 1) for a, b in pairs):
            raise ShapeChangeError(f"a loop carries {old}, but its body returns {new}")
        for a, b in pairs:
            shapes.same_size(a, b)
        results.append(new.reshape(old.shape))
    return results


def _new_size(x: Tensor, low: int, high: Size | None) -> Size:
    builder = active_builder.get()
    if not builder.builtin:
        value = builder.operand(Number(x), "int")
        limits = [builder.operand(bound, "int") for bound in (None if low == UNBOUNDED else low, high)]
        create("torch.aten.sym_constrain_range", None, [value, *limits])
        return builder.define_size(_fresh_symbol(low, high), value)
    element = create("tensor.extract", element_type(x.dtype), [builder.as_builtin(x)])
    size: Size = builder.define_size(_fresh_symbol(), create("arith.index_cast", ir.IndexType.get(), [element]))
    _require_between(size, low, high)
    # Clamping changes nothing by now, but lets whoever reads the IR see the range.
    size = size if low == UNBOUNDED else maximum(size, low)
    size = size if high is None else minimum(size, high)
    return builder.define_size(_fresh_symbol(low, high), builder.index(size))


def _require_between(size: Size, low: int, high: Size | None) -> None:
    if low != UNBOUNDED:
        shapes.require(size - low, f"a size that depends on data to be at least {low}")
    if high is not None:
        shapes.require(high - size, f"a size that depends on data to be at most {high}")


def _fresh_symbol(low: int = UNBOUNDED, high: Size | None = None) -> Symbol:
    return Symbol(f"_m{len(active_builder.get().size_sources)}", low, high)


def _flag(truth: Truth) -> Tensor:
    return _boxed(truth).reshape([]).to(dtypes.bool_)


def _truth(truth: Truth) -> ir.Value:
    builder, flag = active_builder.get(), _flag(truth)
    if builder.builtin:
        return create("tensor.extract", element_type(dtypes.bool_), [builder.as_builtin(flag)])
    return create("torch.aten.Bool.Tensor", torch_type("bool"), [builder.as_torch(flag)])


def _boxed(x: Any) -> Tensor:
    if not isinstance(x, Tensor | Number | Formula | int | float):
        raise UnsupportedError(f"a loop or branch can only pass on tensors and numbers, not {type(x).__name__}")
    return to_tensor(x)


def _unboxed(tensors: Sequence[Tensor], originals: Sequence[Any]) -> list[Any]:
    return [x if isinstance(original, Tensor) else Number(x) for x, original in zip(tensors, originals, strict=True)]


@contextmanager
def _draft(count: int, arguments: Sequence[ir.Type] = ()) -> Iterator[tuple[ir.Operation, list[ir.Block]]]:
    """Bodies decide an op's result types, so they are written first, in a placeholder."""
    draft = ir.Operation.create("scf.execute_region", regions=count)
    places = [ir.Location.current] * len(arguments)
    try:
        yield draft, [region.blocks.append(*arguments, arg_locs=places) for region in draft.regions]
    finally:
        draft.erase()


def _with_blocks(name: str, like: Sequence[ir.Value], operands: list[ir.Value], blocks: Sequence[ir.Block]) -> Any:
    op = ir.Operation.create(name, [value.type for value in like], operands, regions=len(blocks))
    for block, region in zip(blocks, op.regions, strict=True):
        block.append_to(region)
    return op
