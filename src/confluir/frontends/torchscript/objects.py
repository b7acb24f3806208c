"""Imports a module's object graph: its classes, their methods, and each instance with its slots.

Only what the entry method can reach is imported.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch_mlir import ir

from confluir.errors import UnsupportedError
from confluir.frontends.torchscript import graphs
from confluir.frontends.torchscript.functions import FunctionImporter
from confluir.frontends.torchscript.literals import is_literal, literal
from confluir.ir.context import create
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


@dataclass(frozen=True)
class ObjectGraph:
    """The IR holds no large data: `slots` has each attribute by its path, and `constants` those of the code."""

    module: ir.Module
    slots: dict[str, Any]
    constants: list[Any]


@dataclass
class _Class:
    name: str
    instance: Any
    attributes: dict[str, Any] = field(default_factory=dict)  # with its type, or None if it is never read
    methods: list[str] = field(default_factory=list)


def import_script(script: Any) -> ObjectGraph:
    """`script` is a ScriptFunction or a ScriptMethod."""
    owner = getattr(script, "owner", None)
    importer = ObjectImporter(owner)
    if owner is None:
        importer.add_function(script.name, script.graph, public=True)
    else:
        importer.method(owner._type(), script.name)
        with ir.InsertionPoint(importer.module.body):
            importer.add_objects(owner, script.name)
    return ObjectGraph(importer.module, importer.slots, importer.constants)


class ObjectImporter:
    def __init__(self, root: Any) -> None:
        self.module = ir.Module.create()
        self.slots: dict[str, Any] = {}
        self.constants: list[Any] = []
        self._classes: dict[str, list[_Class]] = {}
        self._opaque: set[tuple[str, str]] = set()  # the attributes with a value that the dialect cannot write
        pending = [] if root is None else [root]
        for instance in pending:
            pending += [child for _, child in torch._C.ModuleDict(instance).items()]
            if not self.is_module(instance._type()):
                # Modules that were loaded from different files may have different classes of one name.
                namesakes = self._classes.setdefault(name := instance._type().qualified_name(), [])
                namesakes.append(_Class(f"{name}#{len(namesakes)}" if namesakes else name, instance))

    def is_module(self, type_: Any) -> bool:
        return self._class(type_) is not None

    def type(self, type_: Any) -> ir.Type:
        return torch_type(self._spelled(type_))

    def attribute(self, owner: Any, name: str, read_as: Any = None) -> None:
        attributes = self._module_class(owner).attributes
        attributes[name] = read_as or attributes.get(name)

    def method(self, owner: Any, name: str) -> str:
        """The symbol of its function."""
        class_ = self._module_class(owner)
        if name not in class_.methods:
            class_.methods.append(name)
            self.add_function(f"{class_.name}.{name}", class_.instance._get_method(name).graph, public=False)
        return f"{class_.name}.{name}"

    def add_function(self, name: str, graph: Any, *, public: bool) -> None:
        with ir.InsertionPoint(self.module.body):
            FunctionImporter(self).add(name, graphs.prepared(graph, self.is_module), public=public)

    def add_objects(self, root: Any, entry: str) -> None:
        first = self._instance(root, "").owner
        for class_ in (class_ for namesakes in self._classes.values() for class_ in namesakes):
            name = ir.StringAttr.get(class_.name)
            op = ir.Operation.create("torch.class_type", attributes={"sym_name": name}, regions=1)
            op.move_before(first)
            with ir.InsertionPoint(op.regions[0].blocks.append()):
                self._members(class_, entry if class_.instance is root else None)

    def _members(self, class_: _Class, entry: str | None) -> None:
        private = {"isPrivate": ir.UnitAttr.get()}
        for name, type_ in class_.attributes.items():
            declared = torch_type("any") if (class_.name, name) in self._opaque else self.type(type_)
            attributes = {"name": ir.StringAttr.get(name), "type": ir.TypeAttr.get(declared), **private}
            ir.Operation.create("torch.attr", attributes=attributes)
        for name in class_.methods:
            function = ir.FlatSymbolRefAttr.get(f"{class_.name}.{name}")
            attributes = {"name": ir.StringAttr.get(name), "function": function, **({} if name == entry else private)}
            ir.Operation.create("torch.method", attributes=attributes)
        create("torch.class_type_terminator")

    def _instance(self, instance: Any, prefix: str) -> ir.Value:
        class_ = self._module_class(instance._type())
        values = {name: self._slot(instance, name, prefix + name) for name in class_.attributes}
        op = ir.Operation.create("torch.nn_module", [self.type(instance._type())], regions=1)
        with ir.InsertionPoint(op.regions[0].blocks.append()):
            for name, value in values.items():
                ir.Operation.create("torch.slot", [], [value], {"name": ir.StringAttr.get(name)})
            create("torch.nn_module_terminator")
        return op.result

    def _slot(self, instance: Any, name: str, path: str) -> ir.Value:
        class_ = self._module_class(instance._type())
        type_ = class_.attributes[name]
        try:
            value = self.slots[path] = instance.getattr(name)
        except RuntimeError as error:
            raise UnsupportedError(f"the attribute {path!r} cannot be read: {error}") from None
        if type_ is not None and self.is_module(type_):
            return self._instance(self.slots.pop(path), f"{path}.")
        if type_ is None or not is_literal(value):
            self._opaque.add((class_.name, name))
            return literal(None)
        return literal(value, type_, self.type)

    def _spelled(self, type_: Any) -> str:
        if type_.kind() in _COMPOSITE_TYPES:
            parts = type_.containedTypes()
            return f"{_COMPOSITE_TYPES[type_.kind()]}<{', '.join(map(self._spelled, parts))}>"
        if (class_ := self._class(type_)) is not None:
            return f"nn.Module<{ir.StringAttr.get(class_.name)}>"
        return _PLAIN_TYPES.get(type_.kind(), "any")

    def _class(self, type_: Any) -> _Class | None:
        namesakes = self._classes.get(type_.qualified_name(), []) if type_.kind() == "ClassType" else []
        return next((class_ for class_ in namesakes if class_.instance._type() == type_), None)

    def _module_class(self, type_: Any) -> _Class:
        if (class_ := self._class(type_)) is None:
            raise UnsupportedError(f"{type_} is not the class of a submodule")
        return class_
