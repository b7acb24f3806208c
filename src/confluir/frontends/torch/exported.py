"""Captures programs that the user has exported, and their files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from confluir.errors import CompileError
from confluir.frontends.captured import Captured
from confluir.frontends.torch import structure
from confluir.frontends.torch.importing.program import import_program
from confluir.frontends.torch.sandbox.isolation import alone_and_quiet
from confluir.frontends.torch.sizes.guards import assume_guards, assume_guards_of_decompositions
from confluir.frontends.torch.sizes.table import SizeTable
from confluir.frontends.torch.tracing.state import functional
from confluir.frontends.torch.watching import assumptions
from confluir.runtime.signature import Signature


def load_exported(path: Path) -> Any:
    try:
        with path.open("rb") as file, alone_and_quiet():
            return torch.export.load(file)
    except Exception as error:
        raise CompileError(f"{path} is not a program saved by torch.export.save: {error}") from error


def capture_exported(exported: Any) -> Captured:
    specs = exported.graph_signature
    user_inputs = [spec for spec in specs.input_specs if spec.kind is InputKind.USER_INPUT]
    inputs = _values(exported, user_inputs)
    outputs = _values(exported, [spec for spec in specs.output_specs if spec.kind is OutputKind.USER_OUTPUT])
    args, kwargs = pytree.tree_unflatten(inputs, exported.call_spec.in_spec)
    known = exported.module_call_graph[0].signature.forward_arg_names or []
    positional = [known[i] if i < len(known) else f"arg{i}" for i in range(len(args))]
    arguments = dict(zip(positional, args, strict=True), **kwargs)
    trees = {name: structure.describe(value) for name, value in arguments.items()}
    names = [leaf for name, tree in trees.items() for leaf in tree.leaf_names(name)]
    results = structure.describe(pytree.tree_unflatten(outputs, exported.call_spec.out_spec))

    with alone_and_quiet():
        program = functional(exported)
        sizes = SizeTable(program, names, None)
        leaves = iter(node.meta["val"] for node in sizes.inputs)
        given = {name: tree.unflatten(leaves) for name, tree in trees.items()}
        starred = {name: given[name] for name in kwargs}
        assume_guards(sizes, exported, {"args": [given[name] for name in positional], "kwargs": starred, **given})
        assume_guards_of_decompositions(sizes)
        paths = [path for name, tree in trees.items() for path, part in tree.walk((name,)) if part.kind == "leaf"]
        signature = Signature(
            tuple(positional),
            trees,
            (),
            results,
            guards=sizes.guards(),
            framework="torch",
            assumptions=assumptions.of_exported(exported, _placeholders(exported, user_inputs), paths),
        )
        return import_program(program, signature, sizes)


def _placeholders(exported: Any, specs: Sequence[Any]) -> list[Any]:
    """Those that are no constants."""
    nodes = {node.name: node for node in exported.graph.nodes}
    return [nodes[spec.arg.name] for spec in specs if not hasattr(spec.arg, "value")]


def _values(exported: Any, specs: Sequence[Any]) -> list[Any]:
    """The constant or the fake tensor for each input or output."""
    nodes = {node.name: node for node in exported.graph.nodes}
    return [spec.arg.value if hasattr(spec.arg, "value") else nodes[spec.arg.name].meta["val"] for spec in specs]
