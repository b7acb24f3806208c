"""Captures modules, functions and exported programs."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from confluir.errors import CompileError, Error, InputError, UnsupportedError
from confluir.frontends.captured import Captured
from confluir.frontends.torch import small_sizes, structure
from confluir.frontends.torch.decompositions import decompose
from confluir.frontends.torch.dynamic import Request, requests_for, resized
from confluir.frontends.torch.importer import import_program
from confluir.frontends.torch.sizes import SizeTable
from confluir.frontends.torch.source_lines import RecordSourceLines
from confluir.runtime.signature import Signature
from confluir.runtime.tree import Tree


class _Flat(torch.nn.Module):
    """Takes and returns leaves alone, so that torch.export need not know the classes around them."""

    def __init__(self, source: Callable[..., Any], call: structure.Call) -> None:
        super().__init__()
        owner = source if isinstance(source, torch.nn.Module) else getattr(source, "__self__", None)
        self.owner = owner if isinstance(owner, torch.nn.Module) else None
        results: list[Tree] = []

        def run(leaves: Sequence[Any]) -> tuple[Any, ...]:
            args, kwargs = call.rebuild(leaves)
            output = source(*args, **kwargs)
            results[:] = [structure.describe(output)]
            flat: list[Any] = []
            results[0].flatten(output, "result", flat)
            return tuple(flat)

        # Closures, because export objects to attributes that change while it traces.
        self.run, self.results = run, lambda: results[0]

    def forward(self, *leaves: Any) -> tuple[Any, ...]:
        with RecordSourceLines():
            return self.run(leaves)


def capture_callable(
    source: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Captured:
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        dynamic_shapes = dynamic_shapes.dynamic_shapes(source, tuple(args), dict(kwargs))
    call = structure.Call(source.forward if isinstance(source, torch.nn.Module) else source, args, kwargs)
    requests = requests_for(call, dynamic_shapes)
    flat = _Flat(source, call)
    examples, exported = _export(flat, call, requests)
    results = flat.results()
    program = decompose(exported)

    sizes = SizeTable(program, call.names, requests)
    sizes.admit(small_sizes.probe(flat, program, sizes, examples))
    guards = sizes.guards(exported, lambda leaves: {"leaves": leaves})
    signature = Signature(call.positional, call.trees, (), results, call.defaults, guards=guards, framework="torch")
    captured = import_program(program, signature, sizes, weight_prefix="owner.")
    shapes = [tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else (leaf,) for leaf in call.leaves]
    try:
        return replace(captured, example_sizes=captured.unit.signature.bind(shapes))
    except InputError as error:
        raise CompileError(f"the program that was traced for larger sizes does not fit the example: {error}") from None


def _export(flat: _Flat, call: structure.Call, requests: Sequence[Request]) -> tuple[list[Any], Any]:
    """torch.export takes sizes 0 and 1 for constants, so first try the example grown to 2, then as it is."""
    grown = [resized(leaf, request.grown(leaf)) for leaf, request in zip(call.leaves, requests, strict=True)]
    attempts = [(grown, False)]
    if any(request.grown(leaf) for leaf, request in zip(call.leaves, requests, strict=True)):
        attempts.append(([resized(leaf, {}) for leaf in call.leaves], True))
    shapes = {"leaves": tuple(request.for_torch() for request in requests)} if any(requests) else None
    failures = []
    for examples, oblivious in attempts:
        try:
            with torch.no_grad(), shape_config.patch(backed_size_oblivious=oblivious):
                return examples, torch.export.export(flat, tuple(examples), dynamic_shapes=shapes, strict=False)
        except Error:
            raise
        except Exception as error:
            failures.append(error)
    message = str(failures[0]).partition("\nThe error above occurred")[0].strip()
    for position, name in enumerate(call.names):
        message = message.replace(f"L['leaves'][{position}]", name)
    if isinstance(failures[0], GuardOnDataDependentSymNode):
        where = RecordSourceLines.line_of(failures[0])
        raise UnsupportedError(f"Python code at {where} depends on the value of a tensor") from failures[0]
    raise CompileError(f"torch.export could not capture the program: {message}") from failures[0]


def load_exported(path: Path) -> Any:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.export.load(file)
    except Exception as error:
        raise CompileError(f"{path} is not a program saved by torch.export.save: {error}") from error


def capture_exported(exported: Any) -> Captured:
    graph_signature, nodes = exported.graph_signature, {node.name: node for node in exported.graph.nodes}

    def example(argument: Any) -> Any:
        return argument.value if hasattr(argument, "value") else nodes[argument.name].meta["val"]

    inputs = [example(spec.arg) for spec in graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    outputs = [example(spec.arg) for spec in graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    args, kwargs = pytree.tree_unflatten(inputs, exported.call_spec.in_spec)
    known = exported.module_call_graph[0].signature.forward_arg_names or []
    positional = [known[i] if i < len(known) else f"arg{i}" for i in range(len(args))]
    arguments = dict(zip(positional, args, strict=True), **kwargs)
    trees = {name: structure.describe(value) for name, value in arguments.items()}
    names = [leaf for name, tree in trees.items() for leaf in tree.leaf_names(name)]

    program = decompose(exported)
    sizes = SizeTable(program, names, None)

    def locals_of(leaves: Sequence[Any]) -> dict[str, Any]:
        stream = iter(leaves)
        given = {name: tree.unflatten(stream) for name, tree in trees.items()}
        return {"args": [given[name] for name in positional], **given}

    results = structure.describe(pytree.tree_unflatten(outputs, exported.call_spec.out_spec))
    guards = sizes.guards(exported, locals_of)
    signature = Signature(tuple(positional), trees, (), results, guards=guards, framework="torch")
    return import_program(program, signature, sizes)
