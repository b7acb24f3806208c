"""A group of nodes as a model of its own."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto

from confluir.ort.graphs import Graph, Node
from confluir.ort.tensors import PLAIN_TYPES

_MOST_ELEMENTS_TO_COPY = 1024
_ANY_SIZE = 64


class GraphRegion:
    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        self.graph, self.nodes = graph, nodes
        own = {node.handle for node in nodes}
        made = dict.fromkeys(name for node in nodes for name in node.proto.output if name)
        wanted = {*graph.outputs, *(name for node in graph.nodes if node.handle not in own for name in node.reads)}
        read = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
        self.inputs = [name for name in read if not graph.values[name].is_constant]
        self.outputs = [name for name in made if name in wanted]
        constants = [name for name in read if graph.values[name].is_constant]
        self.weights = [name for name in constants if self._is_weight(name)]  # these stay in ONNX Runtime's memory
        self._literals = [name for name in constants if not self._is_weight(name)]

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether ONNX Runtime itself refuses all shapes but one. Between nodes, a declared shape is only a hint."""
        graph = self.graph
        return not graph.is_nested and all(
            name in graph.inputs and graph.values[name].is_static for name in self.inputs
        )

    def nodes_with_foreign_values(self) -> dict[str, str]:
        """The nodes that would have to trade a value with ONNX Runtime that is not a plain tensor, and why."""
        odd = {name for name in self.inputs + self.outputs if self.graph.values[name].element_type not in PLAIN_TYPES}
        return {
            node.name: f"{name!r} is {self.graph.values[name].kind}, which cannot pass between providers"
            for node in self.nodes
            for name in (*node.reads, *node.proto.output)
            if name in odd
        }

    def made_up_inputs(self) -> list[np.ndarray]:
        """Ones, which make sense as most axes, pads, steps and scales. There are none if a rank is unknown."""
        types = [self.graph.values[name].info.type.tensor_type for name in self.inputs]
        if not all(item.HasField("shape") for item in types):
            return []
        shapes = [[dim.dim_value if dim.HasField("dim_value") else _ANY_SIZE for dim in t.shape.dim] for t in types]
        ones = [np.ones((), PLAIN_TYPES[item.elem_type]) for item in types]
        return list(map(np.broadcast_to, ones, shapes))

    def model(self) -> ModelProto:
        graph = self.graph
        body = GraphProto(
            name=graph.name,
            node=[node.proto for node in self.nodes],
            input=[graph.values[name].info for name in self.inputs],
            output=[self._without_shape(name) for name in self.outputs],
            initializer=map(graph.copy, self._literals),
        )
        opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in graph.opsets.items()]
        return ModelProto(ir_version=onnx.IR_VERSION, opset_import=opsets, graph=body)

    def _without_shape(self, name: str) -> ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, self.graph.values[name].element_type, None)

    def _is_weight(self, name: str) -> bool:
        value = self.graph.values[name]
        count = math.prod(dim.dim_value for dim in value.info.type.tensor_type.shape.dim)
        return value.element_type in PLAIN_TYPES and count > _MOST_ELEMENTS_TO_COPY
