"""Runs the source on SSA values, until the ranges of the dynamic sizes have settled."""

import threading
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.errors import CompileError, Error, InputError, UnsupportedError
from confluir.frontends.call import ExampleCall, Nesting
from confluir.frontends.captured import Captured
from confluir.frontends.dynamic import Requests, read_requests
from confluir.frontends.edits import ArgumentWatch
from confluir.frontends.probing.dataflow import Dataflow, outcome_of
from confluir.frontends.probing.probe import Probe, capture_like_example
from confluir.frontends.shielding import Shield
from confluir.ir.builder import Builder
from confluir.ir.tensor import Tensor as Value
from confluir.pi.capture.assembly import Assembly
from confluir.pi.capture.dataflow import dataflow_of
from confluir.pi.capture.modules import ModuleWatch
from confluir.pi.capture.sizes import DynamicSizes
from confluir.pi.core.errors import OperandError, ScopeEnded, user_line
from confluir.pi.core.execution import tensor_of
from confluir.pi.core.recording import Recording
from confluir.pi.core.symbolic import Scalar, SymInt, wrap
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.module import Module
from confluir.runtime.adapters import Adapter, default_adapter
from confluir.runtime.assumptions import Layout
from confluir.runtime.signature import Signature, Spec

_ONE_AT_A_TIME = threading.RLock()


