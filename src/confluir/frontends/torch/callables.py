"""Captures modules and functions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._dynamo import OptimizedModule
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from confluir.errors import CompileError, Error, InputError, UnsupportedError
from confluir.frontends.call import ExampleCall
from confluir.frontends.captured import Captured
from confluir.frontends.dynamic import Request, Requests, sizes_of
from confluir.frontends.probing.probe import Probe, capture_like_example
from confluir.frontends.torch.decompositions.single_ops import decompose_singly
from confluir.frontends.torch.importing.nodes import NodeImporter
from confluir.frontends.torch.importing.program import import_program
from confluir.frontends.torch.sandbox.caches import fakes_removed_afterwards
from confluir.frontends.torch.sandbox.conversions import keep_conversions_symbolic
from confluir.frontends.torch.sandbox.isolation import alone_and_quiet
from confluir.frontends.torch.sizes.dynamic_shapes import requests_for
from confluir.frontends.torch.sizes.guards import assume_guards, assume_guards_of_decompositions
from confluir.frontends.torch.sizes.table import LEAST_TRACED, SizeTable
from confluir.frontends.torch.structure import example_call
from confluir.frontends.torch.tracing.small_sizes import SmallSizes, admit_small_sizes, require_same_when_static
from confluir.frontends.torch.tracing.state import functional
from confluir.frontends.torch.tracing.tracer import WEIGHT_PREFIX, Example, Run, Tracer
from confluir.frontends.torch.watching.assumptions import probed_signature
from confluir.runtime.signature import Signature

_SMALL_EXAMPLE_ADVICE = "give an example whose dynamic sizes are at least 2, or make the small ones static"


def capture_callable(
    source: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    importer_type: type[NodeImporter] = NodeImporter,
    *,
    is_own_call: bool = False,
) -> Captured:
    """`is_own_call` is for a function of ours, which only ever gets dense, distinct tensors in the example's nesting.

    That spares most of the further runs, each of which takes as long as the trace.
    """
    if isinstance(source, OptimizedModule):  # torch.compile's wrapper hides the signature, and renames the weights
        source = source._orig_mod
    call = example_call(source, args, kwargs)
    requests = requests_for(source, call, dynamic_shapes)
    with alone_and_quiet(), fakes_removed_afterwards(source, call.arguments), ExitStack() as undo:
        capture = partial(_first_capture, source, requests, importer_type, is_own_call)
        while True:
            try:
                return capture_like_example(call, capture)
            except UnsupportedError as error:
                cause = error.__cause__
                if not (isinstance(cause, GuardOnDataDependentSymNode) and keep_conversions_symbolic(cause, undo)):
                    raise


def _first_capture(
    source: Callable[..., Any], requests: Requests, importer_type: type[NodeImporter], is_own: bool, call: ExampleCall
) -> Captured:
    failures = []
    # A size such as that of `x[-2::2]` is 1 without torch being able to prove it; then only the example can tell.
    for oblivious in (True, False) if any(requests) else (True,):
        for attempt in _attempts(call, requests):
            try:
                tracer = Tracer(source, call, oblivious=oblivious)
                probe = None if is_own else Probe(source, call, attempt, tracer.held_tensors())
                return _capture(tracer, probe, call, attempt, importer_type)
            except Error as error:
                failures += [error] if oblivious else []
        if not isinstance(failures[-1].__cause__, RuntimeError):
            break
    raise failures[-1]


def _attempts(call: ExampleCall, requests: Requests) -> Iterator[Requests]:
    """A size of 0 or 1 that need not be dynamic may be there to broadcast, and then it cannot grow."""
    yield requests
    fewer = [
        {dim: request for dim, request in dims.items() if request.required or sizes_of(leaf)[dim] >= LEAST_TRACED}
        for leaf, dims in zip(call.leaves, requests, strict=True)
    ]
    if fewer != list(requests):
        yield fewer


def _trace(
    tracer: Tracer, call: ExampleCall, requests: Requests, *, is_own_call: bool = False
) -> tuple[Any, Run, SizeTable, SmallSizes]:
    examples = _examples(call, requests)
    try:
        exported, run = tracer.trace(examples)
    except CompileError as error:
        if _are_grown(examples, call):
            error.args = (f"{error}\nDynamic sizes of 0 and 1 were made 2 for tracing; {_SMALL_EXAMPLE_ADVICE}",)
        raise
    _require_dynamic(run, call.names, requests)
    program = exported
    if run.reassigned or not decompose_singly(exported, is_own_call=is_own_call):
        exported.graph_module.recompile()
        program = functional(exported, run.reassigned)

    sizes = SizeTable(program, call.names, requests)
    assume_guards(sizes, exported, {"leaves": [node.meta["val"] for node in sizes.inputs]})
    assume_guards_of_decompositions(sizes)
    sizes.tighten()
    return program, run, sizes, admit_small_sizes(tracer, run, sizes, together=is_own_call)


def _capture(
    tracer: Tracer, probe: Probe | None, call: ExampleCall, requests: Requests, importer_type: type[NodeImporter]
) -> Captured:
    program, run, sizes, small = _trace(tracer, call, requests, is_own_call=probe is None)
    if small.has_other_shapes_when_empty:
        with suppress(Error):
            again = _trace(tracer.from_zero(), call, requests)
            if again[-1].admitted > small.admitted:
                tracer, (program, run, sizes, _) = tracer.from_zero(), again
    examples = _examples(call, requests)
    has_text = any(isinstance(part.value, str) for _, part in run.outputs.results.walk(()))
    if probe is not None and any(requests) and (has_text or probe.reaches_code_with("type")):
        require_same_when_static(tracer, run, examples)
    if probe is None:
        signature = Signature(call.positional, call.trees, (), run.outputs.results, call.defaults, framework="torch")
    else:
        signature = probed_signature(probe, call, run, partial(tracer.rehearse, examples))
    signature = replace(signature, guards=sizes.guards())
    captured = import_program(program, signature, sizes, WEIGHT_PREFIX, importer_type)
    try:
        example_sizes = captured.unit.signature.bind([tuple(sizes_of(leaf)) for leaf in call.leaves])
    except InputError as error:
        if not _are_grown(examples, call):
            raise CompileError(f"the example is beyond what the compiled program could take: {error}") from None
        problem = f"the source treats the example unlike larger sizes ({error})"
        raise CompileError(f"{problem}; {_SMALL_EXAMPLE_ADVICE}") from None
    return replace(captured, example_sizes=example_sizes)


def _examples(call: ExampleCall, requests: Requests) -> list[Example]:
    """With dynamic sizes grown to where torch.export does not take them for constants."""
    everywhere = [request for dims in requests for request in dims.values()]

    def grown(size: int, request: Request) -> int:
        n = request.solve(size)
        related = [other for other in everywhere if other.name == request.name] if request.name else [request]
        while any(other.size(n) < LEAST_TRACED for other in related):
            n += 1
        return request.size(n)

    examples = []
    for leaf, dims in zip(call.leaves, requests, strict=True):
        shape = [grown(size, dims[dim]) if dim in dims else size for dim, size in enumerate(sizes_of(leaf))]
        meanings = {
            dim: request.name and (request.name, request.slope, request.offset) for dim, request in dims.items()
        }
        examples.append(Example.like(leaf, shape, meanings))
    return examples


def _are_grown(examples: Sequence[Example], call: ExampleCall) -> bool:
    return [sizes_of(example.value) for example in examples] != list(map(sizes_of, call.leaves))


def _require_dynamic(run: Run, names: Sequence[str], requests: Requests) -> None:
    for name, value, dims in zip(names, run.inputs, requests, strict=True):
        for dim, request in dims.items():
            size = sizes_of(value)[dim]
            if request.required and not (isinstance(size, torch.SymInt) and size.node.expr.free_symbols):
                what = f"dimension {dim} of {name!r}" if isinstance(value, torch.Tensor) else repr(name)
                line = run.log.line_that_fixed(size)
                raise CompileError(f"{what} cannot be dynamic: the code{f' at {line}' if line else ''} fixes its value")
