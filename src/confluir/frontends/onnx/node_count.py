"""Counts a model's nodes before any is converted. A few functions that call each other can stand for billions."""

from collections.abc import Iterable, Mapping

import onnx

from confluir.frontends.onnx import registry
from confluir.frontends.onnx.ordering import subgraphs
from confluir.runtime import limits

Key = tuple[str, str, str]


def check_node_count(graph: onnx.GraphProto, functions: Mapping[Key, onnx.FunctionProto]) -> None:
    sizes: dict[Key, int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > limits.MAX_CONTROL_DEPTH:
            return 1  # the conversion refuses it, with the node's name
        total = 0
        for node in nodes:
            key = (registry.domain_of(node), node.op_type, node.overload)
            if key in functions and key not in sizes:
                sizes[key] = 1  # in case it calls itself
                sizes[key] = count(functions[key].node, depth + 1)
            total += max(sizes.get(key, 1), 1) + sum(count(inner.node, depth + 1) for inner in subgraphs(node))
            limits.check_operations(total)
        return total

    count(graph.node, 0)
