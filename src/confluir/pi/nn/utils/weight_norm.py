"""Keeps a weight as a length, `<name>_g`, and a direction, `<name>_v`."""

from dataclasses import dataclass
from typing import Any

from confluir.pi.core.errors import require
from confluir.pi.core.recording import computing_at_once
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.module import Module
from confluir.pi.nn.parameter import Parameter


@dataclass(frozen=True)
class _Recompute:
    """A hook that runs before each call."""

    name: str
    dim: int | None

    def length(self, weight: Tensor) -> Tensor:
        if self.dim in (None, -1):  # PyTorch reads -1 as "no dimension" here
            return weight.norm()
        return weight.unsqueeze(-1).norm(2, [d for d in range(weight.ndim + 1) if d != weight._axis(self.dim)], True)[
            ..., 0
        ]

    def weight(self, module: Module) -> Tensor:
        length, direction = getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v")
        return direction * (length / self.length(direction))

    def __call__(self, module: Module, _: Any) -> None:
        setattr(module, self.name, self.weight(module))


@computing_at_once()
def weight_norm(module: Any, name: str = "weight", dim: int | None = 0) -> Any:
    hook, weight = _Recompute(name, dim), module.get_parameter(name)
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(hook.length(weight)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    hook(module, ())
    module.register_forward_pre_hook(hook)
    return module


@computing_at_once()
def remove_weight_norm(module: Any, name: str = "weight") -> Any:
    entries = [
        entry for entry in module._forward_pre_hooks if isinstance(entry[0], _Recompute) and entry[0].name == name
    ]
    require(entries, f"{name!r} has no weight norm to remove")
    weight = entries[0][0].weight(module)
    module._forward_pre_hooks.remove(entries[0])
    for attribute in (name, f"{name}_g", f"{name}_v"):
        delattr(module, attribute)
    module.register_parameter(name, Parameter(weight))
    return module
