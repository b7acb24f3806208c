"""Runs a kernel's host code as the Python that it is, with each top-level loop replaced by a native call."""

import ast
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from confluir.frontends.helion.internals import BoundView, line_of
from confluir.frontends.helion.parameters import RANDOM_SEED
from confluir.helion.configs import block_sizes_of
from confluir.helion.launcher import Launcher


def compile_config(bound_kernel: Any, config: Any) -> Callable[..., Any]:
    view = BoundView(bound_kernel)
    config = view.complete(config)
    launchers = [Launcher(view, grid, config) for grid in view.grids()]
    function = bound_kernel.kernel.fn
    rewriter = _Rewriter(view, config, launchers)

    # Helion's expressions for sizes may name these two modules, whatever the kernel's file imports.
    names = {"torch": torch, "math": math, **view.host_names(), RANDOM_SEED: _random_seed}
    names |= {f"_confluir_launch_{number}": launcher for number, launcher in enumerate(launchers)}
    # A constexpr is the value that the kernel was bound with, and not the wrapper that a caller may pass.
    parameters = [
        f"_{name}_given" if name in view.host_names() else name for name in inspect.signature(function).parameters
    ]
    factory: Any = ast.parse(
        f"def make({', '.join(names)}):\n def kernel({', '.join(parameters)}): pass\n return kernel"
    )
    inner = factory.body[0].body[0]
    inner.name = factory.body[0].body[1].value.id = function.__name__ if function.__name__.isidentifier() else "kernel"
    inner.body = [rewriter.copy(statement) for statement in view.host_statements()]
    scope: dict[str, Any] = {}
    exec(
        compile(ast.fix_missing_locations(factory), function.__code__.co_filename, "exec"), function.__globals__, scope
    )
    kernel = scope["make"](**names)
    kernel.__defaults__ = function.__defaults__
    return kernel


def _random_seed(_: int) -> int:
    """From torch's generator, so that `torch.manual_seed` makes a kernel's random numbers repeat."""
    return int(torch.randint(1 << 62, ()))


class _Rewriter:
    """Copies Helion's annotated syntax tree into a plain one that keeps the user's line numbers."""

    def __init__(self, view: BoundView, config: Any, launchers: list[Launcher]) -> None:
        self._view, self._config, self._launchers = view, config, iter(enumerate(launchers))
        self._sizes = block_sizes_of(view, config)

    def copy(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.copy(item) for item in node]
        if not isinstance(node, ast.AST):
            return node
        plain = self._replacement(node)
        if plain is None:
            plain = getattr(ast, type(node).__name__)(
                **{name: self.copy(value) for name, value in ast.iter_fields(node)}
            )
        if hasattr(node, "_location") and (line := line_of(node)) and "lineno" in plain._attributes:
            for part in (part for part in ast.walk(plain) if not hasattr(part, "lineno")):
                vars(part).update(lineno=line[1], end_lineno=line[1], col_offset=0, end_col_offset=0)
        return plain

    def _replacement(self, node: ast.AST) -> Any:
        if self._view.is_grid(node):
            number, launcher = next(self._launchers)
            call = ast.parse(f"_confluir_launch_{number}({', '.join(launcher.sources)})").body[0]
            for part in ast.walk(call):
                vars(part).pop("lineno", None)
            return call
        if not isinstance(node, ast.Call) or (found := self._view.host_call(node)) is None:
            return None
        kind, subject = found
        if kind == "specialize":
            return self.copy(node.args[0])
        return ast.Constant(
            self._sizes.get(subject, 1) if kind == "block" else self._config[subject] if kind == "tunable" else None
        )
