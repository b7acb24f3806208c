"""Imports a module's object graph: its classes, their methods, and each instance with its slots.

Only what the entry method can reach is imported.
"""

from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from confluir.errors import UnsupportedError
from confluir.frontends.torchscript.classes import Classes, ModuleClass
from confluir.frontends.torchscript.functions import FunctionImporter
from confluir.frontends.torchscript.literals import is_literal, literal
from confluir.ir.context import create
from confluir.ir.types import torch_type


@dataclass(frozen=True)
class ObjectGraph:
    """The IR holds no large data: `slots` has each attribute by its path, and `constants` those of the code."""

    module: ir.Module
    slots: dict[str, Any]
    constants: list[Any]


def import_script(script: Any) -> ObjectGraph:
    """`script` is a ScriptFunction or a ScriptMethod."""
    owner = getattr(script, "owner", None)
    graph, classes = ObjectGraph(ir.Module.create(), {}, []), Classes(owner)
    functions = FunctionImporter(graph.module, classes, graph.constants)
    if owner is None:
        functions.add(script.name, script.graph, public=True)
    else:
        functions.method(owner._type(), script.name)
        with ir.InsertionPoint(graph.module.body):
            _ObjectImporter(classes, graph.slots).add_objects(owner, script.name)
    return graph


class _ObjectImporter:
    def __init__(self, classes: Classes, slots: dict[str, Any]) -> None:
        self._classes, self._slots = classes, slots
        self._opaque: set[tuple[str, str]] = set()  # the attributes with a value that the dialect cannot write

    def add_objects(self, root: Any, entry: str) -> None:
        first = self._instance(root, "").owner
        for class_ in self._classes.all():
            name = ir.StringAttr.get(class_.name)
            op = ir.Operation.create("torch.class_type", attributes={"sym_name": name}, regions=1)
            op.move_before(first)
            with ir.InsertionPoint(op.regions[0].blocks.append()):
                self._members(class_, entry if class_.instance is root else None)

    def _members(self, class_: ModuleClass, entry: str | None) -> None:
        private = {"isPrivate": ir.UnitAttr.get()}
        for name, type_ in class_.attributes.items():
            declared = torch_type("any") if (class_.name, name) in self._opaque else self._classes.type(type_)
            attributes = {"name": ir.StringAttr.get(name), "type": ir.TypeAttr.get(declared), **private}
            ir.Operation.create("torch.attr", attributes=attributes)
        for name in class_.methods:
            function = ir.FlatSymbolRefAttr.get(f"{class_.name}.{name}")
            attributes = {"name": ir.StringAttr.get(name), "function": function, **({} if name == entry else private)}
            ir.Operation.create("torch.method", attributes=attributes)
        create("torch.class_type_terminator")

    def _instance(self, instance: Any, prefix: str) -> ir.Value:
        class_ = self._classes.of(instance._type())
        values = {name: self._slot(instance, name, prefix + name) for name in class_.attributes}
        op = ir.Operation.create("torch.nn_module", [self._classes.type(instance._type())], regions=1)
        with ir.InsertionPoint(op.regions[0].blocks.append()):
            for name, value in values.items():
                ir.Operation.create("torch.slot", [], [value], {"name": ir.StringAttr.get(name)})
            create("torch.nn_module_terminator")
        return op.result

    def _slot(self, instance: Any, name: str, path: str) -> ir.Value:
        class_ = self._classes.of(instance._type())
        type_ = class_.attributes[name]
        try:
            value = self._slots[path] = instance.getattr(name)
        except RuntimeError as error:
            raise UnsupportedError(f"the attribute {path!r} cannot be read: {error}") from None
        if type_ is not None and self._classes.is_module(type_):
            return self._instance(self._slots.pop(path), f"{path}.")
        if type_ is None or not is_literal(value):
            self._opaque.add((class_.name, name))
            return literal(None)
        return literal(value, type_, self._classes.type)
