"""The classes of a module and its submodules, and TorchScript's types in the torch dialect."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch_mlir import ir

from confluir.errors import UnsupportedError
from confluir.ir.types import torch_type

_PLAIN_TYPES = {
    "TensorType": "tensor",
    "IntType": "int",
    "SymIntType": "int",
    "FloatType": "float",
    "BoolType": "bool",
    "StringType": "str",
    "NumberType": "number",
    "NoneType": "none",
    "DeviceObjType": "Device",
    "GeneratorType": "Generator",
}
_COMPOSITE_TYPES = {"ListType": "list", "TupleType": "tuple", "DictType": "dict", "OptionalType": "optional"}


@dataclass
class ModuleClass:
    """With the members that the imported code uses."""

    name: str
    instance: Any
    attributes: dict[str, Any] = field(default_factory=dict)  # with its type, or None if it is never read
    methods: list[str] = field(default_factory=list)


class Classes:
    def __init__(self, root: Any) -> None:
        self._classes: dict[str, list[ModuleClass]] = {}
        pending = [] if root is None else [root]
        for instance in pending:
            pending += [child for _, child in torch._C.ModuleDict(instance).items()]
            if not self.is_module(instance._type()):
                # Modules that were loaded from different files may have different classes of one name.
                namesakes = self._classes.setdefault(name := instance._type().qualified_name(), [])
                namesakes.append(ModuleClass(f"{name}#{len(namesakes)}" if namesakes else name, instance))

    def all(self) -> list[ModuleClass]:
        return [class_ for namesakes in self._classes.values() for class_ in namesakes]

    def is_module(self, type_: Any) -> bool:
        return self._class(type_) is not None

    def type(self, type_: Any) -> ir.Type:
        return torch_type(self._spelled(type_))

    def of(self, type_: Any) -> ModuleClass:
        if (class_ := self._class(type_)) is None:
            raise UnsupportedError(f"{type_} is not the class of a submodule")
        return class_

    def attribute(self, owner: Any, name: str, read_as: Any = None) -> None:
        attributes = self.of(owner).attributes
        attributes[name] = read_as or attributes.get(name)

    def _spelled(self, type_: Any) -> str:
        if type_.kind() in _COMPOSITE_TYPES:
            parts = type_.containedTypes()
            return f"{_COMPOSITE_TYPES[type_.kind()]}<{', '.join(map(self._spelled, parts))}>"
        if (class_ := self._class(type_)) is not None:
            return f"nn.Module<{ir.StringAttr.get(class_.name)}>"
        return _PLAIN_TYPES.get(type_.kind(), "any")

    def _class(self, type_: Any) -> ModuleClass | None:
        namesakes = self._classes.get(type_.qualified_name(), []) if type_.kind() == "ClassType" else []
        return next((class_ for class_ in namesakes if class_.instance._type() == type_), None)
