"""Runs a functional graph of aten ops: natively where that is possible, and in eager where it is not."""

import operator
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._prims.rng_prims import run_with_rng_state

from confluir.dynamo import fallback, kinds, layouts
from confluir.dynamo.kinds import value_of
from confluir.dynamo.layouts import Order
from confluir.dynamo.options import Options
from confluir.dynamo.packing import is_worth_packing
from confluir.dynamo.partition import Partition, Piece, Sizes, has_formula, why_eager
from confluir.dynamo.saved_images import saved_images
from confluir.dynamo.segment import Segment, UnforeseenSizes
from confluir.dynamo.trials import failing_alone, summary
from confluir.errors import UnsupportedError
from confluir.frontends.torch.op_kinds import is_draw, is_native
from confluir.frontends.torch.sizes.evaluation import evaluate
from confluir.lowering.unsupported import Refusal

_ATEN = torch.ops.aten


class Runner:
    """Compiles at its first call, when the layouts of the inputs are known.

    The inputs at the positions `weights` seldom change. The results past the first `visible` serve the backward pass
    alone, and so may have any layout.
    """

    def __init__(
        self,
        module: torch.fx.GraphModule,
        options: Options,
        *,
        weights: Sequence[int] = (),
        visible: int | None = None,
        report: Callable[[Sequence[Refusal]], None] | None = None,
    ) -> None:
        self._module, self._options, self._visible = module, options, visible
        self._report = report or partial(fallback.report, allowed=options.fallback)
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._weights = {node for node in (self._placeholders[n] for n in weights) if is_worth_packing(node)}
        self._run: Callable[..., Any] | None = None
        self._lock = threading.Lock()

    def __call__(self, *values: Any) -> Any:
        if self._run is None:
            with self._lock:
                self._run = self._run or self._compile(values)
        return self._run(*values)

    def _compile(self, values: Sequence[Any]) -> Callable[..., Any]:
        graph = self._module.graph
        for node in graph.find_nodes(op="call_function", target=_ATEN._assert_tensor_metadata.default):
            graph.erase_node(node)
        _describe_repeated_draws(graph)
        sizes = Sizes(graph)
        calls = [node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem]
        eager = {node: why for node in calls if not kinds.is_arithmetic(node) and (why := why_eager(node))}
        given = {n: layouts.memory_order(x) for n, x in zip(self._placeholders, values, strict=True) if is_native(x)}
        weights = {node: x for node, x in zip(self._placeholders, values, strict=True) if node in self._weights}
        segments: dict[tuple[Any, ...], Segment] = {}
        while True:
            partition = Partition(graph, sizes, eager)
            orders = self._orders(partition, given)
            for piece in (step for step in partition.steps if isinstance(step, Piece) and step.outputs):
                try:
                    if _key(piece) not in segments:
                        segments[_key(piece)] = Segment(piece, sizes, orders, weights, self._options)
                except UnsupportedError as error:
                    if not (culprits := failing_alone(piece, sizes) or dict.fromkeys(_ops_of(piece), summary(error))):
                        raise
                    eager |= culprits
                    break
            else:
                self._report([fallback.refusal_of(node, why) for node, why in eager.items() if _is_fallback(node)])
                return self._assemble(partition, sizes, segments, given)

    def _orders(self, partition: Partition, given: dict[Any, Order]) -> dict[Any, Order]:
        """For the tensors that enter or leave native code, and are not row-major."""
        tensors = [node for node in partition.outside if node.op != "get_attr" and is_native(value_of(node))]
        orders = {node: layouts.memory_order(value_of(node)) for node in tensors} | given
        orders |= {node: layouts.channels_last(value_of(node).ndim) for node in self._saved_images(partition)}
        return {node: order for node, order in orders.items() if not layouts.is_row_major(order)}

    def _saved_images(self, partition: Partition) -> list[Any]:
        return [] if self._visible is None else saved_images(self._module.graph, self._visible, partition)

    def _assemble(
        self, partition: Partition, sizes: Sizes, segments: dict[tuple[Any, ...], Segment], given: dict[Any, Order]
    ) -> Callable[..., Any]:
        """A graph of the segments and of all that Python does between them."""
        graph = torch.fx.Graph()
        raw = {node: graph.placeholder(node.name) for node in self._placeholders}
        copies: dict[Any, Any] = {}
        in_any_layout = set(self._saved_images(partition))

        def computed(size: Any) -> Any:
            return _size_from_inputs(graph, size, sizes, [raw[source] for source in sizes.symbols.values()])

        def as_traced(node: Any, result: Any) -> Any:
            """Native code leaves no gaps, and has its own strides for dimensions of size 1."""
            value = value_of(node)
            if not is_native(value) or node in in_any_layout or layouts.is_dense_in(value, layouts.memory_order(value)):
                return result
            *strides, offset = numbers = [*value.stride(), value.storage_offset()]
            if not all(map(sizes.can_compute, numbers)):
                return result
            return graph.call_function(layouts.restrided, (result, list(map(computed, strides)), computed(offset)))

        def copy(node: Any) -> Any:
            if node in copies:
                return copies[node]
            if node in raw:
                # Eager's views hold only for the layout that was traced, which a saved tensor may not have.
                traced = layouts.memory_order(value_of(node)) if node in given else None
                is_as_traced = traced == given.get(node)
                copies[node] = raw[node] if is_as_traced else graph.call_function(layouts.in_order, (raw[node], traced))
            elif node.target in kinds.SIZE_QUERIES and sizes.is_known(node):
                copies[node] = computed(value_of(node))
            else:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        for step in partition.steps:
            if not isinstance(step, Piece):
                copy(step)
            elif step.outputs:
                inputs = tuple(raw.get(node) or copy(node) for node in step.inputs)
                results = graph.call_function(self._with_eager_fallback(segments[_key(step)], step), inputs)
                for position, node in enumerate(step.outputs):
                    copies[node] = as_traced(node, graph.call_function(operator.getitem, (results, position)))
        graph.output(torch.fx.map_arg(self._module.graph.output_node().args[0], copy))
        return torch.fx.GraphModule(self._module, graph).forward

    def _with_eager_fallback(self, segment: Segment, piece: Piece) -> Callable[..., Any]:
        def native_segment(*values: Any) -> Any:
            try:
                return segment(*values)
            except UnforeseenSizes as error:
                reason = str(error)
            results = _interpret(self._module, piece, values)  # which raises eager's own error, if there is one
            self._report([fallback.refusal_of(node, reason) for node in _ops_of(piece)[:1]])
            return results

        return native_segment


