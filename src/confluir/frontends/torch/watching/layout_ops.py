"""What each of torch's ops makes of the layout of its operands."""

import operator
from itertools import accumulate
from typing import Any

import torch
from torch.fx import GraphModule

from confluir.frontends.torch.watching.memory import name_of_function
from confluir.runtime.assumptions import Aspect

_RESHAPES = ("reshape", "reshape_as", "flatten", "ravel")
BY_ADDRESS = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "_reshape_alias")
BY_ADDRESS_FROM_START = ("resize", "resize_", "resize_as", "resize_as_")
ASKS_FOR_NUMBERS = {"stride": "strides", "sym_stride": "strides", "dim_order": "strides"}
ASKS_FOR_NUMBERS |= {"storage_offset": "offset", "sym_storage_offset": "offset"}
ASKS_FOR_LAYOUT = (*ASKS_FOR_NUMBERS, "is_contiguous", "sym_is_contiguous")
ASKS_FOR_FLAG: dict[Any, Aspect] = {
    **{vars(torch._C.TensorBase)[name].__get__: "requires_grad" for name in ("requires_grad", "is_leaf")},
    **dict.fromkeys((torch.is_conj, torch.Tensor.is_conj), "is_conj"),
    **dict.fromkeys((torch.is_neg, torch.Tensor.is_neg), "is_neg"),
}
ASKS_FOR_STORAGE = ("is_set_to", "_is_view", "storage", "untyped_storage")
GET_BASE = vars(torch._C.TensorBase)["_base"].__get__
# Most ops lay out their results like their operands, but these do not.
ROW_MAJOR = {"linear", "matmul", "mm", "bmm", "addmm", "embedding", "layer_norm", "softmax", "log_softmax", "repeat"}
ROW_MAJOR |= {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}


def may_depend_on_layout(module: GraphModule) -> bool:
    """False for most graphs, which neither update a tensor nor use its strides."""
    targets = [node.target for node in module.graph.nodes]
    updates = any(isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable for target in targets)
    return updates or addresses_memory(module) or any(name_of_function(x) in ASKS_FOR_NUMBERS for x in targets)


def copies_by_layout(name: str, source: torch.Tensor, result: torch.Tensor, memory_format: Any) -> bool:
    """Whether it is up to the strides of `source` if the result is a view of it."""
    if name in ("contiguous", "ravel"):
        return True
    if name in _RESHAPES:
        return not _boundaries(source) <= _boundaries(result)  # splitting dimensions never copies
    is_conversion = name in ("to", "type", "cpu", "float", "double", "half", "bfloat16", "long", "int")
    return is_conversion and memory_format not in (None, torch.preserve_format) and source.dtype is result.dtype


def _boundaries(tensor: torch.Tensor) -> set[Any]:
    sizes = [size.node.expr if isinstance(size, torch.SymInt) else size for size in tensor.shape]
    return set(accumulate(sizes, operator.mul, initial=1))


def addresses_memory(body: Any) -> bool:
    return not ops_in(body).isdisjoint(BY_ADDRESS)


def ops_in(body: Any) -> set[str]:
    """No mode sees into the body of `torch.cond` or of a loop."""
    if not isinstance(body, GraphModule):
        return set()
    bodies = [module for module in body.modules() if isinstance(module, GraphModule)]
    targets = [node.target for module in bodies for node in module.graph.nodes]
    return {target if isinstance(target, str) else name_of_function(target) for target in targets}
