"""The aten ops of a kernel, with the lanes past a ragged edge kept out of reductions and contractions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.frontends.helion.internals import api_name
from confluir.frontends.helion.padding import TilePadding
from confluir.frontends.helion.tiles import Tiles
from confluir.frontends.torch.decompositions.table import name_of
from confluir.frontends.torch.importing.nodes import NodeImporter, dtype_of
from confluir.frontends.torch.sandbox.isolation import alone_and_quiet
from confluir.ir import ops, shapes
from confluir.ir.builder import Builder
from confluir.ir.inference import INFERENCE
from confluir.ir.numbers import to_tensor
from confluir.ir.tensor import Tensor, as_tensor
from confluir.ir.types import torch_tensor_type
from confluir.lowering.registry import RuleSet, ops_with_rules

_NEUTRAL: dict[str, Callable[[dtypes.DType], float]] = {
    **dict.fromkeys(("sum", "any", "cumsum"), lambda _: 0),
    **dict.fromkeys(("prod", "all", "cumprod"), lambda _: 1),
    **dict.fromkeys(("amax", "max", "argmax"), lambda dtype: dtype.lowest),
    **dict.fromkeys(("amin", "min", "argmin"), lambda dtype: dtype.highest),
}
_MOMENTS = ("mean", "var", "var_mean", "std")
_MIXES_LANES = ("sort", "topk", "flip", "_softmax", "_log_softmax", "linalg_vector_norm")
_KEEPS_ZEROS = ("prims.convert_element_type", "aten.permute")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


class AtenImporter(NodeImporter):
    """`values` and the sizes are the kernel's. With an interceptor on the builder, each op is lowered at once."""

    INTEGERS_WRAP = True

    def __init__(self, builder: Builder, tiles: Tiles, values: dict[Any, Any]) -> None:
        super().__init__(builder, tiles, values)  # type: ignore[arg-type]
        self._tiles, self._padding = tiles, TilePadding(tiles, values)
        self.trusts_shapes = True  # false inside a combine function, which was traced on one element

    def convert(self, node: Any) -> Any:
        if not isinstance(node.target, torch._ops.OpOverload) or not isinstance(
            node.meta.get("val"), torch.Tensor | tuple | list
        ):
            return self._convert(node)
        name, args = node.target._opname, [self._argument(argument) for argument in node.args]
        if name in ("expand", "fma") or torch.Tag.pointwise in node.target.tags:
            args = self._lined_up(node, args) if _is_tile(node) and self.trusts_shapes else args
        if name == "convert_element_type":
            return to_tensor(args[0]).to(args[1])
        if name == "iota":
            options = {key: self._argument(node.kwargs[key]) for key in ("start", "step", "dtype")}
            return (ops.arange(args[0]) * options["step"] + options["start"]).to(options["dtype"])
        if name == "fma":
            return args[0] * args[1] + args[2]
        if name in _PRODUCTS:
            return self._product(node, args)
        if name in (*_NEUTRAL, *_MOMENTS, *_MIXES_LANES) and node.target._overloadname != "other":
            return self._across_lanes(node, name, args)
        needs_rule = self._builder.intercept is not None or not self.trusts_shapes
        if needs_rule and name_of(node.target) not in ops_with_rules() and node.target in decomposition_table:
            return self._decomposed(node)
        return self._operator(node, args)

    def _lined_up(self, node: Any, args: list[Any]) -> list[Any]:
        """`x[rows] + y[rows, columns]` is traced with the shape [rows, rows], which is put right first."""
        traced = node.meta["val"]
        blocks = [block for block in self._tiles.blocks_of(traced) if block is not None]
        for fake in (source.meta["val"] for source in node.args if _is_tile(source)):
            is_wider = set(blocks) < set(self._tiles.blocks_of(fake)) - {None}
            if len(set(blocks)) < len(blocks) and is_wider and fake.dim() == traced.dim():
                node.meta["val"] = fake.new_empty(fake.shape, dtype=traced.dtype)
        return [
            self._tiles.lined_up(x, source.meta["val"], node.meta["val"]) if _is_tile(source) else x
            for x, source in zip(args, node.args, strict=True)
        ]

    def _decomposed(self, node: Any) -> Any:
        """By torch's reference decomposition, traced on the node's own fake operands."""
        inputs = [source for source in node.all_input_nodes if isinstance(source.meta["val"], torch.Tensor)]

        def call(*tensors: Any) -> Any:
            given = dict(zip(inputs, tensors, strict=True))
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: given.get(source, source.meta["val"]))
            return decomposition_table[node.target](*args, **kwargs)

        with alone_and_quiet():
            graph = make_fx(call)(*(source.meta["val"] for source in inputs)).graph
        self.values.update(zip(graph.find_nodes(op="placeholder"), map(self.values.get, inputs), strict=True))
        for inner in (inner for inner in graph.nodes if inner.op == "call_function"):
            if inner.target is node.target:
                raise UnsupportedError("there is no rule for it")
            self.values[inner] = self.convert(inner)
        return self._argument(graph.output_node().args[0])

    def factors(self, left: Any, right: Any, dtype: dtypes.DType) -> tuple[Tensor, Tensor]:
        """The operands of a matrix product in the type that it accumulates in, and zero past the end of its depth."""
        pair = []
        for node, depth in ((left, -1), (right, -2)):
            x, source = self.values[node], node
            while api_name(source.target) == "_new_var" or name_of(source.target) in _KEEPS_ZEROS:
                source = source.args[0]
            real = None if api_name(source.target) == "load" else self._padding.real(node, [x.axis(depth)])
            pair.append((x if real is None else x.where(real, as_tensor(0, x.dtype))).to(dtype.wide))
        return pair[0], pair[1]

    def _product(self, node: Any, args: list[Any]) -> Tensor:
        """Helion lets the factors have another type than the sum."""
        dtype, first = dtype_of(node.meta["val"].dtype), int("add" in node.target._opname)
        operands = [
            *(x.to(dtype.wide) for x in args[:first]),
            *self.factors(node.args[first], node.args[first + 1], dtype),
        ]
        factors = [self._argument(node.kwargs.get(name, 1)) for name in ("beta", "alpha")] * first
        shape = (*operands[-2].shape[:-1], operands[-1].shape[-1])
        kinds = ["Tensor"] * len(operands) + ["number"] * len(factors)
        (result,) = self._emit(f"aten.{node.target._opname}", operands + factors, kinds, [(shape, dtype.wide)])
        return result.to(dtype)

    def _across_lanes(self, node: Any, name: str, args: list[Any]) -> Any:
        x, names = args[0], [argument.name for argument in node.target._schema.arguments]
        given = {**dict(zip(names, args, strict=False)), **node.kwargs}
        dims = x.axes(given.get("dim", given.get("dims", -1 if name in ("sort", "topk") else None)))
        if (real := self._padding.real(node.args[0], dims)) is None:
            return self._operator(node, args)
        if name in _MOMENTS:
            return _moments(name, x, real, dims, given)
        if name not in _NEUTRAL:
            raise UnsupportedError("it runs along a tile that may be ragged")
        return self._operator(node, [x.where(real, as_tensor(_NEUTRAL[name](x.dtype), x.dtype)), *args[1:]])

    def _results(
        self, name: str, operands: list[Any], kinds: list[str], examples: list[Any], returns_list: bool
    ) -> list[Tensor]:
        intercept = self._builder.intercept
        if intercept is None and self.trusts_shapes:
            return super()._results(name, operands, kinds, examples, returns_list)
        result = (intercept or RuleSet(to_linalg=False))(name, operands)
        if result is NotImplemented and name in INFERENCE:
            result = self._builder.op(name, *operands)
        if result is NotImplemented:
            raise UnsupportedError("there is no rule for it")
        results = [result] if isinstance(result, Tensor) else list(result)
        return [x.to(dtype_of(example.dtype)) for x, example in zip(results, examples, strict=True)]

    def _type(self, example: Any) -> Any:
        return torch_tensor_type([self._tiles.convert(size) for size in example.shape], dtype_of(example.dtype))

    def _emit(self, name: str, operands: list[Any], kinds: list[str], types: list[Any]) -> list[Tensor]:
        if self._builder.intercept:
            return [self._builder.intercept(name, operands)]
        op = self._builder.emit(name, operands, kinds, [torch_tensor_type(*type_) for type_ in types])
        return [Tensor(value, *type_) for value, type_ in zip(op.results, types, strict=True)]


def _is_tile(argument: Any) -> bool:
    return isinstance(argument, torch.fx.Node) and isinstance(argument.meta["val"], torch.Tensor)


def _moments(name: str, x: Tensor, real: Tensor, dims: Sequence[int], options: dict[str, Any]) -> Any:
    """Over the real lanes alone."""
    dtype = dtype_of(options["dtype"]) if options.get("dtype") else x.dtype
    wide, zero = x.to(dtype.wide), as_tensor(0, dtype.wide)
    count = real.to(dtype.wide).expand(x.shape).sum(dims, True)
    mean = wide.where(real, zero).sum(dims, True) / count
    results = [mean]
    if name != "mean":
        centred, correction = (wide - mean).where(real, zero), options.get("correction")
        freedom = ops.maximum(count - (1 if correction is None else correction), 0)
        variance = (centred * centred).sum(dims, True) / freedom
        results = [variance, mean] if name == "var_mean" else [variance.sqrt() if name == "std" else variance]
    shape = shapes.reduced(x.shape, dims, options.get("keepdim", False))
    results = [result.reshape(shape).to(dtype) for result in results]
    return results if name == "var_mean" else results[0]