def _size_from_inputs(graph: torch.fx.Graph, value: Any, sizes: Sizes, inputs: Sequence[Any]) -> Any:
    """Asking its tensor would force that out of native code."""
    expression, symbols = layouts.expression_of(value), list(sizes.symbols)
    if expression.is_Integer:
        return int(expression)

    def size(*values: Any) -> Any:
        return evaluate(expression, symbols, *values)

    if not has_formula(expression):  # proxies cannot round a float
        return graph.call_function(size, tuple(inputs))
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    traced = size(*(torch.fx.Proxy(source, tracer) for source in inputs))
    return traced.node if isinstance(traced, torch.fx.Proxy) else traced


def _interpret(module: torch.fx.GraphModule, piece: Piece, values: Sequence[Any]) -> list[Any]:
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    for node, value in zip(piece.inputs, values, strict=True):
        is_dense = is_native(value)
        interpreter.env[node] = layouts.in_order(value, layouts.memory_order(value_of(node))) if is_dense else value
    for node in piece.nodes:
        interpreter.env[node] = interpreter.run_node(node)
    return [interpreter.env[node] for node in piece.outputs]


def _key(piece: Piece) -> tuple[Any, ...]:
    return tuple(piece.inputs), tuple(piece.nodes), tuple(piece.outputs)


def _ops_of(piece: Piece) -> list[Any]:
    return [
        node
        for node in piece.nodes
        if isinstance(node.target, torch._ops.OperatorBase) and not kinds.is_arithmetic(node)
    ]


def _is_fallback(node: Any) -> bool:
    """Random numbers are inputs that torch draws, and views, assertions and reading a number compute nothing."""
    op = kinds.op_of(node)
    sources = node.all_input_nodes[node.target is run_with_rng_state :]  # which takes the generator's state first
    operands = sum(len(kinds.tensors_of(source)) for source in sources)
    is_read = node.target is _ATEN._local_scalar_dense.default
    return not (is_draw(op, operands) or kinds.is_assertion(node) or kinds.is_view(node) or is_read)


def _describe_repeated_draws(graph: torch.fx.Graph) -> None:
    """A checkpoint's backward pass draws the same numbers again, in a node whose result torch does not describe."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.run_with_rng_state):
        (_, draw, *args), kwargs = torch.fx.map_arg((node.args, node.kwargs), kinds.value_of)
        with detect_fake_mode([kinds.value_of(other) for other in graph.nodes]):
            node.meta["val"] = draw(*args, **kwargs)