def example_call(source: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> ExampleCall:
    return ExampleCall(source.forward if isinstance(source, Module) else source, args, kwargs, _NESTING)


def capture_callable(
    source: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Captured:
    call = example_call(source, args, kwargs)
    requests = read_requests(call, dynamic_shapes)
    return capture_like_example(call, lambda call: _capture(source, call, requests))


def _capture(source: Callable[..., Any], call: ExampleCall, requests: Requests) -> Captured:
    probe, sizes = Probe(source, call, requests), DynamicSizes(call.names, call.leaves, requests)
    assembly = _settled(source, call, sizes)
    captured = assembly.captured

    def rehearse(varied: ExampleCall, unknown_layouts: Collection[int] = (), guess: bool = False) -> Dataflow:
        with _ONE_AT_A_TIME, Shield(Module) as shield:
            for _ in range(varied.variation.earlier_calls):
                _trace(source, varied, sizes, shield)
            return dataflow_of(_trace(source, varied, sizes, shield, unknown_layouts, guess)[1].captured)

    traced = dataflow_of(captured)
    traced.changes_attributes = assembly.changes_attributes
    guesses = (False, True) if probe.reaches_code_with("is_contiguous") else (False,)
    probed = probe.signature(traced, rehearse, _layouts(call, traced, rehearse, guesses), "numpy")
    return replace(captured, unit=replace(captured.unit, signature=replace(captured.unit.signature, **probed.nesting)))


def _layouts(
    call: ExampleCall,
    traced: Dataflow,
    rehearse: Callable[[ExampleCall, Collection[int], bool], Dataflow],
    guesses: Sequence[bool],
) -> list[Layout]:
    """Where pi does not know a tensor's layout, it refuses what depends on that. `is_contiguous` only guesses."""

    def cause(positions: Collection[int]) -> str | None:
        try:
            runs = [rehearse(call, positions, guess) for guess in guesses]
        except Error as error:
            return f"the code at {getattr(error, 'line', None) or 'an unknown line'}"
        expected = outcome_of(traced, repr, {}, {})
        return None if all(outcome_of(run, repr, {}, {}) == expected for run in runs) else "the source"

    ranks = {position: leaf.ndim for position, leaf in enumerate(call.leaves) if getattr(leaf, "ndim", 0)}
    if not ranks or cause(ranks) is None:
        return []
    alone = {position: found for position in ranks if (found := cause([position]))}
    causes = alone or dict.fromkeys(ranks, "the source")
    return [Layout(call.paths[n], "spacing", found, tuple(range(ranks[n]))) for n, found in causes.items()]


def _settled(source: Callable[..., Any], call: ExampleCall, sizes: DynamicSizes) -> Assembly:
    while True:
        try:
            with _ONE_AT_A_TIME, Shield(Module) as shield:
                recording, assembly = _trace(source, call, sizes, shield)
                if sizes.learn(recording.guard_lines, recording.fixed):
                    continue
                if kept := assembly.keep_only_what_varies():
                    _require_unread(source, call, sizes, shield, kept)
                return assembly
        except OperandError:
            if not (sizes.exclude_empty() or sizes.make_optional_ones_static()):
                raise


def _trace(
    source: Callable[..., Any],
    call: ExampleCall,
    sizes: DynamicSizes,
    shield: Shield,
    unknown_layouts: Collection[int] = (),
    guesses_contiguous: bool = False,
) -> tuple[Recording, Assembly]:
    """For as long as the shield lasts, the modules keep what the source has assigned to them."""
    specs = [_spec(*pair, sizes.shape_of(n)) for n, pair in enumerate(zip(call.names, call.leaves, strict=True))]
    builder = Builder(specs)
    recording = Recording(builder, sizes.examples)
    modules = ModuleWatch(source, recording.first_serial, shield)
    recording.watch, recording.guesses_contiguous = modules.add, guesses_contiguous
    with builder, recording:
        inputs = [tensor_of(recording, x) if isinstance(x, Value) else wrap(x) for x in builder.arguments]
        storages = [x._storage if isinstance(x, Tensor) else None for x in inputs]
        for position in unknown_layouts:
            inputs[position]._storage.is_row_major = False
        arguments = call.around(inputs)
        watch = ArgumentWatch(call, arguments)
        outputs = watch.outputs(_called(source, *call.spread(arguments)))
        signature = Signature(call.positional, call.trees, tuple(specs), outputs.results, call.defaults)
        assembly = Assembly(recording, modules, replace(signature, edits=outputs.edits), storages, outputs.leaves)
    return recording, assembly


def _called(source: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return source(*args, **kwargs)
    except Error:
        raise
    except Exception as error:
        line = user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise CompileError(f"the source raised {type(error).__name__} at {line}: {error}") from error


def _require_unread(
    source: Callable[..., Any], call: ExampleCall, sizes: DynamicSizes, shield: Shield, names: Sequence[str]
) -> None:
    """A second call shows whether what the first left in attributes is only for inspection, or is state."""
    try:
        _trace(source, call, sizes, shield)
    except ScopeEnded as error:
        raise UnsupportedError(
            f"the source keeps a tensor in {', '.join(names)} for its next call, which uses it at {error.line}."
            " Keep such state in a buffer of its own with a fixed shape, or pass it in and return it"
        ) from None


def _spec(name: str, example: Any, sizes: tuple[Any, ...]) -> Spec:
    if isinstance(example, int):
        return Spec(name, dtypes.int64, (), sizes[0])
    return Spec(name, dtypes.lookup(example.dtype.name), sizes)


def _as_example(name: str, leaf: Any) -> Any:
    if isinstance(leaf, SymInt | Scalar) or (isinstance(leaf, Tensor) and not leaf._has_data):
        raise InputError(f"input {name!r}: expected a NumPy array, got a value of another capture")
    if isinstance(leaf, np.ndarray) and leaf.dtype.name not in [dtype.name for dtype in dtypes.ALL]:
        raise UnsupportedError(f"input {name!r}: the dtype {leaf.dtype} is not supported in pi")
    return leaf


def _adapter_of(value: Any) -> Adapter | None:
    if type(value).__module__.startswith("torch") and hasattr(value, "numpy"):
        raise InputError("a pi source takes NumPy arrays as its example, not torch tensors; pass tensor.numpy()")
    return None if isinstance(value, dtypes.DType) else default_adapter(value)


_NESTING = Nesting(np.ndarray | Tensor | SymInt | Scalar, _as_example, _adapter_of)
