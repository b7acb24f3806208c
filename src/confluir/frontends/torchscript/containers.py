"""Lists and dicts. TorchScript's own ops would work on a copy, and know no symbolic numbers."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from confluir.errors import UnsupportedError
from confluir.frontends.torchscript import numbers, rows
from confluir.frontends.torchscript.machine import Machine
from confluir.frontends.torchscript.values import (
    SYMBOLIC,
    Box,
    Rows,
    boxed,
    depends_on_data,
    item,
    number_type,
    rows_of,
    settled,
    unboxed,
)


def key(value: Any) -> Any:
    if isinstance(value, torch.Tensor | Box):
        raise UnsupportedError("tensors are not supported as keys")
    return (
        int(value) if isinstance(value, torch.SymInt) else float(value) if isinstance(value, torch.SymFloat) else value
    )


def _equal(a: Any, b: Any) -> Any:
    if isinstance(a, list | tuple):
        return len(a) == len(b) and reduce(operator.and_, map(_equal, a, b), True)
    if isinstance(a, dict):
        return a.keys() == b.keys() and _equal(list(a.values()), [b[name] for name in a])
    return item((unboxed(a) == unboxed(b)).reshape(())) if isinstance(a, torch.Tensor | Box) else a == b


def _changing(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(container: Any, *arguments: Any) -> Any:
        method(container, *arguments)
        return container

    return change


def _index(items: list[Any], wanted: Any) -> int:
    return [bool(_equal(each, wanted)) for each in items].index(True)


def _sorted(items: list[Any], reverse: bool = False) -> list[Any]:
    if not (all(map(number_type, items)) and any(map(depends_on_data, items))):
        return sorted(items, reverse=reverse)
    return list(map(item, torch.stack(list(map(boxed, items))).sort(descending=reverse).values.unbind()))


_SHARED: dict[str, Callable[..., Any]] = {
    "aten.len": len,
    "aten.eq": _equal,
    "aten.ne": lambda a, b: torch.sym_not(_equal(a, b)),
    "aten.clear": lambda container: container.clear(),
    "aten.copy": lambda container: container.copy(),
    "aten.__getitem__": lambda container, at: container[key(at)],
    "aten._set_item": lambda container, at, value: _changing(operator.setitem)(container, key(at), value),
    "aten.Delete": lambda container, at: operator.delitem(container, key(at)),
    "aten.pop": lambda container, at, *default: container.pop(key(at), *default),
}
_ON_LISTS: dict[str, Callable[..., Any]] = {
    **_SHARED,
    "aten.append": _changing(list.append),
    "aten.extend": list.extend,
    "aten.insert": list.insert,
    "aten.reverse": list.reverse,
    "aten.list": list,
    "aten.add": operator.add,
    "aten.add_": operator.iadd,
    "aten.mul": lambda items, times: items * int(times),
    "aten.mul_": lambda items, times: operator.imul(items, int(times)),
    "aten.select": lambda items, at: items[at],
    "aten.slice": lambda items, *bounds: items[slice(*map(key, bounds))],
    "aten.sort": lambda items, reverse: operator.setitem(items, slice(None), _sorted(items, reverse)),
    "aten.sorted": _sorted,
    "aten.index": _index,
    "aten.remove": lambda items, wanted: operator.delitem(items, _index(items, wanted)),
    "aten.count": lambda items, wanted: sum(numbers.to_int(_equal(each, wanted)) for each in items),
    "aten.__contains__": lambda items, wanted: reduce(operator.or_, (_equal(each, wanted) for each in items), False),
    "aten.sum": lambda items: reduce(numbers.add, items, 0),
    "aten.any": lambda items: reduce(operator.or_, map(numbers.to_bool, items), False),
    "aten.all": lambda items: reduce(operator.and_, map(numbers.to_bool, items), True),
    "prim.max": lambda items: reduce(numbers.larger, items),
    "prim.min": lambda items: reduce(numbers.smaller, items),
}
_ON_DICTS: dict[str, Callable[..., Any]] = {
    **_SHARED,
    "aten.dict": dict,
    "aten.keys": list,
    "aten.values": lambda table: list(table.values()),
    "aten.items": lambda table: list(table.items()),
    "aten.get": lambda table, at, *default: table.get(key(at), *default),
    "aten.setdefault": lambda table, at, default: table.setdefault(key(at), default),
    "aten.update": dict.update,
    "aten.popitem": dict.popitem,
    "aten.__contains__": lambda table, at: key(at) in table,
}


def evaluate(machine: Machine, name: str, base: str, operands: list[Any]) -> Any:
    first, *rest = operands or [None]
    if base == "aten.dict" and not isinstance(first, dict):
        return {key(at): value for at, value in first or ()}
    if name == "aten.mul.right_":
        return _ON_LISTS[base](*reversed(operands))
    if isinstance(first, dict) and base in _ON_DICTS:
        return _ON_DICTS[base](*operands)
    if isinstance(first, tuple) and base in _SHARED:
        return _SHARED[base](*operands)
    if not isinstance(first, list):
        return NotImplemented
    if (held := rows_of(first)) is not None and (
        result := _on_rows(machine, base, first, held, rest)
    ) is not NotImplemented:
        return result
    if base not in _ON_LISTS:
        return NotImplemented
    operands = [rows.spell_out(x) if isinstance(x, list) and base != "aten.append" else x for x in operands]
    if base == "aten.__getitem__" and isinstance(settled(rest[0]), SYMBOLIC):
        return _chosen(machine, first, rest[0])
    return _ON_LISTS[base](*operands)


def _on_rows(machine: Machine, base: str, items: list[Any], held: Rows, rest: list[Any]) -> Any:
    if base == "aten.len":
        return held.count
    if base == "aten.__getitem__":
        return rows.get(machine, held, rest[0])
    if base in ("aten.stack", "aten.cat", "aten.concat") and len(rest) == 1:
        return (rows.stack if base == "aten.stack" else rows.cat)(machine, held, rest[0])
    if base in ("aten.append", "aten.extend", "aten.add_", "aten.add"):
        items = list(items) if base == "aten.add" else items
        for new in rest if base == "aten.append" else list(rows.spell_out(rest[0])):
            rows.append(machine, items, new) if rows_of(items) else items.append(new)
        return items
    return NotImplemented


def _chosen(machine: Machine, items: list[Any], index: Any) -> Any:
    """An element at a position that only a call knows."""
    if items and all(map(number_type, items)):
        return item(torch.stack(list(map(boxed, items))).select(0, index))
    tensors = list(map(unboxed, items))
    kinds = {(x.dtype, str(x.shape)) if isinstance(x, torch.Tensor) else None for x in tensors}
    if len(kinds) == 1 and None not in kinds:
        return machine.memory.may_be(torch.stack(tensors).select(0, index), machine.memory.origins(tensors))
    if depends_on_data(index):
        raise UnsupportedError("an index that depends on data needs a list of numbers, or of tensors of one shape")
    return items[index]
