"""Gets a TorchScript graph ready for import, and finds the source line of each node."""

import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from confluir.frontends.torch.sandbox.source_lines import Frames

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SCRIPTED_LINE = re.compile(r'File "(.*)", line (\d+)')
_TRACED_LINE = re.compile(r"^(\S.*)\((\d+)\): [\w<>]+$", re.MULTILINE)
_CALLER = "caller"
_DEEPEST_CALLS = 32


def prepared(graph: Any, is_module: Any) -> Any:
    """A copy whose only calls are those of modules' methods. Python cannot get at the graph of any other callee."""
    graph = graph.copy()
    torch._C._jit_pass_inline_fork_wait(graph)
    hidden = []
    # With the executor's optimizations off, a callee comes with its own calls still in it.
    for _ in range(_DEEPEST_CALLS):
        for node in list(_nodes(graph)):
            if node.kind() == "prim::CallMethod" and is_module(node.inputsAt(0).type()):
                hidden.append(_replace(graph, node, "confluir::CallMethod"))
            elif node.kind() == "prim::CallFunction":
                # Inlining forgets the call's line. A print is a marker that no pass removes.
                graph.create("prim::Print", [], 0).s_(_CALLER, node.sourceRange()).insertBefore(node)
        torch._C._jit_pass_inline(graph)
        if not (graph.findNode("prim::CallFunction") or graph.findNode("prim::CallMethod")):
            break
    for node in hidden:
        _replace(graph, node, "prim::CallMethod")
    # This settles the likes of `if inplace:` in torch.nn.functional, which would keep tensors mutable.
    torch._C._jit_pass_constant_propagation_immutable_types(graph)
    return graph


def with_lines(block: Any, caller: Frames) -> Iterator[tuple[Any, Frames]]:
    """Each node, with the line of its call in place of a line in torch's own code."""
    for node in block.nodes():
        if node.kind() == "prim::Print" and node.hasAttribute(_CALLER):
            caller = _frames(node.s(_CALLER)) or caller
            continue
        frames = _frames(node.sourceRange())
        yield node, frames if (frames and is_users(frames[0][0])) or not caller else caller


def is_users(file: str) -> bool:
    """A saved module may have been made by a torch in another folder."""
    return not file.startswith(_TORCH) and "-packages/torch/" not in file


def _frames(source_range: str) -> Frames:
    found = _TRACED_LINE.findall(source_range) or _SCRIPTED_LINE.findall(source_range)
    frames = [(file, int(line)) for file, line in found]
    return ([frame for frame in frames if is_users(frame[0])] or frames)[:1]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _replace(graph: Any, node: Any, kind: str) -> Any:
    new = graph.create(kind, list(node.inputs()), 1).insertBefore(node)
    new.copyAttributes(node)
    new.copyMetadata(node)
    new.output().setType(node.output().type())
    node.replaceAllUsesWith(new)
    node.destroy()
    return new
