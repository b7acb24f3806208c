"""The half of `Module` that holds parameters, buffers and submodules, and walks them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from confluir.pi.core.arguments import describe_type
from confluir.pi.core.recording import current
from confluir.pi.core.storage import serial_numbers
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.parameter import Buffer, Parameter

_TABLES = ("_parameters", "_buffers", "_modules")


class Registry:
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["_serial"] = next(serial_numbers)  # tells a capture which modules are older than it
        return module

    def __init__(self) -> None:
        vars(self).update({table: {} for table in _TABLES}, _non_persistent_buffers_set=set())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_serial"}

    def __getattr__(self, name: str) -> Any:
        for table in _TABLES:
            if name in vars(self).get(table, ()):
                return vars(self)[table][name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        self._announce()
        table = next((table for table in _TABLES if name in vars(self).get(table, ())), None)
        wanted = "_parameters" if isinstance(value, Parameter) else "_modules" if isinstance(value, Registry) else None
        wanted = wanted or ("_buffers" if isinstance(value, Buffer) else table)
        if wanted is None:
            object.__setattr__(self, name, value)
            return
        if table != wanted:
            vars(self).pop(name, None)
            vars(self).get(table or "", {}).pop(name, None)
        if wanted == "_buffers":
            self.register_buffer(
                name, value, getattr(value, "persistent", name not in self._non_persistent_buffers_set)
            )
        else:
            (self.register_parameter if wanted == "_parameters" else self.add_module)(name, value)

    def __delattr__(self, name: str) -> None:
        self._announce()
        table = next((vars(self)[table] for table in _TABLES if name in vars(self)[table]), None)
        if table is None:
            object.__delattr__(self, name)
        else:
            del table[name]

    def __dir__(self) -> list[str]:
        registered = [name for table in _TABLES for name in vars(self).get(table, ()) if name.isidentifier()]
        return sorted([*super().__dir__(), *registered])

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._register("_buffers", name, tensor, Tensor)
        (self._non_persistent_buffers_set.discard if persistent else self._non_persistent_buffers_set.add)(name)

    def add_module(self, name: str, module: Any) -> None:
        self._register("_modules", name, module, Registry)

    register_module = add_module

    def get_submodule(self, target: str) -> Any:
        return self._find(target, Registry, "module") if target else self

    def set_submodule(self, target: str, module: Any) -> None:
        path, _, name = target.rpartition(".")
        setattr(self.get_submodule(path), name, module)

    def get_parameter(self, target: str) -> Parameter:
        return self._find(target, Parameter, "parameter")

    def get_buffer(self, target: str) -> Tensor:
        return self._find(target, Tensor, "buffer")

    def named_children(self) -> Iterator[tuple[str, Any]]:
        return _distinct(iter(self._modules.items()), True)

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            for name, module in self._modules.items():
                if module is not None:
                    yield from module.named_modules(memo, joined(prefix, name), remove_duplicate)

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        return _distinct(self._members("_parameters", prefix, recurse), remove_duplicate)

    def named_buffers(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        return _distinct(self._members("_buffers", prefix, recurse), remove_duplicate)

    def children(self) -> Iterator[Any]:
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Any]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (tensor for _, tensor in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_buffers(recurse=recurse))

    def _announce(self) -> None:
        if recording := current.get():
            recording.watch(self)

    def _register(self, table: str, name: str, value: Any, kind: type) -> None:
        what = table.strip("_s")
        if table not in vars(self):
            raise AttributeError(f"cannot assign the {what} {name!r} before Module.__init__() is called")
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"expected a pi {what} or None for {name!r}, got {describe_type(value)}")
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"the name of a {what} must be a string without dots, got {name!r}")
        if name not in vars(self)[table] and hasattr(self, name):
            raise KeyError(f"the attribute {name!r} already exists")
        self._announce()
        vars(self)[table][name] = value

    def _find(self, target: str, kind: type, what: str) -> Any:
        found: Any = self
        for name in target.split("."):
            found = getattr(found, name)
        if not isinstance(found, kind):
            raise AttributeError(f"{target!r} is not a {what}")
        return found

    def _members(self, table: str, prefix: str, recurse: bool) -> Iterator[tuple[str, Any]]:
        for path, module in self.named_modules(prefix=prefix, remove_duplicate=False) if recurse else [(prefix, self)]:
            yield from ((joined(path, name), member) for name, member in list(vars(module)[table].items()))


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(pairs: Iterator[tuple[str, Any]], remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, member in pairs:
        if member is not None and not (remove_duplicate and id(member) in seen):
            seen.add(id(member))
            yield name, member
