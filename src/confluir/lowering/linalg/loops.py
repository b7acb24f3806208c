"""Writes a `linalg.generic` from a function of indices, as in `tabulate(out, lambda at, i: at(x, i) * 2)`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch_mlir import ir

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import Atom, Formula, Interpreter, Size, Symbol, extent, loop_symbols, loop_variable, terms
from confluir.ir.builder import active_builder
from confluir.ir.context import create
from confluir.ir.sizes import index_arithmetic
from confluir.ir.tensor import Number, Operand, Tensor, TensorType
from confluir.ir.types import builtin_tensor_type, element_type, integer
from confluir.lowering.linalg.scalar import Scalar, constant

Index: TypeAlias = tuple[Size, ...]

COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": Scalar.__add__,
    "prod": Scalar.__mul__,
    "amax": Scalar.maximum,
    "amin": Scalar.minimum,
}


class Elements(Interpreter[ir.Value]):
    """Reads tensors, and turns index formulas into values, inside a loop body."""

    def __init__(self, variable: Callable[[Symbol], ir.Value]) -> None:
        self._variable = variable
        self._builder = active_builder.get()

    def read(self, x: Tensor, index: Sequence[Size | Scalar]) -> Scalar:
        operands = [self._builder.as_builtin(x), *self.indices(index)]
        return Scalar(create("tensor.extract", element_type(x.dtype), operands), x.dtype)

    def broadcast(self, x: Operand, index: Index, dtype: DType | None = None) -> Scalar:
        """The element of `x`, or the number `x`, that broadcasting puts at `index`."""
        x = x.tensor if isinstance(x, Number) else x
        if isinstance(x, Tensor):
            own = zip(x.shape, index[len(index) - x.rank :], strict=True)
            return self.read(x, [position if size != 1 or _spans_one(position) else 0 for size, position in own]).to(
                dtype or x.dtype
            )
        assert dtype is not None
        return self.integer(x).to(dtype) if isinstance(x, Formula) else constant(x, dtype)

    def integer(self, size: Size) -> Scalar:
        return Scalar(create("arith.index_cast", element_type(dtypes.int64), [self(size)]), dtypes.int64)

    def indices(self, index: Sequence[Size | Scalar]) -> list[ir.Value]:
        type_ = ir.IndexType.get()
        return [create("arith.index_cast", type_, [i.value]) if isinstance(i, Scalar) else self(i) for i in index]

    def checked(self, position: Scalar, size: Size, *, wrap: bool) -> Scalar:
        """`position` as an index into `size` elements; out of range, it fails the call."""
        position, limit = position.to(dtypes.int64), self.integer(size)
        ((position < limit) & (position >= (-limit if wrap else 0))).check("index out of range")
        return (position < 0).select(position + limit, position) if wrap else position

    def remember(self, size: Size, compute: Callable[[], ir.Value]) -> ir.Value:
        return compute() if loop_symbols(size) else self._builder.index(size)

    def leaf(self, atom: Atom) -> ir.Value:
        assert isinstance(atom, Symbol)
        return self._variable(atom)

    def apply(self, name: str, left: Size, right: Size) -> ir.Value:
        return index_arithmetic(self, name, left, right)


class _GenericBody(Elements):
    """Turns each read at an affine index into an operand of the op."""

    def __init__(self, variables: list[Symbol], block: ir.Block) -> None:
        super().__init__(lambda name: create("linalg.index", ir.IndexType.get(), dim=integer(variables.index(name))))
        self.variables, self.block = variables, block
        self.operands: dict[tuple[Tensor, Index], Scalar] = {}

    def read(self, x: Tensor, index: Sequence[Size | Scalar]) -> Scalar:
        affine = tuple(
            i for i, size in zip(index, x.shape, strict=True) if not isinstance(i, Scalar) and _fits(i, size)
        )
        if len(affine) < x.rank:
            return super().read(x, index)
        if (x, affine) not in self.operands:
            argument = self.block.add_argument(element_type(x.dtype), ir.Location.current)
            self.operands[x, affine] = Scalar(argument, x.dtype)
        return self.operands[x, affine]

    def map(self, index: Index) -> ir.Attribute:
        known, key = self._builder.attributes, (*self.variables, index)
        if key not in known:
            known[key] = self._new_map(index)
        return known[key]

    def _new_map(self, index: Index) -> ir.Attribute:
        results = []
        for position in index:
            result = ir.AffineExpr.get_constant(0)
            for factors, scale in terms(position):
                dims = [ir.AffineExpr.get_dim(dim) for dim, v in enumerate(self.variables) if v in factors]
                result += dims[0] * scale if dims else scale
            results.append(result)
        return ir.AffineMapAttr.get(ir.AffineMap.get(len(self.variables), 0, results))


def _spans_one(position: Size) -> bool:
    """Such a loop variable is always 0, but leaves the indexing map a permutation, which is what backends match."""
    atom = position.atom if isinstance(position, Formula) else None
    return isinstance(atom, Symbol) and atom.varies and extent(atom) == 1


def _fits(position: Size, size: Size) -> bool:
    """Whether linalg allows `position` in an indexing map: a bare variable has to span its whole dimension."""
    if isinstance(position, Formula) and isinstance(position.atom, Symbol) and position.atom.varies:
        return extent(position.atom) == size
    linear = (not f or (len(f) == 1 and isinstance(f[0], Symbol) and f[0].varies) for f, _ in terms(position))
    return all(linear) and all(scale > 0 for _, scale in terms(position)) and size != 0


def empty(shape: Sequence[Size], dtype: DType) -> Tensor:
    dynamic = [size for size in mixed(shape) if not isinstance(size, int)]
    return Tensor(create("tensor.empty", builtin_tensor_type(shape, dtype), dynamic), shape, dtype)


def mixed(sizes: Sequence[Size | ir.Value]) -> list[int | ir.Value]:
    return [active_builder.get().index(size) if isinstance(size, Formula) else size for size in sizes]


def filled(out: TensorType, value: Operand) -> Tensor:
    if isinstance(value, Number | Formula | Tensor):
        return tabulate(out, lambda at, _: at.broadcast(value, (), out.dtype))
    return fill(out, constant(value, out.dtype))


def fill(out: TensorType, value: Scalar) -> Tensor:
    return named_op("fill", [value], empty(*out), lambda element, _: element)


def named_op(
    name: str, inputs: Sequence[Tensor | Scalar], start: Tensor, body: Callable[..., Scalar], **attributes: ir.Attribute
) -> Tensor:
    """Such an op holds its body too. That takes an element of each input, and one of the result."""
    operands = [active_builder.get().as_builtin(x) if isinstance(x, Tensor) else x.value for x in [*inputs, start]]
    attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(inputs), 1])
    op = ir.Operation.create(f"linalg.{name}", [start.value.type], operands, attributes, regions=1)
    kinds = [x.dtype for x in [*inputs, start]]
    block = op.regions[0].blocks.append(*map(element_type, kinds), arg_locs=[ir.Location.current] * len(kinds))
    with ir.InsertionPoint(block):
        create("linalg.yield", None, [body(*map(Scalar, block.arguments, kinds)).value])
    return Tensor(op.result, start.shape, start.dtype)


def tabulate(out: TensorType, element: Callable[[Elements, Index], Scalar]) -> Tensor:
    return _generic(empty(*out), (), lambda at, i, _: element(at, i), None)


def reduce(
    out: TensorType, kind: str, extents: Sequence[Size], element: Callable[[Elements, Index, Index], Scalar]
) -> Tensor:
    """Combine `element(at, i, r)` over all `r` below `extents`. Half-precision floats accumulate in f32."""
    wide = out.dtype.wide
    start = {"sum": 0, "prod": 1, "amax": wide.lowest, "amin": wide.highest}[kind]
    total = _generic(filled(TensorType(out.shape, wide), start), extents, element, COMBINE[kind])
    return total.to(out.dtype)


def _generic(
    start: Tensor,
    extents: Sequence[Size],
    element: Callable[[Elements, Index, Index], Scalar],
    combine: Callable[[Scalar, Scalar], Scalar] | None,
) -> Tensor:
    builder = active_builder.get()
    # Ops of one shape share their variables, and so the results of the algebra on them.
    variables = [loop_variable(size, f"d{dim:03}") for dim, size in enumerate((*start.shape, *extents))]
    index = tuple(variable.formula for variable in variables)
    outer, inner = index[: start.rank], index[start.rank :]

    # The body decides the operands, so it is written first, in a placeholder.
    placeholder = ir.Operation.create("scf.execute_region", regions=1)
    body = _GenericBody(variables, placeholder.regions[0].blocks.append())
    try:
        with builder.inside(placeholder, body.block):
            value = element(body, outer, inner).to(start.dtype)
            if not set(inner) <= {position for _, read in body.operands for position in read}:
                with builder.at_function_level():
                    window = empty(extents, start.dtype)  # linalg takes each loop's extent from an operand
                body.read(window, inner)
            previous = Scalar(body.block.add_argument(value.value.type, ir.Location.current), start.dtype)
            create("linalg.yield", None, [(combine(previous, value) if combine else value).value])

        kinds = ("parallel",) * len(outer) + ("reduction",) * len(inner)
        if kinds not in builder.attributes:
            builder.attributes[kinds] = ir.Attribute.parse(
                f"[{', '.join(f'#linalg.iterator_type<{k}>' for k in kinds)}]"
            )
        attributes = {
            "indexing_maps": ir.ArrayAttr.get([*(body.map(read) for _, read in body.operands), body.map(outer)]),
            "iterator_types": builder.attributes[kinds],
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(body.operands), 1]),
        }
        operands = [*(builder.as_builtin(x) for x, _ in body.operands), start.value]
        result = builtin_tensor_type(start.shape, start.dtype)
        op = ir.Operation.create("linalg.generic", [result], operands, attributes, regions=1)
        body.block.append_to(op.regions[0])
    finally:
        placeholder.erase()
    return Tensor(op.result, start.shape, start.dtype)
