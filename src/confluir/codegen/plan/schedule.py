"""Turns stages into steps: lays out each result, and packs the operands of contractions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from confluir.codegen.graph import expr, iteration
from confluir.codegen.graph.contractions import Contraction, strides_for
from confluir.codegen.graph.expr import Expr, walk
from confluir.codegen.graph.nodes import Node, PlainLoops, Producer, ProviderCall, define
from confluir.codegen.graph.padding import Padding, borders, padding_of
from confluir.codegen.graph.producers import Measure, Region
from confluir.codegen.graph.rewriting import rewrite
from confluir.codegen.isa import Isa
from confluir.codegen.kernels import tiling
from confluir.codegen.kernels.attention.match import Attention
from confluir.codegen.kernels.loops.build import flatten, loop_kernel, offset
from confluir.codegen.kernels.operands import gathered_weights, is_worth_transposing, repeated_operands
from confluir.codegen.kernels.steps import (
    AttentionKernel,
    ContractionKernel,
    LoopKernel,
    Product,
    RegionKernel,
    ScheduledBody,
    Step,
    WinogradKernel,
    make_step,
)
from confluir.codegen.kernels.winograd import match as winograd
from confluir.codegen.plan.memory import plan_arena
from confluir.codegen.plan.stages import group
from confluir.dtypes import int8
from confluir.formula import (
    Size,
    Symbol,
    ceildiv,
    coefficient,
    delinearize,
    extent,
    loop_symbols,
    loop_variable,
    maximum,
    product,
    row_major_strides,
)
from confluir.runtime.abi import KernelInfo


class Schedule:
    """`steps` in the order to run them. A node in `aliases` is not stored, but shares another's memory."""

    def __init__(
        self,
        nodes: Sequence[Node],
        isa: Isa,
        homes: Mapping[Node, Node],
        sizes: Sequence[Symbol] | None = None,
        leads: bool = True,
    ) -> None:
        """`sizes` are those that enclosing regions define. In a grid, a body has one thread, and never `leads`."""
        self._isa, self._sizes, self._local = isa, tuple(sizes or ()), set(nodes)
        self._is_body, self._leads = sizes is not None, leads
        self._packed: dict[Any, Node] = {}
        self.steps: list[Step] = []
        self.aliases = dict(homes)
        paddings = _paddings(nodes)
        for stage in group(nodes):
            if isinstance(stage, Region):
                self._add_region(stage)
            elif isinstance(stage, Producer):
                self._add_producer(stage)
            elif isinstance(stage, Node) and stage in paddings:
                self._add_borders(stage, paddings[stage])
            elif isinstance(stage, Node):
                self.add_loops(stage)
            elif stage.output.numel == 0:
                continue
            elif isinstance(stage, Attention):
                self._add_attention(stage)
            else:
                self._add_contraction(stage)

    def stored(self, steps: Iterable[Step]) -> list[Step]:
        """The steps with every alias replaced by the node whose memory it shares."""

        def owner(node: Node) -> Node:
            return owner(self.aliases[node]) if node in self.aliases else node

        return [replace(step, buffers=tuple(map(owner, step.buffers))) for step in steps]

    def add_loops(self, node: Node, kind: str | None = None, *, may_alias: bool = False) -> None:
        is_ours = not may_alias and (node.strides is None or node.pinned or kind is not None)
        assert node.expr is not None
        spread = {load: self._copied(load, sorted(load.loops), node.location) for load in repeated_operands(node)}
        node.expr = rewrite(node.expr, expansions=spread)
        kernel = loop_kernel(node)
        if not node.frozen and node.numel != 0 and kernel.vector is not None:
            copies = self._contiguous_weights(kernel.value, kernel.vector, node.location)
            crosswise = tuple(part for part in kernel.crosswise if part not in copies)
            kernel = replace(kernel, value=rewrite(kernel.value, expansions=copies), crosswise=crosswise)
        if node.numel != 0 and (is_ours or not self._elide_copy(node, kernel)):
            self._add(make_step(kernel, node, _info(kind or _kind_of(kernel), node)))

    def _add(self, step: Step) -> None:
        self.steps.append(replace(step, sizes=self._sizes))

    def _add_borders(self, node: Node, padding: Padding) -> None:
        node.strides, self.aliases[padding.inner] = padding.inner.strides, node
        for border in borders(node, padding):
            self.add_loops(border, "border")

    def _add_producer(self, stage: Producer) -> None:
        if isinstance(stage, PlainLoops):
            self._start_in_outputs(stage)
        writes = isinstance(stage, PlainLoops | ProviderCall)
        kind = f"plain loops ({stage.op.name})" if isinstance(stage, PlainLoops) else type(stage).__name__.lower()
        buffers = (*stage.inputs, *stage.outputs * writes)
        self._add(Step(stage, buffers, tuple(stage.outputs), _info(kind, stage.outputs[0])))
        self._sizes += (stage.symbol,) if isinstance(stage, Measure) and self._is_body else ()

    def _start_in_outputs(self, stage: PlainLoops) -> None:
        """An input that was copied for this op alone can be copied straight to the output that starts as it."""
        for number, output in enumerate(stage.outputs):
            start = None if (position := stage.replaced_input(number)) is None else stage.inputs[position]
            if start is not None and start not in self.aliases and start.numel != 0:
                is_alike = (start.frozen, start.shape, start.dtype) == (output.frozen, output.shape, output.dtype)
                self.aliases.update({start: output} if is_alike else {})

    def _add_region(self, region: Region) -> None:
        self.aliases.update(region.aliases)
        leads, sizes = self._leads and region.kind != "grid", (*self._sizes, *region.counters)
        schedules = [Schedule(body.nodes, self._isa, body.homes, sizes, leads) for body in region.bodies]
        own = frozenset(size for schedule in schedules for size in schedule._sizes).difference(self._sizes)
        all_steps = [schedule.stored(schedule.steps) for schedule in schedules]
        # Weights are packed once, and not each time that the body runs.
        hoisted = [replace(step, sizes=()) for steps in all_steps for step in steps if step.outputs[0].frozen]
        self.steps += hoisted
        kept = [[step for step in steps if not step.outputs[0].frozen] for steps in all_steps]
        weights = dict.fromkeys(node for steps in kept for step in steps for node in step.buffers if node.frozen)
        buffers = (*(node for node in region.inputs if not node.frozen), *weights)
        buffers += tuple(node for node in region.outputs[1:] if node not in region.aliases)
        plans = [plan_arena(steps, set(buffers), own) for steps in kept]
        bodies = tuple(ScheduledBody(steps, offsets) for steps, (offsets, _) in zip(kept, plans, strict=True))
        arena_bytes = maximum(*(size for _, size in plans))
        buffers += (Node((arena_bytes,), int8, region.outputs[0].location),) if leads else ()
        kernel = RegionKernel(region, buffers, bodies, arena_bytes, own, leads)
        info = KernelInfo(region.kind, str(list(region.counters.values())), region.outputs[0].location)
        self._add(Step(kernel, buffers, tuple(region.outputs), info))

    def _contiguous_weights(self, value: Expr, lanes: Symbol, location: str) -> dict[Expr, Expr]:
        """Rearranges, once, the weights that would have to be gathered, such as a depthwise convolution's."""
        return {
            load: self._copied(load, [*sorted(load.loops - {lanes}), lanes], location)
            for load in gathered_weights(value, lanes)
        }

    def _without_gathers(self, value: Expr, lanes: Symbol, output: Node) -> Expr:
        value = flatten(value)
        copies = {} if output.frozen else self._contiguous_weights(value, lanes, output.location)
        return rewrite(value, expansions=copies)

    def _copied(self, value: Expr, variables: Sequence[Symbol], location: str) -> Expr:
        """A load of `value` from a new buffer, which has a dimension for each of `variables`."""
        shape = [extent(variable) for variable in variables]
        copy = define(shape, location, lambda i: rewrite(value, values=dict(zip(variables, i, strict=True))))
        copy.strides = row_major_strides(shape)
        self.add_loops(copy, "copy")
        return flatten(copy.load([variable.formula for variable in variables]))

    def _elide_copy(self, node: Node, kernel: LoopKernel) -> bool:
        """A dense copy is needless if its source turned out to be dense already."""
        if kernel.value.op != "load" or offset(kernel.value) != offset(kernel.destination):
            return False
        source = kernel.value.detail.buffer
        if node.slot is None and node not in self.aliases:  # it has no place of its own to be in
            if source.frozen == node.frozen:
                self.aliases[node] = source
            return source.frozen == node.frozen
        is_free = source in self._local and source.slot is None and source not in self.aliases
        if is_free and not source.frozen and source.numel == node.numel:
            self.aliases[source] = node
        return self.aliases.get(source) is node

    def _add_contraction(self, stage: Contraction) -> None:
        item = self._product(stage.left, stage.right, stage.depth, stage.column, stage.location)
        kernel, _ = self._contraction_kernel(stage, item)
        info = _info("convolution" if len(stage.depth) > 1 else "matmul", stage)
        if found := winograd.recognize(stage, self._isa):
            squares, (channel, *taps) = found
            point = loop_variable(squares.points)
            weights = winograd.transformed(stage.right, taps, point, squares.side)
            _, panels = self._pack(weights, [point, channel], stage.column, stage.location)
            info = replace(info, shape=f"{info.shape}, Winograd {squares.side}x{squares.side}")
            self._add(make_step(WinogradKernel(kernel, squares, panels), stage.output, info))
        else:
            self._add(make_step(kernel, stage.output, info))

    def _add_attention(self, stage: Attention) -> None:
        mix = stage.mix
        scores = self._product(stage.query, stage.key, stage.width, mix.depth[0], stage.location)
        in_scratch = expr.constant(0, stage.query.dtype)
        vectors, panels = self._pack(mix.right, mix.depth, mix.column, mix.location)
        kernel, values = self._contraction_kernel(mix, Product(mix.depth, mix.column, vectors, in_scratch, panels))
        score = rewrite(self._without_gathers(stage.score, mix.depth[0], stage.output), values=values)
        scores = _substituted(scores, values)
        fused = AttentionKernel(kernel, scores, score, stage.shift, stage.scale, stage.clears_nan)
        self._add(make_step(fused, stage.output, _info("attention", mix)))

    def _contraction_kernel(self, stage: Contraction, item: Product) -> tuple[ContractionKernel, dict[Symbol, Size]]:
        """Numbers all the batches with one variable, and all the rows with another."""
        stage.output.strides = stage.output.strides or strides_for(stage.output, stage.index, stage.column)
        values: dict[Symbol, Size] = {}
        counters = []
        for variables in (stage.batch, stage.rows):
            extents = [extent(variable) for variable in variables]
            counters.append(loop_variable(product(extents)))
            values.update(zip(variables, delinearize(counters[-1].formula, extents), strict=True))
        epilogue = self._without_gathers(stage.epilogue, stage.column, stage.output)
        stored = [rewrite(part, values=values) for part in (flatten(stage.output.load(stage.index)), epilogue)]
        return ContractionKernel(counters[0], counters[1], _substituted(item, values), *stored), values

    def _product(self, left: Expr, right: Expr, depth: Sequence[Symbol], column: Symbol, location: str) -> Product:
        """`left` is read in place, in any layout, as long as each row's elements lie at the same distances."""
        loops, values = iteration.split(depth, iteration.formulas_in(flatten(left)))
        left, right = rewrite(flatten(left), values=values), rewrite(right, values=values)
        steps = [coefficient(offset(left), v) if left.op == "load" and not left.children else None for v in loops]
        width = tiling.panel_vectors(extent(column), right.dtype, self._isa) * self._isa.lanes(right.dtype)
        is_regular = not any(step is None or loop_symbols(step) for step in steps)
        if not is_regular or is_worth_transposing(left, loops, ceildiv(extent(column), width)):
            variables = [*sorted(left.loops.difference(loops)), *(v for v in loops if v in left.free)]
            left = self._copied(left, variables, location)
        loops.sort(key=lambda variable: -iteration.stride(offset(left), variable))
        vectors, panels = self._pack(right, loops, column, location)
        merged, (left,) = iteration.merge(loops, [left])
        return Product(tuple(merged), column, vectors, left, panels)

    def _pack(self, right: Expr, depth: Sequence[Symbol], column: Symbol, location: str) -> tuple[int, Expr]:
        """The vectors in a panel's row, and the first element of the panels."""
        vectors = tiling.panel_vectors(extent(column), right.dtype, self._isa)
        width = vectors * self._isa.lanes(right.dtype)
        # Batches that share an operand, as a group of attention heads does, share its panels.
        digits, joined = iteration.split(sorted(right.loops.difference(depth, [column])), iteration.formulas_in(right))
        right = rewrite(right, values=joined)
        batch = [digit for digit in digits if digit in right.loops]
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
            self.add_loops(self._packed[key], "pack", may_alias=not self._packed[key].frozen)
        places = iteration.digits_of(joined)
        return vectors, flatten(self._packed[key].load([*(places[v] for v in batch), *[0] * (len(depth) + 2)]))


def _paddings(nodes: Sequence[Node]) -> dict[Node, Padding]:
    """The padded tensors that can take in what they pad, because nothing else reads that."""
    readers, local, found = Counter(source for node in nodes for source in node.sources), set(nodes), {}
    for node in nodes:
        if (padding := padding_of(node)) and readers[padding.inner] == 1 and padding.inner in local:
            padding.inner.frame, found[node] = (node, padding.before), padding
            local.remove(node)  # it is no longer computed, so it cannot lie in yet another
    return found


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
