"""Builds the torch dialect's module from a functional FX graph, with the weights as arguments.

Upstream's importer copies every weight through Python lists, and fails on non-persistent buffers.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch_mlir import ir

from confluir import dtypes
from confluir.errors import InputError, UnsupportedError
from confluir.frontends.captured import Captured
from confluir.frontends.torch import numbers
from confluir.frontends.torch.decompositions import name_of
from confluir.frontends.torch.sizes import SizeTable
from confluir.frontends.torch.source_lines import frames_of
from confluir.frontends.torch.structure import to_numpy
from confluir.ir import locations, schemas
from confluir.ir.builder import Builder
from confluir.ir.tensor import Number, Tensor, as_tensor, result_type
from confluir.ir.types import torch_tensor_type, torch_type
from confluir.lowering.unit import Unit
from confluir.lowering.unsupported import Refusal, refuse
from confluir.runtime.signature import Signature, Spec

_LARGEST_LITERAL = 16
_MEMORY_FORMATS = [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d]
_ATEN = torch.ops.aten


def stored_tensor(program: Any, spec: Any) -> Any:
    return program.state_dict[spec.target] if spec.target in program.state_dict else program.constants[spec.target]


def import_program(program: Any, signature: Signature, sizes: SizeTable, weight_prefix: str = "") -> Captured:
    graph_signature = program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes}
    outputs = list(zip(graph_signature.output_specs, program.graph.output_node().args[0], strict=True))
    updates = [
        (spec.target, node) for spec, node in outputs if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN)
    ]
    results = [
        node for spec, node in outputs if spec.kind is OutputKind.USER_OUTPUT and isinstance(node, torch.fx.Node)
    ]
    live = _live_nodes(program.graph, [node for _, node in updates] + results)

    state, weights, literals, aliases = _sort_stored_tensors(program, {target for target, _ in updates}, live)
    stored = {**state, **weights}
    specs = [_input_spec(node, name, sizes) for node, name in zip(sizes.inputs, sizes.names, strict=True)]
    specs += [_stored_spec(name.removeprefix(weight_prefix), tensor) for name, tensor in stored.values()]
    arguments = [*sizes.inputs, *(nodes[name] for name in stored)]
    with Builder(specs) as builder:
        importer = _Importer(builder, sizes, dict(zip(arguments, builder.arguments, strict=True)))
        importer.values.update({nodes[name]: importer.values[nodes[first]] for name, first in aliases.items()})
        for name, tensor in literals.items():
            with locations.from_frames(frames_of(next(iter(nodes[name].users)))):
                importer.values[nodes[name]] = builder.literal(to_numpy(tensor))
        for node in program.graph.nodes:
            if node in live and node.op == "call_function":
                importer.add(node)
        if importer.refusals:
            raise refuse(importer.refusals, "the torch dialect")
        returned = [importer.values[node] for node in [node for _, node in updates] + results]
        tensors = [numbers.to_tensor(value) for value in returned]
        module = builder.finish(tensors)

    targets = [node.name for node in sizes.inputs] + [name for name, _ in state.values()]
    inputs, kept = len(sizes.inputs), len(sizes.inputs) + len(state)
    signature = replace(
        signature,
        inputs=tuple(specs[:inputs]),
        state=tuple(specs[inputs:kept]),
        updates=tuple(targets.index(target) for target, _ in updates),
        numbers=tuple(position for position, value in enumerate(returned) if not isinstance(value, Tensor)),
        unsigned_results=tuple(position for position, value in enumerate(tensors) if value.dtype.kind == "uint"),
    )
    unit = Unit(module, signature, tuple(specs[kept:])).with_module(module, tuple(builder.guards.values()))
    arrays = [to_numpy(tensor) for _, tensor in stored.values()]
    examples = {sizes.symbol(label): size for label, size in sizes.examples.items()}
    return Captured(unit, tuple(arrays[len(state) :]), tuple(arrays[: len(state)]), examples)


def _live_nodes(graph: Any, results: list[Any]) -> set[Any]:
    live = set(results)
    for node in reversed(graph.nodes):
        if node in live or node.target is _ATEN._assert_scalar.default:
            live.update([node, *node.all_input_nodes])
    return live


def _sort_stored_tensors(program: Any, updated: set[str], live: set[Any]) -> tuple[dict[str, Any], ...]:
    """By placeholder: state and weights with their names, small constants, and weights that are tied to another."""
    used = {node.name for node in live}
    state, weights, literals, aliases = {}, {}, {}, {}
    seen: dict[tuple[Any, ...], str] = {}
    for spec in program.graph_signature.input_specs:
        name = spec.arg.name
        if spec.kind in (InputKind.USER_INPUT, InputKind.TOKEN) or (name not in used and spec.target not in updated):
            continue
        tensor = stored_tensor(program, spec)
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            raise UnsupportedError(f"{spec.target} is not a dense tensor")
        if not tensor.is_cpu:
            raise InputError(f"weight {spec.target!r}: expected device cpu, got {tensor.device}")
        identity = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if spec.target in updated:
            state[name] = spec.target, tensor
        elif spec.kind is InputKind.CONSTANT_TENSOR and tensor.numel() <= _LARGEST_LITERAL:
            literals[name] = tensor
        elif seen.setdefault(identity, name) != name:
            aliases[name] = seen[identity]
        else:
            weights[name] = spec.target, tensor
    return state, weights, literals, aliases


def _dtype(dtype: torch.dtype) -> dtypes.DType:
    return dtypes.lookup(str(dtype).removeprefix("torch."))


def _input_spec(node: Any, name: str, sizes: SizeTable) -> Spec:
    value = node.meta["val"]
    if isinstance(value, torch.Tensor):
        return Spec(name, _dtype(value.dtype), tuple(map(sizes.convert, value.shape)))
    return Spec(name, dtypes.int64, (), sizes.convert(value))


def _stored_spec(name: str, tensor: torch.Tensor) -> Spec:
    return Spec(name, _dtype(tensor.dtype), tuple(tensor.shape))


class _Importer:
    def __init__(self, builder: Builder, sizes: SizeTable, values: dict[Any, Any]) -> None:
        self._builder, self._sizes, self.values = builder, sizes, values
        self.refusals: list[Refusal] = []

    def add(self, node: Any) -> None:
        if any(source.op != "get_attr" and source not in self.values for source in node.all_input_nodes):
            return  # it follows an op that was refused
        with locations.from_frames(frames_of(node)) as location:
            try:
                self.values[node] = self._convert(node)
            except UnsupportedError as error:
                self.refusals.append(Refusal(name_of(node.target), locations.describe(location), str(error)))

    def _convert(self, node: Any) -> Any:
        target = node.target
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise UnsupportedError("higher-order ops are not supported")
        args = [self._argument(argument) for argument in node.args]
        if target is operator.getitem:
            return args[0][args[1]]
        if target is _ATEN.sym_size.int:
            return args[0].shape[args[1]]
        if target is _ATEN.sym_numel.default:
            return args[0].numel
        if target is _ATEN._assert_scalar.default:
            if isinstance(args[0], numbers.Condition):
                self._builder.require(args[0].formula, args[1])
            return None
        if target in (_ATEN.item.default, _ATEN._local_scalar_dense.default):
            return Number(args[0].reshape([]).to([dtypes.bool_, dtypes.int64, dtypes.float64][args[0].dtype.category]))
        if isinstance(target, torch._ops.OpOverload):
            return self._operator(node, args)
        if (result := numbers.evaluate(target, args)) is NotImplemented:
            raise UnsupportedError("this function of sizes is not supported")
        return result

    def _operator(self, node: Any, args: list[Any]) -> Any:
        name, schema, example = name_of(node.target), node.target._schema, node.meta.get("val")
        named = {key: self._argument(value) for key, value in node.kwargs.items()}
        if "layout" in [argument.name for argument in schema.arguments] and isinstance(example, torch.Tensor):
            named["dtype"] = _dtype(example.dtype)  # rules cannot know what torch's default dtype is
        operands = args + [named.get(item.name, item.default_value) for item in schema.arguments[len(args) :]]
        operands = [Number(numbers.to_tensor(x)) if isinstance(x, numbers.Condition) else x for x in operands]
        kinds = [str(argument.type) for argument in schema.arguments]
        if name.startswith("aten.as_strided"):
            _require_dense(node.args[0].meta["val"])

        # A trace passes Python numbers for tensors; the dialect has Scalar overloads for that.
        boxed = [i for i, kind in enumerate(kinds) if kind == "Tensor" and not isinstance(operands[i], Tensor)]
        if boxed == [1] and schemas.in_dialect(variant := name.replace(".Tensor", ".Scalar")) and variant != name:
            name, kinds[1] = variant, "number"
        elif boxed:
            dtype = result_type(*(x for x, kind in zip(operands, kinds, strict=True) if kind == "Tensor"))
            operands = [as_tensor(x, dtype) if i in boxed else x for i, x in enumerate(operands)]

        examples = list(example) if isinstance(example, tuple | list) else [example]
        if not all(isinstance(item, torch.Tensor | None) for item in examples):
            raise UnsupportedError("it returns something other than tensors")
        types = [self._type(item) for item in examples]
        if schemas.in_dialect(name) and [str(result.type) for result in schema.returns] == ["List[Tensor]"]:
            packed = self._builder.emit(name, operands, kinds, [torch_type("list<vtensor>")]).result
            op = ir.Operation.create("torch.prim.ListUnpack", types, [packed])
        else:
            op = self._builder.emit(name, operands, kinds, types)
        results = [self._result(value, item) for value, item in zip(op.results, examples, strict=True)]
        return results if isinstance(example, tuple | list) else results[0]

    def _type(self, example: torch.Tensor | None) -> ir.Type:
        if example is None:
            return torch_tensor_type([0], dtypes.float32)
        # int() would make a dynamic size static.
        sizes = [size.node.expr if isinstance(size, torch.SymInt) else size for size in example.shape]
        static = [int(size) if isinstance(size, int) or size.is_Integer else None for size in sizes]
        return torch_tensor_type(static, _dtype(example.dtype))

    def _result(self, value: ir.Value, example: torch.Tensor | None) -> Tensor:
        try:
            shape = [0] if example is None else [self._sizes.convert(size) for size in example.shape]
        except KeyError:
            return self._builder.adopt(value)
        tensor = Tensor(value, shape, dtypes.float32 if example is None else _dtype(example.dtype))
        return tensor if torch_tensor_type(tensor.shape, tensor.dtype) == value.type else self._builder.adopt(value)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            return self.values[argument]
        if isinstance(argument, tuple | list):
            return [self._argument(item) for item in argument]
        if isinstance(argument, torch.dtype):
            return _dtype(argument)
        if isinstance(argument, torch.memory_format):
            return _MEMORY_FORMATS.index(argument)
        if isinstance(argument, torch.layout | torch.device):
            if argument != torch.strided and getattr(argument, "type", None) != "cpu":
                raise UnsupportedError(f"only dense tensors on the cpu are supported, not {argument}")
            return 0 if argument == torch.strided else "cpu"
        return argument


def _require_dense(example: torch.Tensor) -> None:
    if not example.is_contiguous() or example.storage_offset() != 0:
        raise UnsupportedError("its input is a view, whose strides are not kept")
