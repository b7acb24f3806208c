"""Runs a source under torch.export, leaving it as it was."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true, sym_eq

from confluir import progress
from confluir.errors import Error, UnsupportedError
from confluir.frontends.call import ExampleCall
from confluir.frontends.edits import ArgumentWatch, Outputs
from confluir.frontends.torch.sandbox import owners
from confluir.frontends.torch.sandbox.confinement import replaced_here
from confluir.frontends.torch.sandbox.failures import class_for
from confluir.frontends.torch.sandbox.isolation import CountOperations, ProtectRealTensors
from confluir.frontends.torch.sandbox.number_classes import symbols_as_numbers
from confluir.frontends.torch.sandbox.source_lines import RecordSourceLines, line_of
from confluir.frontends.torch.sizes.empty_sizes import sizes_from_zero
from confluir.frontends.torch.sizes.shared_symbols import symbols_shared
from confluir.frontends.torch.substitutes.detection import detectors_without_branches
from confluir.frontends.torch.substitutes.sequences import accept_packed_sequences, padding_without_branches
from confluir.frontends.torch.substitutes.table import UseSubstitutes
from confluir.frontends.torch.tracing.unused_lookups import keep_unused_lookups
from confluir.frontends.torch.training_mode import JudgeDraws
from confluir.frontends.torch.watching.body_questions import questions_kept_in_bodies
from confluir.frontends.torch.watching.call_log import CallLog
from confluir.frontends.torch.watching.layout_questions import Question
from confluir.frontends.torch.watching.layouts import LayoutWatch
from confluir.runtime.assumptions import Placement, dense_strides

WEIGHT_PREFIX = "owner."


@dataclass(frozen=True)
class Example:
    """A tensor or an integer to trace with, and those of its sizes that are to stay symbolic."""

    value: Any
    dynamic: Mapping[int, Hashable]  # by dimension; sizes with the same entry are equal, unless that is None

    @staticmethod
    def like(value: Any, shape: Sequence[int], dynamic: Mapping[int, Hashable]) -> "Example":
        """Export reads no data, and would merge two inputs that are one object."""
        blank = torch.empty(shape, dtype=value.dtype, device="cpu") if isinstance(value, torch.Tensor) else shape[0]
        return Example(blank, dynamic)

    def placed(self, placement: Placement | None) -> Any:
        """The value, laid out like that. With dynamic sizes only the order of a dense tensor can be kept."""
        if placement is None:
            return self.value
        shape, strides, offset = placement
        if self.dynamic or shape != self.value.shape:
            if not placement.is_spaced_by(dense_strides(shape, placement.order)):
                return self.value
            shape, strides, offset = self.value.shape, dense_strides(self.value.shape, placement.order), 0
        if min(strides, default=0) < 0:  # as NumPy allows
            return self.value
        span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        return self.value.new_empty(0).set_(self.value.new_empty(span).untyped_storage(), offset, shape, strides)

    def for_torch(self) -> Any:
        # Under any stricter request export fails on limits that we can find out and check for ourselves.
        dims = dict.fromkeys(self.dynamic, Dim.AUTO)
        return (dims if isinstance(self.value, torch.Tensor) else dims.get(0)) or None


@dataclass(frozen=True)
class Run:
    """One run of the source on fake tensors."""

    inputs: tuple[Any, ...]
    outputs: Outputs
    log: CallLog
    layouts: LayoutWatch
    reassigned: frozenset[str]  # the tensor attributes that it replaced, except by updating a buffer


class _Rehearsed(Exception):
    """Ends an export of which only the run is wanted."""


class _Flat(torch.nn.Module):
    """Takes and returns leaves alone, so that torch.export need not know the classes around them."""

    def __init__(self, owner: torch.nn.Module, run: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__()
        self.owner, self.run = owner, run

    def forward(self, *leaves: Any) -> Any:
        return self.run(leaves)


class Tracer:
    def __init__(self, source: Callable[..., Any], call: ExampleCall, *, oblivious: bool) -> None:
        self._source, self._call, self._oblivious = source, call, oblivious
        self._owner = owners.owner_of(source, call.arguments)
        self._is_from_zero = False

    def held_tensors(self) -> dict[str, torch.Tensor]:
        return owners.held_tensors(self._owner)

    def from_zero(self) -> "Tracer":
        """One to which a dynamic size may be 0. That makes the lengths of slices dynamic, so it is a second choice."""
        other = copy.copy(self)
        other._is_from_zero = True
        return other

    def trace(self, examples: Sequence[Example]) -> tuple[Any, Run]:
        """The exported program, which cannot be called until it is recompiled, and the run that it records."""
        runs, graphs, recompile = [], [], GraphModule.recompile

        def forward(leaves: Sequence[Any]) -> tuple[Any, ...]:
            mode: Any = get_proxy_mode()
            graphs.append(mode.tracer.graph)
            runs.append(self._run(leaves, self._call, None, lines=True))
            return tuple(map(_without_views_by_data, runs[0].outputs.leaves))

        progress.stage("tracing")
        # After each of its passes, export would write the whole graph out as Python and compile that.
        with replaced_here(GraphModule, "recompile", lambda each: None if each.graph in graphs else recompile(each)):
            exported = self._export(forward, examples)
        keep_unused_lookups(exported.graph)
        return exported, runs[0]

    def rehearse(
        self, examples: Sequence[Example], call: ExampleCall | None = None, denied: frozenset[Question] | None = None
    ) -> Run:
        """A run as `trace` would make it, without the cost of building a graph; or one on a variation of the call."""
        runs, varied = [], call or self._call

        def forward(leaves: Sequence[Any]) -> None:
            with disable_proxy_modes_tracing():
                for _ in range(1 + varied.variation.earlier_calls):
                    runs.append(self._run(leaves, varied, denied, lines=False))
            raise _Rehearsed

        progress.stage("checking the trace")
        with contextlib.suppress(_Rehearsed):
            self._export(forward, examples)
        return runs[-1]

    def _export(self, forward: Callable[[Sequence[Any]], Any], examples: Sequence[Example]) -> Any:
        placements = map(self._call.variation.placements.get, self._call.paths)
        values = tuple(map(Example.placed, examples, placements))
        is_dynamic = any(example.dynamic for example in examples)
        shapes = {"leaves": tuple(example.for_torch() for example in examples)} if is_dynamic else None
        try:
            # Oblivious of the example's sizes, torch takes no shortcut that holds for some sizes alone.
            with (
                owners.restored_afterwards(self._owner),
                torch.no_grad(),
                questions_kept_in_bodies(),
                shape_config.patch(backed_size_oblivious=self._oblivious),
                symbols_shared([example.dynamic for example in examples]),
                sizes_from_zero() if self._is_from_zero else contextlib.nullcontext(),
            ):
                return torch.export.export(_Flat(self._owner, forward), values, dynamic_shapes=shapes, strict=False)
        except (Error, _Rehearsed):
            raise
        except Exception as error:
            message = str(error).partition("\nThe error above occurred")[0].strip()
            for position, name in enumerate(self._call.names):
                message = message.replace(f"L['leaves'][{position}]", name)
            where = f" at {line}" if (line := line_of(error)) else ""
            raise class_for(error)(f"tracing failed{where}: {type(error).__name__}: {message}") from error

    def _run(self, leaves: Sequence[Any], call: ExampleCall, denied: frozenset[Question] | None, *, lines: bool) -> Run:
        owner = self._owner
        accept_packed_sequences(owner.modules())
        held = owners.held_tensors(owner)
        arguments = call.around(leaves, held)
        args, kwargs = call.spread(arguments)
        watch = ArgumentWatch(call, arguments)
        attributes = owners.attribute_state(owner)
        log, layouts = CallLog(leaves, held), LayoutWatch(leaves, denied)
        # The mode entered last sees a call first, and so has the user's frames right above it.
        modes: list[Any] = [CountOperations(), UseSubstitutes(), JudgeDraws(), ProtectRealTensors()]
        modes += [layouts, log, *[RecordSourceLines()] * lines]
        try:
            with (
                symbols_as_numbers(),
                detectors_without_branches(),
                padding_without_branches(),
                contextlib.ExitStack() as stack,
            ):
                for mode in modes:
                    stack.enter_context(mode)
                result = self._source(*args, **kwargs)
        except GuardOnDataDependentSymNode as error:
            where, advice = line_of(error) or "an unknown line", "use tensor ops such as torch.where instead"
            raise UnsupportedError(f"Python code at {where} depends on the value of a tensor; {advice}") from error
        outputs = watch.outputs(result)
        now = owners.held_tensors(owner)
        reassigned = {name: now.get(name) for name, tensor in held.items() if now.get(name) is not tensor}
        log.finish(outputs, now)
        log.changes_attributes = attributes != owners.attribute_state(owner)
        layouts.finish([outputs.leaves, leaves, now])
        buffers = [name for name, buffer in owner.named_buffers() if name in reassigned and _fits(buffer, held[name])]
        if buffers:
            outputs = _assign_in_place([(held[name], now[name]) for name in buffers], outputs)
        return Run(tuple(leaves), outputs, log, layouts, frozenset(reassigned).difference(buffers))


def _without_views_by_data(leaf: Any) -> Any:
    """torch makes a view of an updated tensor again if it is a result, and then loses track of its sizes."""
    is_view = isinstance(leaf, torch.Tensor) and leaf._is_view()
    return leaf.clone() if is_view and symbolic_shapes.free_unbacked_symbols(leaf) else leaf


def _fits(new: torch.Tensor, old: torch.Tensor) -> bool:
    return new.dtype == old.dtype and statically_known_true(sym_eq(new.shape, old.shape))


def _assign_in_place(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], outputs: Outputs) -> Outputs:
    """Export drops `self.buffer = value` in any module but the root, and says nothing."""
    # Any of these may be a view of an old buffer.
    leaves = tuple(leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in outputs.leaves)
    for old, new in [(old, new.clone()) for old, new in pairs]:
        old.copy_(new)
    return replace(outputs, leaves=leaves)
