"""Runs a functional graph of aten ops: natively where that is possible, and in eager where it is not."""

import operator
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._prims.rng_prims import run_with_rng_state

from confluir.dynamo import fallback, kinds, layouts
from confluir.dynamo.kinds import value_of
from confluir.dynamo.layouts import Order
from confluir.dynamo.options import Options
from confluir.dynamo.partition import Partition, Piece, Sizes, why_eager
from confluir.dynamo.segment import Segment, UnforeseenSizes
from confluir.dynamo.trials import failing_alone, summary
from confluir.errors import InputError
from confluir.frontends.torch.evaluation import evaluate
from confluir.frontends.torch.op_kinds import is_draw, is_native
from confluir.lowering.unsupported import Refusal

_ATEN = torch.ops.aten
_LOOKUPS = (_ATEN.embedding.default, _ATEN.index_select.default, _ATEN.index.Tensor)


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
        self._weights = {node for node in (self._placeholders[n] for n in weights) if _is_worth_packing(node)}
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
                except (InputError, MemoryError):
                    raise
                except Exception as error:
                    if not (culprits := failing_alone(piece, sizes) or dict.fromkeys(_ops_of(piece), summary(error))):
                        raise
                    eager |= culprits
                    break
            else:
                self._report([fallback.refusal_of(node, why) for node, why in eager.items() if _is_news(node)])
                return self._assemble(partition, sizes, segments, given)

    def _orders(self, partition: Partition, given: dict[Any, Order]) -> dict[Any, Order]:
        """For the tensors that enter or leave native code, and are not row-major."""
        tensors = [node for node in partition.outside if node.op != "get_attr" and is_native(value_of(node))]
        orders = {node: layouts.memory_order(value_of(node)) for node in tensors} | given
        if self._visible is not None:
            saved = _saved_images(self._module.graph, self._visible, partition)
            orders |= {node: layouts.channels_last(value_of(node).ndim) for node in saved}
        return {node: order for node, order in orders.items() if not layouts.is_row_major(order)}

    def _assemble(
        self, partition: Partition, sizes: Sizes, segments: dict[tuple[Any, ...], Segment], given: dict[Any, Order]
    ) -> Callable[..., Any]:
        """A graph of the segments and of all that Python does between them."""
        graph = torch.fx.Graph()
        raw = {node: graph.placeholder(node.name) for node in self._placeholders}
        copies: dict[Any, Any] = {}

        def copy(node: Any) -> Any:
            if node in copies:
                return copies[node]
            if node in raw:
                # Eager's views hold only for the layout that was traced, which a saved tensor may not have.
                traced = layouts.memory_order(value_of(node)) if node in given else None
                is_as_traced = traced == given.get(node)
                copies[node] = raw[node] if is_as_traced else graph.call_function(layouts.in_order, (raw[node], traced))
            elif node.target in kinds.SIZE_QUERIES and sizes.is_known(node):
                copies[node] = _size_from_inputs(graph, node, sizes, [raw[source] for source in sizes.symbols.values()])
            else:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        for step in partition.steps:
            if not isinstance(step, Piece):
                copy(step)
            elif step.outputs:
                inputs = tuple(raw.get(node) or copy(node) for node in step.inputs)
                results = graph.call_function(self._or_eager(segments[_key(step)], step), inputs)
                copies |= {
                    node: graph.call_function(operator.getitem, (results, n)) for n, node in enumerate(step.outputs)
                }
        graph.output(torch.fx.map_arg(self._module.graph.output_node().args[0], copy))
        return torch.fx.GraphModule(self._module, graph).forward

    def _or_eager(self, segment: Segment, piece: Piece) -> Callable[..., Any]:
        def native_segment(*values: Any) -> Any:
            try:
                return segment(*values)
            except UnforeseenSizes as error:
                reason = str(error)
            results = _interpret(self._module, piece, values)  # which raises eager's own error, if there is one
            self._report([fallback.refusal_of(node, reason) for node in _ops_of(piece)[:1]])
            return results

        return native_segment


def _size_from_inputs(graph: torch.fx.Graph, node: Any, sizes: Sizes, inputs: Sequence[Any]) -> Any:
    """Asking its tensor would force that out of native code."""
    expression, symbols = value_of(node).node.expr, list(sizes.symbols)

    def size(*values: Any) -> Any:
        return evaluate(expression, symbols, *values)

    if not sizes.is_formula(node):  # proxies cannot round a float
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


def _is_news(node: Any) -> bool:
    """Random numbers are inputs that torch draws, and views, assertions and reading a number compute nothing."""
    op = kinds.op_of(node)
    sources = node.all_input_nodes[node.target is run_with_rng_state :]  # which takes the generator's state first
    operands = sum(len(kinds.tensors_of(source)) for source in sources)
    is_read = node.target is _ATEN._local_scalar_dense.default
    return not (is_draw(op, operands) or kinds.is_assertion(node) or kinds.is_view(node) or is_read)


def _is_worth_packing(node: Any) -> bool:
    """A table that is only looked up would be copied for nothing."""
    is_table = all(user.target in _LOOKUPS and user.args[0] is node for user in node.users)
    is_static = not any(size.free_symbols for size in kinds.sizes_of(node))
    return is_native(value_of(node)) and is_static and not is_table


def _saved_images(graph: Any, visible: int, partition: Partition) -> list[Any]:
    """The saved tensors that follow from a convolution, whose kernels write and read channels last."""
    images: set[Any] = set()
    for node in graph.nodes:
        ranks = {x.ndim for source in node.all_input_nodes if source in images for x in kinds.tensors_of(source)[:1]}
        follows = not kinds.is_view(node) and any(x.ndim in ranks for x in kinds.tensors_of(node)[:1])
        if node.target is _ATEN.convolution.default or follows:
            images.add(node)
    output, native = graph.output_node(), {n for step in partition.steps if isinstance(step, Piece) for n in step.nodes}

    def is_only_saved(node: Any) -> bool:
        renamed = [user for user in node.users if user.target in (_ATEN.alias.default, _ATEN.detach.default)]
        others = [user for user in node.users if user is not output and user not in renamed]
        is_for_python = any(
            user not in native or (kinds.is_view(user) and user in partition.outside) for user in others
        )
        return node not in output.args[0][:visible] and not is_for_python and all(map(is_only_saved, renamed))

    return [node for node in images & native & partition.outside if is_only_saved(node)]
