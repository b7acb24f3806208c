"""A module's attributes: tensors become buffers, and so do the numbers that the program assigns to."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from confluir.errors import UnsupportedError
from confluir.frontends.torch.sandbox.isolation import STATE_ADVICE
from confluir.frontends.torchscript.code import Block
from confluir.frontends.torchscript.memory import AliasTracker
from confluir.frontends.torchscript.values import Object, boxed, item, number_type, parts_of, unboxed


class StoredAttributes:
    """Puts the tensors into `holder`, where torch.export looks for weights and state."""

    def __init__(self, holder: torch.nn.Module, values: Mapping[str, Any], code: Block) -> None:
        used = [(each.name, each.detail) for each in code.walk()]
        read = [slot for name, slot in used if name == "global_slot.get"]
        self.assigned = [slot for slot in dict.fromkeys(read) if ("global_slot.set", slot) in used]
        self._holder = holder
        self._known: dict[int, tuple[Any, Callable[[], Any]]] = {}
        self.places: dict[str, tuple[torch.nn.Module, str]] = {}
        self.loaders = {slot: self._store(slot, values[slot]) for slot in dict.fromkeys(read)}

    def _store(self, path: str, value: Any) -> Callable[[], Any]:
        """What gives the value in a run, in which the buffers are fake."""
        if path in self.assigned and (dtype := number_type(value)):
            load = self._buffer(path, torch.tensor(value, dtype=dtype))
            return lambda: item(load())
        if isinstance(value, torch.Tensor):
            if path in self.assigned:
                return self._buffer(path, value.detach())
            if id(value) not in self._known:  # tied weights are one buffer
                self._known[id(value)] = value, self._buffer(path, value.detach())
            return self._known[id(value)][1]
        if isinstance(value, list | tuple):
            items = [self._store(f"{path}.{position}", part) for position, part in enumerate(value)]
            return lambda: (list if isinstance(value, list) else tuple)(load() for load in items)
        if isinstance(value, dict) or is_object(value):
            parts, kind = (value, dict) if isinstance(value, dict) else (vars(value), Object)
            loaders = {key: self._store(f"{path}.{key}", part) for key, part in parts.items()}
            return lambda: kind({key: load() for key, load in loaders.items()})
        return lambda: value

    def _buffer(self, path: str, tensor: torch.Tensor) -> Callable[[], Any]:
        *folders, name = (
            part if part and not hasattr(self._holder.__class__, part) else f"{part}_" for part in path.split(".")
        )
        module = self._holder
        for folder in folders:
            while folder in module._buffers or folder in vars(module):
                folder += "_"
            module = module._modules.setdefault(folder, torch.nn.Module())
        while hasattr(module, name):
            name += "_"
        module.register_buffer(name, tensor)
        self.places[path] = module, name
        return lambda: getattr(module, name)


def is_object(value: Any) -> bool:
    return torch.jit._state._get_script_class(type(value)) is not None and not hasattr(type(value), "__members__")


class Slots:
    """The attributes during one run."""

    def __init__(self, stored: StoredAttributes) -> None:
        self._stored = stored
        self.initial = {slot: load() for slot, load in stored.loaders.items()}
        self.assignable = {slot: self.initial[slot] for slot in stored.assigned}
        self.containers = [value for value in self.initial.values() if isinstance(value, list | dict | tuple)]
        self._parts = {slot: list(parts_of(value)) for slot, value in self.initial.items()}
        self._keys = {slot: _keys(parts) for slot, parts in self._parts.items()}
        self._replaced: set[str] = set()
        self._inherited: set[str] = set()  # whose value from the call before may be read

    def get(self, slot: str) -> Any:
        if slot not in self._replaced:
            self._inherited.add(slot)
        return self.assignable.get(slot, self.initial[slot])

    def set(self, slot: str, value: Any, *, always: bool) -> None:
        if slot in self.assignable:
            self.assignable[slot] = value
            self._replaced.update([slot] * always)

    def require_apart(self, memory: AliasTracker) -> None:
        """In the next call each attribute is a tensor of its own, and an update of one would miss the other."""
        if memory.origins(self.initial.values()) & memory.changed:
            held = {slot: memory.origins([self.assignable.get(slot, value)]) for slot, value in self.initial.items()}
            for slot, other in itertools.product(self.assignable, held):
                if slot != other and held[slot] & held[other]:
                    raise UnsupportedError(
                        f"{slot!r} may share its memory with {other!r}, and state is updated in place"
                    )

    def write_back(self) -> None:
        """torch.export's side of the frontend turns the assignment of a buffer into state."""
        for slot in sorted(self._inherited):
            old, new = self.initial[slot], unboxed(self.get(slot))
            parts = list(parts_of(new))
            if list(map(id, parts)) == list(map(id, self._parts[slot])) and _keys(parts) == self._keys[slot]:
                continue
            is_number = number_type(old) is not None and number_type(old) is number_type(new)
            if slot not in self._stored.places or not (is_number or isinstance(new, torch.Tensor)):
                raise UnsupportedError(
                    f"the attribute {slot!r} is read and then changed, so it is state; {STATE_ADVICE}"
                )
            setattr(*self._stored.places[slot], boxed(new) if is_number else new)


def _keys(parts: list[Any]) -> list[Any]:
    return [list(part) for part in parts if isinstance(part, dict)]
