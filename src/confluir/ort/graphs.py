"""Reads an `OrtGraph` into ONNX's own messages, which ONNX Runtime has no call for."""

import ctypes
from collections.abc import Iterator
from ctypes import byref
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from confluir.errors import Error, UnsupportedError
from confluir.ort import tensors
from confluir.ort.capi import Api, decode

_TENSOR, _SEQUENCE = 1, 2  # ONNXType
_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS, _GRAPH, _TENSOR_ATTRIBUTE = range(1, 9)  # OrtOpAttrType


@dataclass(frozen=True)
class Value:
    handle: int
    info: ValueInfoProto
    is_constant: bool

    @property
    def element_type(self) -> int:
        """UNDEFINED for anything but a tensor."""
        return self.info.type.tensor_type.elem_type

    @property
    def kind(self) -> str:
        if self.element_type:
            return f"a tensor of {TensorProto.DataType.Name(self.element_type).lower()}"
        return "a sequence" if self.info.type.HasField("sequence_type") else "not a tensor"

    @property
    def is_static(self) -> bool:
        tensor = self.info.type.tensor_type
        return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)


@dataclass
class Node:
    handle: int
    proto: NodeProto
    reads: list[str]  # its inputs, and what its subgraphs take from outside
    provider: str  # the one that has it already, if any
    subgraphs: list["Graph"] = field(default_factory=list)
    unreadable: str | None = None  # why `proto` is incomplete

    @property
    def name(self) -> str:
        return self.proto.name

    def inner_nodes(self) -> Iterator[tuple["Graph", "Node"]]:
        """Those of its subgraphs, at any depth."""
        for graph in self.subgraphs:
            for node in graph.nodes:
                yield graph, node
                yield from node.inner_nodes()


class Graph:
    """Its handles are valid only until the callback that was given the graph returns."""

    def __init__(self, api: Api, handle: int, taken: set[str] | None = None) -> None:
        self._api, self._handle = api, handle
        self._taken = set() if taken is None else taken  # node names, which ONNX allows to be empty or to repeat
        self.name = api.text(api.Graph_GetName, handle)
        self._parent = api.get(api.Graph_GetParentNode, handle)
        self.is_nested = bool(self._parent)
        self.values: dict[str, Value] = {}
        self.inputs = self._values("Graph", "Inputs", handle)
        self.outputs = self._values("Graph", "Outputs", handle)
        self.nodes = [self._node(node) for node in api.handles("Graph", "Nodes", handle)]

    @cached_property
    def opsets(self) -> dict[str, int]:
        api = self._api
        count = api.get(api.Graph_GetNumOperatorSets, self._handle)
        domains, versions = (ctypes.c_char_p * count)(), (ctypes.c_int64 * count)()
        api.check(api.Graph_GetOperatorSets(self._handle, domains, versions, count))
        return dict(zip(map(decode, domains), versions, strict=True))

    def parent(self) -> Node:
        """The node that a nested graph is a branch or the body of."""
        return self._node(self._parent)

    def title(self, node: Node) -> str:
        """What a report calls the node."""
        return f"{self.name}: {node.name}" if self.is_nested else node.name

    def borrow(self, name: str) -> np.ndarray:
        return tensors.borrow(self._api, self._constant(name))

    def copy(self, name: str) -> TensorProto:
        return tensors.to_proto(self._api, self._constant(name), name)

    def _constant(self, name: str) -> int:
        return self._api.get(self._api.ValueInfo_GetInitializerValue, self.values[name].handle)

    def _values(self, owner: str, plural: str, handle: int) -> list[str]:
        api, names = self._api, []
        for value in api.handles(owner, plural, handle):
            names.append(name := api.text(api.GetValueInfoName, value) if value else "")
            if name and name not in self.values:
                info = ValueInfoProto(name=name, type=_type(api, api.get(api.GetValueInfoTypeInfo, value)))
                self.values[name] = Value(value, info, bool(api.get(api.ValueInfo_IsConstantInitializer, value)))
        return names

    def _node(self, handle: int) -> Node:
        api = self._api
        op_type = api.text(api.Node_GetOperatorType, handle)
        name = api.text(api.Node_GetName, handle) or f"{op_type}_{api.get(api.Node_GetId, handle)}"
        while name in self._taken:
            name += f"_{len(self._taken)}"
        self._taken.add(name)
        inputs, outputs = self._values("Node", "Inputs", handle), self._values("Node", "Outputs", handle)
        domain = api.text(api.Node_GetDomain, handle)
        proto = NodeProto(name=name, op_type=op_type, domain=domain, input=inputs, output=outputs)
        reads = [name for name in inputs + self._values("Node", "ImplicitInputs", handle) if name]
        node = Node(handle, proto, reads, api.text(api.Node_GetEpName, handle))
        try:
            attributes = (_attribute(api, item) for item in api.handles("Node", "Attributes", handle))
            proto.attribute.extend(item for item in attributes if item is not None)
            self._add_subgraphs(node)
        except Error as error:
            node.unreadable = str(error)
        return node

    def _add_subgraphs(self, node: Node) -> None:
        api = self._api
        if count := api.get(api.Node_GetNumSubgraphs, node.handle):
            handles, names = (ctypes.c_size_t * count)(), (ctypes.c_char_p * count)()
            api.check(api.Node_GetSubgraphs(node.handle, handles, count, names))
            for handle, name in zip(handles, names, strict=True):
                graph = Graph(api, handle, self._taken)
                node.subgraphs.append(graph)
                node.proto.attribute.add(name=decode(name), type=AttributeProto.GRAPH, g=graph._as_subgraph())

    def _as_subgraph(self) -> GraphProto:
        for node in self.nodes:
            if node.provider or node.unreadable:
                raise UnsupportedError(node.unreadable or f"its subgraph {self.name!r} is split between providers")
        api = self._api
        constants = self._values("Graph", "Initializers", self._handle)
        own = [name for name in constants if not api.get(api.ValueInfo_IsFromOuterScope, self.values[name].handle)]
        return GraphProto(
            name=self.name,
            node=[node.proto for node in self.nodes],
            input=[self.values[name].info for name in self.inputs],
            output=[self.values[name].info for name in self.outputs],
            initializer=map(self.copy, own),
        )


