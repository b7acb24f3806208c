"""Imports `torch.cond`, `while_loop`, `scan` and `map`. Each graph arrives as a function of its flat operands."""

from collections.abc import Callable, Sequence
from typing import Any

from confluir.errors import UnsupportedError
from confluir.ir import control, scans
from confluir.ir.tensor import Tensor

Graph = Callable[..., list[Any]]


def _cond(predicate: Any, then: Graph, otherwise: Graph, operands: Sequence[Any]) -> list[Any]:
    return control.cond(predicate, lambda: then(*operands), lambda: otherwise(*operands))


def _while_loop(test: Graph, body: Graph, initial: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    return control.while_loop(lambda *now: test(*now, *others)[0], lambda *now: body(*now, *others), initial)


def _scan(body: Graph, initial: Sequence[Tensor], walked: Sequence[Tensor], others: Sequence[Any]) -> list[Any]:
    def step(position: Any, carried: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*carried, *(scans.row(x, position) for x in walked), *others)
        return results[: len(initial)], results[len(initial) :]

    carried, stacks = scans.scan(walked[0].shape[0], step, initial)
    return carried + stacks


_IMPORTERS: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda body, walked, others: _scan(body, [], walked, others),
}


def import_higher_order(name: str, operands: Sequence[Any]) -> list[Any]:
    if name not in _IMPORTERS:
        raise UnsupportedError("of the higher-order ops, only cond, while_loop, scan and map are supported")
    return _IMPORTERS[name](*operands)
