"""Imports a flat trace with the markers of `markers.py` as nested branches and loops."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from confluir.errors import UnsupportedError
from confluir.frontends.torch.importing.nodes import NodeImporter
from confluir.frontends.torchscript import markers
from confluir.frontends.torchscript.values import depends_on_data
from confluir.ir import control
from confluir.ir.tensor import Number

# The way from the function's body to a region: at each level, the marker that ends the construct, and which side.
Place = tuple[tuple[Any, int], ...]

_ATEN = torch.ops.aten
_ITEMS = (_ATEN.item.default, _ATEN._local_scalar_dense.default)


class NestingImporter(NodeImporter):
    EFFECTS = (*NodeImporter.EFFECTS, markers.keep)
    INTEGERS_WRAP = True

    _regions: dict[Place, list[Any]] | None = None

    def add(self, node: Any) -> None:
        if self._regions is None:
            self._places, self._regions = self._placed(node.graph), {}
            for each in node.graph.nodes:
                if each in self._places and each.op == "call_function":
                    self._regions.setdefault(self._places[each], []).append(each)
        if self._places.get(node) == ():
            super().add(node)

    def _placed(self, graph: Any) -> dict[Any, Place]:
        """Each live node goes in the innermost region that holds all its uses and began before it."""
        order = {node: position for position, node in enumerate(graph.nodes)}
        has_regions = any(node.target in (markers.fork, markers.enter) for node in graph.nodes)
        places: dict[Any, Place] = {}
        for node in reversed(graph.nodes):
            # torch moves what it assumed of data out of the branch in which it held. Our rules check for themselves.
            is_moved = node.target is _ATEN._assert_scalar.default and has_regions and not _is_of_sizes(node.args[0])
            is_moved |= node.target is _ATEN._assert_async.msg and has_regions
            if node.op == "output" or (node.target in self.EFFECTS and not is_moved):
                places[node] = ()
            if node in places:
                place = places[node] = tuple(level for level in places[node] if order[_start(level[0])] <= order[node])
                for source, inner in self._uses(node):
                    places[source] = _shared(places.get(source, place + inner), place + inner)
        return places

    def _uses(self, node: Any) -> Iterator[tuple[Any, Place]]:
        if node.target is markers.join:
            yield node.args[0], ()
            for side in (0, 1):
                yield from (
                    (source, ((node, side),)) for source in [*node.args[1 + 2 * side], *node.args[2 + 2 * side]]
                )
        elif node.target is markers.leave:
            yield from ((source, ()) for source in _start(node).all_input_nodes)
            yield from ((source, ((node, 0),)) for source in node.all_input_nodes)
        elif node.target is not markers.enter:
            yield from ((source, ()) for source in self._sources(node))

    def _sources(self, node: Any) -> Sequence[Any]:
        """A size that has a formula, or a tensor that is overwritten, may come from a region that has ended."""
        if _overwrites(node):
            return [node.args[1]]
        return [] if self._formula(node) is not None else node.all_input_nodes

    def _formula(self, node: Any) -> Any:
        size = node.meta.get("val")
        if node.target is _ATEN.sym_size.int and not depends_on_data(size):
            try:
                return self._sizes.convert(size)
            except KeyError:
                return None
        return None

    def _is_computable(self, node: Any) -> bool:
        if node.target is markers.enter:
            raise UnsupportedError("a value is used outside the loop that computes it")
        return all(source in self.values for source, inner in self._uses(node) if not inner)

    def _convert(self, node: Any) -> Any:
        if node.target is markers.keep:
            return None
        if node.target is markers.check:
            return control.check(self.values[node.args[0]], node.args[1])
        if node.target in (markers.join, markers.leave):
            results = self._branch(node) if node.target is markers.join else self._loop(node)
            return [None, *map(self._learn_sizes, results, node.meta["val"][1:])]
        if node.target is markers.fork or _overwrites(node):
            return self.values[node.args[node.target is not markers.fork]]
        if node.target is markers.bound:
            return control.measure(*map(self._argument, node.args))
        if node.target in _ITEMS and (_is_step(node.args[0]) or node.args[0].target is markers.bound):
            size = self.values[node.args[0]]
            if not isinstance(size, Number):
                self._sizes.learn(node.meta["val"], size)
            return size
        formula = self._formula(node)
        return super()._convert(node) if formula is None else formula

    def _branch(self, node: Any) -> list[Any]:
        fork, then, _, otherwise, _ = node.args
        return control.cond(self.values[fork], lambda: self._run(node, 0, then), lambda: self._run(node, 1, otherwise))

    def _loop(self, node: Any) -> list[Any]:
        start, (_, again, following, _) = _start(node), node.args
        first, limit, initial = map(self._argument, start.args)

        def body(step: Any, carried: list[Any], results: Sequence[Any]) -> list[Any]:
            self.values[start] = [step, *carried]
            return self._run(node, 0, results)

        def open_ended(step: Any, carried: list[Any]) -> tuple[Any, list[Any]]:
            flag, *results = body(step, carried, [again, *following])
            return flag, results

        limit = control.measure(limit)
        if again is None:
            return control.repeat(limit, lambda step, carried: body(step, carried, following), initial)
        return control.loop_while(first, open_ended, initial, limit)

    def _run(self, end: Any, side: int, results: Iterable[Any]) -> list[Any]:
        assert self._regions is not None
        refusals, measured = len(self.refusals), dict(self._sizes.measured)
        for node in self._regions.get((*self._places[end], (end, side)), []):
            if node.target is not markers.enter:
                super().add(node)
        self._sizes.measured = measured
        if len(self.refusals) > refusals or not all(node in self.values for node in results):
            raise UnsupportedError("its body cannot be lowered")
        return [self.values[node] for node in results]


def _start(end: Any) -> Any:
    return end.args[0] if end.target is markers.join else end.args[0].args[0]


def _is_step(node: Any) -> bool:
    return node.target is operator.getitem and node.args[0].target is markers.enter and node.args[1] == 0


def _is_of_sizes(argument: Any) -> bool:
    value = argument.meta.get("val") if isinstance(argument, torch.fx.Node) else None
    return bool(free_symbols(value)) and not depends_on_data(value) if isinstance(value, torch.SymBool) else False


def _overwrites(node: Any) -> bool:
    if node.target is not _ATEN.copy.default:
        return False
    old, new = (source.meta["val"] for source in node.args[:2])
    return old.dtype == new.dtype and list(map(str, old.shape)) == list(map(str, new.shape))


def _shared(a: Place, b: Place) -> Place:
    depth = next((depth for depth, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    return a[:depth]
