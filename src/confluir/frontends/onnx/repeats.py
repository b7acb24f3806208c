"""Finds nodes that compute what an earlier one has. A traced model builds its mask anew in every layer."""

from collections.abc import Hashable, Mapping
from typing import Any

import onnx

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_MOST_ATTRIBUTE_BYTES = 1024


def identity(node: onnx.NodeProto, values: Mapping[str, Any]) -> Hashable:
    """Equal for two nodes of one graph only if their results are. `values` has to keep its items alive."""
    is_opaque = node.domain or node.op_type.startswith(_RANDOM)
    if is_opaque or any(a.HasField("g") or a.ByteSize() > _MOST_ATTRIBUTE_BYTES for a in node.attribute):
        return object()
    inputs = tuple(id(values[name]) if name else None for name in node.input)
    return node.op_type, inputs, tuple(a.SerializeToString() for a in node.attribute), tuple(map(bool, node.output))
