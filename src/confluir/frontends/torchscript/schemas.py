"""PyTorch's operators by the names that the dialect gives them."""

from functools import cache
from typing import Any

import torch

# Their schemas do not say that they update the running statistics when training.
NORMS = ("aten.batch_norm", "aten.native_batch_norm", "aten.instance_norm", "aten._batch_norm_impl_index")
STATISTICS, TRAINING = slice(3, 5), 5


@cache
def find_operator(name: str) -> Any:
    """None for what only TorchScript's interpreter knows, such as `prim.TupleConstruct`."""
    namespace, _, rest = name.partition(".")
    base, _, overload = rest.partition(".")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    except (AttributeError, RuntimeError):
        return None
    return found if isinstance(found, torch._ops.OpOverload) else None


@cache
def written_arguments(name: str) -> tuple[int, ...]:
    """The positions of the tensors and containers that the op changes."""
    if name == "overwrite.tensor.contents":
        return (1,)
    if name == "prim.SetAttr":
        return (0,)
    arguments = operator._schema.arguments if (operator := find_operator(name)) else []
    return tuple(at for at, argument in enumerate(arguments) if argument.alias_info and argument.alias_info.is_write)