def value_names(api: Api, node: int, plural: str) -> list[str]:
    return [api.text(api.GetValueInfoName, value) if value else "" for value in api.handles("Node", plural, node)]


def _type(api: Api, handle: int) -> TypeProto:
    """Empty for a kind of value that is neither a tensor nor a sequence."""
    kind = handle and api.get(api.GetOnnxTypeFromTypeInfo, handle)
    if kind == _SEQUENCE:
        element = api.get(api.GetSequenceElementType, api.get(api.CastTypeInfoToSequenceTypeInfo, handle))
        result = onnx.helper.make_sequence_type_proto(_type(api, element))
        api.ReleaseTypeInfo(element)
        return result
    if kind != _TENSOR:
        return TypeProto()
    info = api.get(api.CastTypeInfoToTensorInfo, handle)
    element_type = tensors.onnx_type(api.get(api.GetTensorElementType, info))
    if not (api.TensorTypeAndShape_HasShape(info) or 0) & 0xFF:  # a C bool fills one byte of its register
        return onnx.helper.make_tensor_type_proto(element_type, None)
    sizes = (ctypes.c_int64 * api.get(api.GetDimensionsCount, info))()
    api.check(api.GetDimensions(info, sizes, len(sizes)))
    names = (ctypes.c_char_p * len(sizes))()
    api.check(api.GetSymbolicDimensions(info, names, len(sizes)))
    shape = [size if size >= 0 else decode(name) or None for size, name in zip(sizes, names, strict=True)]
    return onnx.helper.make_tensor_type_proto(element_type, shape)


def _attribute(api: Api, handle: int) -> AttributeProto | None:
    """None for a graph, which has to be asked of the node."""
    name, kind = api.text(api.OpAttr_GetName, handle), api.get(api.OpAttr_GetType, handle)
    if kind == _GRAPH:
        return None
    if kind == _TENSOR_ATTRIBUTE:
        value = api.get(api.OpAttr_GetTensorAttributeAsOrtValue, handle)
        try:
            return AttributeProto(name=name, type=AttributeProto.TENSOR, t=tensors.to_proto(api, value, name))
        finally:
            api.ReleaseValue(value)

    size = ctypes.c_size_t()
    if status := api.ReadOpAttr(handle, kind, None, 0, byref(size)):  # it fails, and tells the size
        api.ReleaseStatus(status)
    buffer = ctypes.create_string_buffer(size.value)
    api.check(api.ReadOpAttr(handle, kind, buffer, size.value, byref(size)))
    data = buffer.raw
    if kind == _STRING:
        return AttributeProto(name=name, type=AttributeProto.STRING, s=data)
    if kind == _STRINGS:
        return AttributeProto(name=name, type=AttributeProto.STRINGS, strings=data.split(b"\0")[:-1])
    numbers = np.frombuffer(data, np.int64 if kind in (_INT, _INTS) else np.float32).tolist()
    if kind == _INT:
        return AttributeProto(name=name, type=AttributeProto.INT, i=numbers[0])
    if kind == _FLOAT:
        return AttributeProto(name=name, type=AttributeProto.FLOAT, f=numbers[0])
    if kind == _INTS:
        return AttributeProto(name=name, type=AttributeProto.INTS, ints=numbers)
    return AttributeProto(name=name, type=AttributeProto.FLOATS, floats=numbers)
