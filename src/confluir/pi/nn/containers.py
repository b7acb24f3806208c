"""Sequences and mappings of modules and of parameters."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.module import Module
from confluir.pi.nn.parameter import Parameter


class _Container(Module):
    @property
    def _entries(self) -> dict[str, Any]:
        return self._modules

    def _put(self, key: str, entry: Any) -> None:
        self.add_module(key, entry)

    def __len__(self) -> int:
        return len(self._entries)


class _OfParameters(_Container):
    @property
    def _entries(self) -> dict[str, Any]:
        return self._parameters

    def _put(self, key: str, entry: Any) -> None:
        self.register_parameter(key, Parameter(entry) if type(entry) is Tensor else entry)


class _Sequence(_Container):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries.values())

    def __getitem__(self, idx: Any) -> Any:
        return self._part(list(self._entries.items())[idx]) if isinstance(idx, slice) else self._entries[self._key(idx)]

    def __setitem__(self, idx: int, entry: Any) -> None:
        self._put(self._key(idx), entry)

    def __delitem__(self, idx: Any) -> None:
        entries = list(self)
        del entries[idx]
        self._renumber(entries)

    def __iadd__(self, others: Iterable[Any]) -> Self:
        return self.extend(others)

    def __add__(self, others: Iterable[Any]) -> Any:
        return self._part([]).extend([*self, *others])

    def append(self, entry: Any) -> Self:
        self._put(str(len(self)), entry)
        return self

    def extend(self, entries: Iterable[Any]) -> Self:
        for entry in list(entries):
            self.append(entry)
        return self

    def insert(self, index: int, entry: Any) -> Self:
        entries = list(self)
        entries.insert(index, entry)
        self._renumber(entries)
        return self

    def pop(self, key: Any) -> Any:
        entry = self[key]
        del self[key]
        return entry

    def _part(self, pairs: list[tuple[str, Any]]) -> Any:
        return type(self)().extend(entry for _, entry in pairs)

    def _key(self, idx: int) -> str:
        if not -len(self) <= operator.index(idx) < len(self):
            raise IndexError(f"index {idx} is out of range for {len(self)} entries")
        return list(self._entries)[idx]

    def _renumber(self, entries: list[Any]) -> None:
        self._announce()
        self._entries.clear()
        self.extend(entries)


class _Mapping(_Container):
    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __setitem__(self, key: str, entry: Any) -> None:
        self._put(key, entry)

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def keys(self) -> Iterable[str]:
        return self._entries.keys()

    def values(self) -> Iterable[Any]:
        return self._entries.values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._entries.items()

    def pop(self, key: str) -> Any:
        return self._entries.pop(key)

    def clear(self) -> None:
        self._entries.clear()

    def update(self, entries: Any) -> None:
        for key, entry in entries.items() if isinstance(entries, Mapping | _Mapping) else entries:
            self[key] = entry


class Sequential(_Sequence):
    def __init__(self, *args: Any) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for key, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(key), module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input

    def _part(self, pairs: list[tuple[str, Any]]) -> Any:
        return Sequential(dict(pairs))


class ModuleList(_Sequence):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())


class ParameterList(_Sequence, _OfParameters):
    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(values or ())


class ModuleDict(_Mapping):
    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(modules or ())


class ParameterDict(_Mapping, _OfParameters):
    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(parameters or ())

    def get(self, key: str, default: Any = None) -> Any:
        return self._entries.get(key, default)

    def update(self, entries: Any) -> None:
        # PyTorch sorts the keys of a plain dict.
        super().update(sorted(entries.items()) if type(entries) is dict else entries)
