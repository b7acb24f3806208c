"""Device IR's loops and branches. Host tensors that a body stores to are carried through it like any other value."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import Size, ceildiv, is_nonnegative
from confluir.frontends.helion.internals import BoundView, Grid, api_name
from confluir.frontends.helion.loops import Carried, Loops
from confluir.frontends.helion.parameters import HostTensors
from confluir.frontends.helion.tiles import Position, Tiles
from confluir.ir import shapes
from confluir.ir.numbers import to_tensor
from confluir.ir.tensor import Number, Tensor


class Control:
    def __init__(
        self,
        view: BoundView,
        tiles: Tiles,
        loops: Loops,
        hosts: HostTensors,
        config: Any,
        translate_graph: Callable[[int, Sequence[Any]], list[Any]],
    ) -> None:
        self._view, self._tiles, self._loops, self._hosts = view, tiles, loops, hosts
        self._config, self._graph = config, translate_graph

    def grid(self, grid: Grid) -> None:
        begins, ends, steps = (
            [None if x is None else self._tiles.convert(x) for x in column]
            for column in (grid.begins, grid.ends, grid.steps)
        )
        ranges = list(zip(grid.blocks, begins, ends, steps, strict=True))
        # Helion lists the grid's fastest dimension first.
        order = self._view.loop_order(grid.blocks, self._config)[::-1]
        self._nest(
            [ranges[i] for i in order],
            grid.graph,
            [],
            lambda _: self._graph(grid.graph, [])[:0],
            parallel=True,
        )

    def for_loop(
        self, node: Any, graph: int, begins: list[Any], ends: list[Any], args: list[Any], steps: Any = None
    ) -> Carried:
        blocks = self._view.graphs[graph].block_ids
        bounds = [[self._size(x) for x in column] for column in (begins, ends, steps or [None] * len(blocks))]
        lengths = (
            (args[0], self._tiles.blocks_of(node.args[3][0].meta["val"])) if self._view.is_jagged(blocks[0]) else None
        )
        slots = _carried_slots(node, node.args[3], len(self._view.graphs[graph].graph.output_node().args[0]))
        ranges = list(zip(blocks, *bounds, strict=True))
        ordered = [ranges[i] for i in self._view.loop_order(blocks, self._config)]

        def body(carried: Carried) -> Carried:
            return self._graph(graph, _with(args, slots, carried))

        return self._nest(ordered, graph, [args[slot] for slot in slots], body, lengths=lengths)

    def while_loop(self, node: Any, test: int, graph: int, args: list[Any], _: Any) -> Carried:
        slots = _carried_slots(node, node.args[2], len(self._view.graphs[graph].graph.output_node().args[0]))
        written, count = list(dict.fromkeys([*self._written(graph), *self._written(test)])), len(slots)
        starts = [args[slot] for slot in slots]

        def run(number: int, variables: Carried) -> Carried:
            return self._graph(number, _with(args, slots, variables))

        def tested(variables: Carried) -> Carried:
            """The condition is evaluated ahead and carried, since it may store too, as a spin lock does."""
            flag = _truth(run(test, variables)[0]).to(dtypes.bool_)
            return [*variables, *self._current(written), flag]

        def step(carried: Carried) -> Carried:
            self._hosts.update(zip(written, carried[count:-1], strict=True))
            pairs = zip(run(graph, carried[:count]), starts, strict=True)
            return tested([x.to(start.dtype).expand(start.shape) for x, start in pairs])

        results = self._loops.repeat(tested(starts), lambda carried: carried[-1], step)
        self._hosts.update(zip(written, results[count:-1], strict=True))
        return results[:count]

    def branch(
        self, _: Any, test: Any, then: int, otherwise: int, then_args: list[Any], else_args: list[Any]
    ) -> Carried:
        """Each variable as the first side leaves it, then as the second does, which may be as it was before."""
        info = self._view.graphs[then]
        old = dict(zip([*info.if_arg_names, *info.else_arg_names], [*then_args, *else_args], strict=False))
        written = list(dict.fromkeys([*self._written(then), *self._written(otherwise)]))
        before = self._current(written)

        def side(number: int, graph: int, args: list[Any]) -> Carried:
            self._hosts.update(zip(written, before, strict=True))
            outputs = self._graph(graph, args)
            choices = [pair[number] for pair in info.branches_outputs]
            if any(choice not in (old if isinstance(choice, str) else range(len(outputs))) for choice in choices):
                raise UnsupportedError("a branch can only assign tensors")
            return [
                *(old[choice] if isinstance(choice, str) else outputs[choice] for choice in choices),
                *self._current(written),
            ]

        results = self._loops.branch(
            _truth(test), lambda: side(0, then, then_args), lambda: side(1, otherwise, else_args)
        )
        self._hosts.update(zip(written, results[len(info.branches_outputs) :], strict=True))
        variables = list(zip(info.branches_outputs, results, strict=False))
        return [
            old[pair[number]] if isinstance(pair[number], str) else new for number in (0, 1) for pair, new in variables
        ]

    def _nest(
        self,
        ranges: Sequence[tuple[Any, ...]],
        graph: int,
        starts: Carried,
        body: Callable[[Carried], Carried],
        *,
        parallel: bool = False,
        lengths: Any = None,
    ) -> Carried:
        written, count = self._written(graph), len(starts)
        # All bounds come first, so that nothing stands between the loops of a grid.
        strides = [
            (1 if step is None else step) if self._view.is_counter(block) else self._tiles.size(block)
            for block, _, _, step in ranges
        ]

        def level(depth: int, carried: Carried) -> Carried:
            if depth == len(ranges):
                self._hosts.update(zip(written, carried[count:], strict=True))
                return [*body(carried[:count]), *self._current(written)]
            (block, begin, end, _), stride = ranges[depth], strides[depth]
            sign = -1 if isinstance(stride, int) and stride < 0 else 1
            distance, step = (end - begin) * sign, stride * sign
            if not is_nonnegative(step - 1):
                shapes.require(step - 1, f"the step {step} to be positive")

            def iteration(number: Size, values: Carried) -> Carried:
                outer = dict(self._tiles.running)
                is_whole = distance % step == 0
                self._tiles.running[block] = Position(
                    begin + number * stride, step, end, ceildiv(distance, step), is_whole, lengths
                )
                results = level(depth + 1, values)
                self._tiles.running = outer
                return results

            return self._loops.count(distance, step, carried, iteration, parallel=parallel)

        results = level(0, [*starts, *self._current(written)])
        self._hosts.update(zip(written, results[count:], strict=True))
        return results[:count]

    def _size(self, bound: Any) -> Any:
        return self._loops.measure(to_tensor(bound)) if isinstance(bound, Tensor | Number) else bound

    def _current(self, names: Sequence[str]) -> list[Tensor]:
        return [self._hosts[name] for name in names]

    def _written(self, graph: int) -> list[str]:
        """The host tensors that a graph, or one inside it, stores to."""
        names = []
        for node in self._view.graphs[graph].graph.nodes:
            name = api_name(node.target) or ""
            if (name == "store" or name.startswith("atomic_")) and isinstance(node.args[0], torch.fx.Node):
                names.append(self._hosts.name_of(node.args[0]))
            inner = {"_for_loop": (0,), "_for_loop_step": (0,), "_while_loop": (0, 1), "_if": (1, 2)}.get(name, ())
            names += [found for position in inner for found in self._written(node.args[position])]
        return list(dict.fromkeys(names))


def _carried_slots(loop: Any, arguments: Sequence[Any], count: int) -> list[int]:
    """Which argument each output of the body replaces. Only the phi nodes after the loop tell."""
    slots: dict[int, int] = {}
    for item in loop.users:
        for phi in (user for user in item.users if api_name(user.target) == "_phi" and user.args[1] is item):
            free = [slot for slot, node in enumerate(arguments) if node is phi.args[0] and slot not in slots.values()]
            slots.update({item.args[1]: free[0]} if free else {})
    if len(slots) != count:
        raise UnsupportedError("a loop can only carry a variable that was a tensor before it")
    return [slots[output] for output in range(count)]


def _with(args: Sequence[Any], slots: Sequence[int], carried: Carried) -> list[Any]:
    replaced = dict(zip(slots, carried, strict=True))
    return [replaced.get(slot, value) for slot, value in enumerate(args)]


def _truth(test: Any) -> Tensor:
    tensor = to_tensor(test)
    if tensor.numel != 1:
        raise UnsupportedError("a condition must be a single element; use torch.where to choose lane by lane")
    return tensor
