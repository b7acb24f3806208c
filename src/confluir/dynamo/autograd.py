"""Has AOTAutograd turn Dynamo's graph into functional graphs for the forward and the backward pass."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from confluir.dynamo import aliasing, fallback
from confluir.dynamo.dropout import RANDOM_DECOMPOSITIONS
from confluir.dynamo.options import Options
from confluir.dynamo.preparation import losing_their_checks, prepared
from confluir.dynamo.runner import Runner
from confluir.frontends.torch.decompositions.table import below_autograd
from confluir.ir.passes import start_workers


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` names one of Inductor's presets, and changes nothing here."""
    chosen = Options.read(options or {})
    if unchecked := losing_their_checks(module):
        reason = "it is in a branch or a loop, and the graph has a checkpoint; all of the graph runs in eager"
        fallback.report([fallback.refusal_of(node, reason) for node in unchecked], allowed=chosen.fallback)
        return module.forward
    start_workers()
    updates: list[bool] = []

    def forward(graph: torch.fx.GraphModule, _: Sequence[Any], *, needs_gradients: bool) -> Callable[..., Any]:
        if (metadata := getattr(TracingContext.try_get(), "fw_metadata", None)) is None:
            return _boxed(Runner(graph, chosen))
        updates[:] = [given.mutates_data for given in metadata.input_info]
        if needs_gradients:
            return _boxed(Runner(graph, chosen, visible=metadata.num_forward + len(metadata.tokens)))
        return _boxed(Runner(graph, chosen, weights=_weights(graph, metadata) if chosen.pack_weights else ()))

    with prepared(module):
        compiled = aot_autograd(
            inference_compiler=partial(forward, needs_gradients=False),
            fw_compiler=partial(forward, needs_gradients=True),
            bw_compiler=lambda graph, _: _boxed(Runner(graph, chosen)),
            decompositions=below_autograd() | RANDOM_DECOMPOSITIONS,
        )(module, example_inputs)
    if not any(updates):
        return compiled
    return aliasing.guarded(compiled, module, updates, may_fall_back=chosen.fallback)


backend.reset = fallback.forget  # type: ignore[attr-defined]  # torch.compiler.reset calls it


def _weights(module: torch.fx.GraphModule, metadata: Any) -> list[int]:
    # Tokens for effects stand before the inputs that the metadata counts.
    shift = len(module.graph.find_nodes(op="placeholder")) - len(metadata.input_info)
    return [shift + n for n in metadata.static_input_indices if not metadata.input_info[n].mutates_data]


def _boxed(runner: Runner) -> Callable[[list[Any]], Any]:
    def call(arguments: list[Any]) -> Any:
        return runner(*arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
