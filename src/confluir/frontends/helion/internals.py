"""Reads a bound kernel through Helion's private API. An upgrade should need changes here and in `backend.py` alone."""

import ast
import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import helion
import helion.language as hl
import sympy
import torch
from helion._compiler import variable_origin as origins
from helion._compiler.ast_extension import LoopType
from helion._compiler.compile_environment import (
    CompileEnvironment,
    FixedBlockSizeSource,
    LoopSpecBlockSizeSource,
    _symint_expr,
)
from helion._compiler.indexing_strategy import SubscriptIndexing
from helion._compiler.type_info import BarrierResultType, BlockSizeType, CallableType
from helion.language._decorators import is_api_func

BACKEND = "confluir"

BoundKernel = sys.modules["helion.runtime.kernel"].BoundKernel
_ROLES = {
    origins.BlockSizeOrigin: "size",
    origins.GridOrigin: "begin",
    origins.TileBeginOrigin: "begin",
    origins.TileEndOrigin: "end",
    origins.TileExtentOrigin: "extent",
    origins.TileCountOrigin: "count",
    origins.TileIdOrigin: "id",
}


def is_bound_kernel(value: Any) -> bool:
    return isinstance(value, BoundKernel)


def rebind(bound: Any) -> Any:
    """The same kernel bound for our backend, which leaves Device IR as it was traced."""
    if bound.env.backend_name == BACKEND:
        return bound
    with bound.env:
        examples = [_example(bound.env, argument) for argument in bound.fake_args]
    settings = bound.kernel.settings.copy(backend=BACKEND)
    return helion.Kernel(bound.kernel.fn, configs=bound.kernel.configs, settings=settings).bind(tuple(examples))


def _example(env: Any, fake: Any) -> Any:
    if isinstance(fake, torch.Tensor):
        sizes, strides = ([env.size_hint(size) for size in group] for group in (fake.shape, fake.stride()))
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return torch.empty_strided(sizes, strides, dtype=fake.dtype, device="cpu")
    if isinstance(fake, tuple | list):
        return type(fake)(_example(env, item) for item in fake)
    return env.size_hint(fake) if isinstance(fake, torch.SymInt) else 1.0 if isinstance(fake, torch.SymFloat) else fake


def api_name(target: Any) -> str | None:
    """The name of a function of the device language."""
    return target.__name__ if is_api_func(target) else None


def line_of(node: Any) -> tuple[str, int] | None:
    location = node.meta.get("location") if isinstance(node, torch.fx.Node) else node._location
    return (location.filename, location.lineno) if location else None


@dataclass(frozen=True)
class Grid:
    """A top-level loop. Its bounds are integers or torch's symbols, one for each block."""

    graph: int
    blocks: list[int]
    begins: list[Any]
    ends: list[Any]
    steps: list[Any]
    line: tuple[str, int] | None


