"""Turns stages into steps: lays out each result, and packs the operands of contractions."""

from collections.abc import Sequence
from typing import Any

from confluir.codegen import expr, iteration, tiling
from confluir.codegen.attention import Attention
from confluir.codegen.contractions import Contraction, strides_for
from confluir.codegen.expr import Expr, walk
from confluir.codegen.graph import Node, PlainLoops, define
from confluir.codegen.kernels import AttentionKernel, ContractionKernel, LoopKernel, Product, Step, make_step
from confluir.codegen.layout import flatten, loop_kernel, offset
from confluir.codegen.rewriting import rewrite
from confluir.codegen.stages import Stage
from confluir.codegen.target import Target
from confluir.formula import (
    Size,
    Symbol,
    ceildiv,
    coefficient,
    delinearize,
    extent,
    loop_symbols,
    loop_variable,
    product,
    row_major_strides,
)
from confluir.runtime.abi import KernelInfo


class Schedule:
    """`steps` in the order to run them. A node in `aliases` is not stored, but shares another's memory."""

    def __init__(self, stages: Sequence[Stage], target: Target) -> None:
        self._target = target
        self._packed: dict[Any, Node] = {}
        self.steps: list[Step] = []
        self.aliases: dict[Node, Node] = {}
        for stage in stages:
            if isinstance(stage, PlainLoops):
                info = _info(f"plain loops ({stage.op.name})", stage.outputs[0])
                self.steps.append(Step(stage, (*stage.inputs, *stage.outputs), tuple(stage.outputs), info))
            elif isinstance(stage, Node):
                self.add_loops(stage)
            elif stage.output.numel != 0:
                self._add_attention(stage) if isinstance(stage, Attention) else self._add_contraction(stage)

    def add_loops(self, node: Node, kind: str | None = None) -> None:
        is_ours = node.strides is None or kind is not None
        kernel = loop_kernel(node)
        if node.numel != 0 and (is_ours or not self._elide_copy(node, kernel)):
            self.steps.append(make_step(kernel, node, _info(kind or _kind_of(kernel), node)))

    def _elide_copy(self, node: Node, kernel: LoopKernel) -> bool:
        """A dense copy is needless if its source turned out to be dense already."""
        if kernel.value.op != "load" or offset(kernel.value) != offset(kernel.destination):
            return False
        source = kernel.value.detail.buffer
        if node.slot is None and source.frozen == node.frozen:
            self.aliases[node] = source
        elif source.slot is None and not source.frozen and source.numel == node.numel and source not in self.aliases:
            self.aliases[source] = node
        else:
            return False
        return True

    def _add_contraction(self, stage: Contraction) -> None:
        left, depth = self._left_operand(stage.left, stage.depth, stage.location)
        kernel, _ = self._contraction_kernel(
            stage, self._product(left, stage.right, depth, stage.column, stage.location)
        )
        is_convolution = len(stage.depth) > 1
        self.steps.append(make_step(kernel, stage.output, _info("convolution" if is_convolution else "matmul", stage)))

    def _add_attention(self, stage: Attention) -> None:
        mix = stage.mix
        (position,) = mix.depth
        query, width = self._left_operand(stage.query, stage.width, stage.location)
        scores = self._product(query, stage.key, width, position, stage.location)
        weights = expr.constant(0, query.dtype)
        kernel, values = self._contraction_kernel(
            mix, self._product(weights, mix.right, mix.depth, mix.column, mix.location)
        )
        score = rewrite(flatten(stage.score), values=values)
        fused = AttentionKernel(kernel, _substituted(scores, values), score, stage.shift, stage.scale)
        self.steps.append(make_step(fused, stage.output, _info("attention", mix)))

    def _contraction_kernel(self, stage: Contraction, item: Product) -> tuple[ContractionKernel, dict[Symbol, Size]]:
        """Numbers all the batches with one variable, and all the rows with another."""
        stage.output.strides = stage.output.strides or strides_for(stage.output, stage.index, stage.column)
        values: dict[Symbol, Size] = {}
        counters = []
        for group in (stage.batch, stage.rows):
            extents = [extent(variable) for variable in group]
            counters.append(loop_variable(product(extents)))
            values.update(zip(group, delinearize(counters[-1].formula, extents), strict=True))
        stored = [rewrite(flatten(part), values=values) for part in (stage.output.load(stage.index), stage.epilogue)]
        return ContractionKernel(counters[0], counters[1], _substituted(item, values), *stored), values

    def _left_operand(self, operand: Expr, depth: Sequence[Symbol], location: str) -> tuple[Expr, list[Symbol]]:
        """It is read in place, in any layout, as long as each row's elements lie at the same distances."""
        flat = flatten(operand)
        steps = [coefficient(offset(flat), v) if flat.op == "load" and not flat.children else None for v in depth]
        if any(step is None or loop_symbols(step) for step in steps):
            variables = [*sorted(operand.loops.difference(depth)), *(v for v in depth if v in operand.free)]
            shape = [extent(variable) for variable in variables]
            copy = define(shape, location, lambda i: rewrite(operand, values=dict(zip(variables, i, strict=True))))
            copy.strides = row_major_strides(shape)
            self.add_loops(copy, "copy")
            flat = flatten(copy.load([variable.formula for variable in variables]))
        return flat, sorted(depth, key=lambda variable: -iteration.stride(offset(flat), variable))

    def _product(self, left: Expr, right: Expr, depth: Sequence[Symbol], column: Symbol, location: str) -> Product:
        vectors = tiling.panel_vectors(extent(column), right.dtype, self._target)
        width = vectors * self._target.lanes(right.dtype)
        batch = sorted(right.loops.difference(depth, [column]))
        shape = [*map(extent, batch), ceildiv(extent(column), width), *map(extent, depth), width]

        def element(i: Sequence[Size]) -> Expr:
            position = i[len(batch)] * width + i[-1]
            values = dict(zip([*batch, *depth], [*i[: len(batch)], *i[len(batch) + 1 : -1]], strict=True))
            inside = expr.holds(0 if extent(column) % width == 0 else extent(column) - 1 - position)
            return expr.when(inside, rewrite(right, values={**values, column: position}), expr.constant(0, right.dtype))

        key = element([loop_variable(size, f"p{dim}").formula for dim, size in enumerate(shape)]), tuple(shape)
        if key not in self._packed:
            self._packed[key] = define(shape, location, element)
            self._packed[key].strides = row_major_strides(shape)
            self.add_loops(self._packed[key], "pack")
        start = flatten(self._packed[key].load([*(v.formula for v in batch), *[0] * (len(depth) + 2)]))
        merged, (left,) = iteration.merge(depth, [left])
        return Product(tuple(merged), column, vectors, left, start)


def _substituted(item: Product, values: dict[Symbol, Size]) -> Product:
    left, panels = rewrite(item.left, values=values), rewrite(item.panels, values=values)
    return Product(item.depth, item.column, item.vectors, left, panels)


def _kind_of(kernel: LoopKernel) -> str:
    parts = list(walk(kernel.value))
    if any(part.op == "reduce" for part in parts):
        return "normalization" if kernel.shared < len(kernel.loops) else "reduction"
    if any(part.op == "load" and part.children for part in parts):
        return "gather"
    return "copy" if kernel.value.op == "load" else "elementwise"


def _info(kind: str, stage: Node | Contraction) -> KernelInfo:
    if isinstance(stage, Node):
        return KernelInfo(kind, str(list(stage.shape)), stage.location)
    depth = [extent(variable) for variable in stage.depth]
    return KernelInfo(kind, f"{list(stage.output.shape)} over {depth}", stage.location)
