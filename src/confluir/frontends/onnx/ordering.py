"""The nodes that a graph's outputs need, in an order in which they can run."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import onnx

from confluir.errors import CompileError


def label(node: onnx.NodeProto) -> str:
    """How messages and source locations name a node."""
    return node.name or f"{node.op_type} -> {next(filter(None, node.output), '')}"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(sparse.values.name for sparse in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        yield from (name for name in used if name not in own)


def ordered(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], given: Container[str]) -> list[onnx.NodeProto]:
    """In the file's order, if that is one."""
    nodes, producers = list(nodes), dict[str, int]()
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, number) != number:
                raise CompileError(f"both {label(nodes[producers[name]])!r} and {label(node)!r} produce {name!r}")

    finished: dict[int, None] = {}
    path: dict[int | None, Any] = {None: iter(outputs)}  # a search without recursion: graphs can be deep
    is_sorted = True
    while path:
        reader = next(reversed(path))
        name = next(path[reader], None)
        if name is None:
            del path[reader]
            finished.update({} if reader is None else {reader: None})
        elif name not in producers:
            if name not in given:
                who = "is an output" if reader is None else f"is read by {label(nodes[reader])!r}"
                raise CompileError(f"{name!r} {who}, but nothing produces it")
        elif producers[name] in path:
            cycle = [
                label(nodes[number]) for number in list(path)[list(path).index(producers[name]) :] if number is not None
            ]
            raise CompileError(f"the graph has a cycle, through {', '.join(map(repr, cycle[:8]))}")
        else:
            is_sorted &= reader is None or producers[name] < reader
            if producers[name] not in finished:
                path[producers[name]] = reads(nodes[producers[name]])
    return [nodes[number] for number in (sorted(finished) if is_sorted else finished)]