class BoundView:
    """What the translation needs to know about a bound kernel."""

    def __init__(self, bound: Any) -> None:
        self.bound, self.name = bound, bound.kernel.name
        self._env, self._host = bound.env, bound.host_function
        self.graphs = self._host.device_ir.graphs

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Helion's helpers find the kernel through thread-local state."""
        if CompileEnvironment.has_current():
            yield
            return
        with self._env, self._host, torch._subclasses.fake_tensor.unset_fake_temporarily():
            yield

    def grids(self) -> list[Grid]:
        with self.active():
            return self._grids()

    def _grids(self) -> list[Grid]:
        traced = self._host.device_ir
        loops = [statement for statement in self._host.body if self.is_grid(statement)]
        found = []
        for loop, graph, blocks in zip(loops, traced.root_ids, traced.grid_block_ids, strict=True):
            given = [argument._type_info.proxy() for argument in loop.iter.args]
            named = {keyword.arg: keyword.value._type_info.proxy() for keyword in loop.iter.keywords}
            begins, ends = (0, given[0]) if len(given) == 1 or given[1] is None else given[:2]
            steps = given[2] if len(given) > 2 else named.get("step")
            columns = [list(x) if isinstance(x, Sequence) else [x] * len(blocks) for x in (begins, ends, steps)]
            found.append(Grid(graph, list(blocks), columns[0], columns[1], columns[2], line_of(loop)))
        return found

    def expression(self, value: Any) -> Any:
        """The sympy form of a number, with what `hl.specialize` has fixed put in."""
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return sympy.sympify(value)
        raw = _symint_expr(value) if isinstance(value, torch.SymInt) else value.node._expr
        on_host = {name: self._env.shape_env.replace(name) for name in raw.free_symbols if self.role(name) is None}
        return self._env.specialize_expr(raw.xreplace(on_host))

    def role(self, name: Any) -> tuple[str, int] | None:
        """What a symbol says about which block; None for one that belongs to the host."""
        origin = getattr(self._host.expr_to_origin.get(name), "origin", None)
        return (_ROLES[type(origin)], origin.block_id) if origin and type(origin) in _ROLES else None

    def block_of(self, size: Any) -> int | None:
        """The block whose size this is."""
        role = self.role(_symint_expr(size)) if isinstance(size, torch.SymInt) else None
        return role[1] if role and role[0] == "size" else None

    def is_counter(self, block: int) -> bool:
        """Whether its loop yields numbers, as `hl.grid` and `range` do, and not tiles."""
        return self.block_of(self._env.block_sizes[block].var) is None

    def is_jagged(self, block: int) -> bool:
        return self._env.is_jagged_tile(block)

    def fixed_size(self, block: int) -> Any:
        """The size that the kernel gives this block, or None if a config has to."""
        info = self._env.block_sizes[block]
        if isinstance(info.block_size_source, FixedBlockSizeSource):
            return info.block_size_source.value
        if isinstance(info.block_size_source, LoopSpecBlockSizeSource):
            return None if block in self.open_blocks() else 1
        return info.size

    def open_blocks(self) -> dict[int, tuple[int, int]]:
        """In the order of `Config.block_sizes`: the least and the largest size of each."""
        return {spec.block_id: (spec.min_size, spec.max_size) for spec in self._env.config_spec.block_sizes}

    def typical(self, size: Any, otherwise: int) -> int:
        """What a size was in the call that bound the kernel."""
        if (block := self.block_of(size)) is not None and block not in self.open_blocks():
            size = self.fixed_size(block)
        is_known = isinstance(size, int) or (isinstance(size, torch.SymInt) and size.node.has_hint())
        return self._env.size_hint(size) if is_known else otherwise

    def length(self, block: int) -> Any:
        return self._env.block_sizes[block].size

    def nests(self) -> list[list[int]]:
        """The blocks of each loop that has an entry in `Config.loop_orders`."""
        return [list(spec.block_ids) for spec in self._env.config_spec.loop_orders]

    def tunables(self) -> Mapping[str, Any]:
        return self._env.config_spec.user_defined_tunables

    def complete(self, config: Any) -> Any:
        """`config` checked, and with defaults for what it leaves out. Keys that tune a GPU are dropped."""
        spec = self._env.config_spec
        kept = ("block_size", "block_sizes", "loop_order", "loop_orders", *spec.user_defined_tunables)
        with self._env:
            return spec.normalized_config(helion.Config(**{key: config[key] for key in kept if key in config}))

    def loop_order(self, blocks: Sequence[int], config: Any) -> list[int]:
        """Positions in `blocks`, outermost first."""
        order = config and self._env.config_spec.loop_orders.config_get(config.loop_orders, blocks[0], None)
        return list(order) if order and len(order) == len(blocks) else list(range(len(blocks)))

    def host_source(self, expression: Any) -> str:
        """Python that computes this in the host function. Raises KeyError if it belongs to the device."""
        parts = [expression] if expression in self._host.expr_to_origin else expression.free_symbols
        if any(self._host.expr_to_origin[part].origin.is_device() or self.role(part) for part in parts):
            raise KeyError(expression)
        return self._host.sympy_expr(expression)

    def indexed_shape(self, tensor: Any, index: Sequence[Any]) -> tuple[list[Any], list[range]]:
        """The shape of `tensor[index]`, and the dimensions of it that each entry of `index` spans."""
        tensors = [entry for entry in index if isinstance(entry, torch.Tensor)]
        is_joint = self._env.should_broadcast_tensor_indexers(index)
        spans: list[range] = []
        for position, entry in enumerate(index):
            if isinstance(entry, torch.Tensor) and is_joint:
                count = len(self._env.tensor_indexer_broadcast_shape(tensors))
                if entry is not tensors[0] or any(earlier is entry for earlier in index[:position]):
                    spans.append(spans[-1])
                    continue
            elif isinstance(entry, torch.Tensor):
                count = len(self._env.tensor_indexer_dims(entry))
            else:
                count = int(entry is None or isinstance(entry, slice) or self.block_of(entry) is not None)
            start = spans[-1].stop if spans else 0
            spans.append(range(start, start + count))
        return SubscriptIndexing.compute_shape(tensor, list(index)), spans

    def host_statements(self) -> list[ast.stmt]:
        return self._host.body

    def host_names(self) -> dict[str, Any]:
        """What host code may name besides its module's globals: aliases of modules, and constexpr arguments."""
        modules = {item.alias: item.value for item in self._host.global_imports.values() if item.alias}
        return {**modules, **self._host.constexpr_args}

    def is_grid(self, node: ast.AST) -> bool:
        return isinstance(node, ast.For) and getattr(node, "_loop_type", None) is LoopType.GRID

    def host_call(self, node: ast.Call) -> tuple[str, Any] | None:
        """For a call that only means something to the compiler: its kind, and what it is about."""
        result, callee = getattr(node, "_type_info", None), getattr(node.func, "_type_info", None)
        if isinstance(result, BlockSizeType) and getattr(callee, "value", None) is hl.register_block_size:
            return "block", result.block_id
        if isinstance(result, BarrierResultType):
            return "barrier", None
        if isinstance(callee, CallableType) and callee.value is hl.register_tunable:
            named: Any = node.args[0] if node.args else next(k.value for k in node.keywords if k.arg == "name")
            return "tunable", named._type_info.as_literal()
        return ("specialize", None) if isinstance(callee, CallableType) and callee.value is hl.specialize else None
