"""Makes a program functional, refusing the kinds of state that an executable could not keep as the source does."""

import copy
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import torch
from torch.export.graph_signature import OutputKind
from torch.fx.experimental import _config as shape_config

from confluir import progress
from confluir.errors import CompileError, UnsupportedError
from confluir.frontends.torch.decompositions.table import decompose
from confluir.frontends.torch.importing.program import stored_tensor
from confluir.frontends.torch.sandbox.isolation import STATE_ADVICE
from confluir.frontends.torch.substitutes.idle_dropout import without_idle_dropouts
from confluir.frontends.torch.tracing.tracer import WEIGHT_PREFIX
from confluir.frontends.torch.training_mode import check_training_mode
from confluir.runtime.arrays import TORCH
from confluir.runtime.updates import overlap


def functional(exported: Any, reassigned: Collection[str] = ()) -> Any:
    progress.stage("making the program functional")
    check_training_mode(exported)
    stored = _used_tensors(exported)
    for name in stored.keys() & reassigned:
        raise UnsupportedError(f"the attribute {name!r} is read and then replaced, so it is state; {STATE_ADVICE}")
    try:
        program = _decomposed(exported)
    except CompileError as error:
        if mutated := re.search(r"Constant (\S+) is mutated", str(error)):
            what = repr(mutated[1].removeprefix(WEIGHT_PREFIX)) if "lifted_" not in mutated[1] else "from outside"
            raise UnsupportedError(f"the tensor {what} is updated in place, so it is state; {STATE_ADVICE}") from None
        if "expected compiled_fn to be GraphModule" in str(error):  # how torch fails on updates of shared memory
            _require_unshared(stored, stored)
        raise
    updated = [spec.target.removeprefix(WEIGHT_PREFIX) for spec in program.graph_signature.output_specs if spec.target]
    _require_unshared(stored.keys() & updated, stored)
    return program


def _decomposed(exported: Any) -> Any:
    """torch writes the names of weights into Python source, where a quote or a newline breaks it."""
    program = _renamed(exported, partial(quote, safe=""))
    program._graph_module = without_idle_dropouts(program.graph_module)
    with shape_config.patch(backed_size_oblivious=True):
        return _renamed(decompose(program), unquote)


def _renamed(program: Any, rename: Callable[[str], str]) -> Any:
    """A copy with other names for the stored tensors, since another thread may be using the user's program."""
    program = copy.copy(program)
    signature = program._graph_signature = copy.deepcopy(program.graph_signature)
    updated = [spec for spec in signature.output_specs if spec.kind is not OutputKind.USER_INPUT_MUTATION]
    for spec in [*signature.input_specs, *updated]:
        spec.target = spec.target and rename(spec.target)
    program._state_dict = {rename(name): value for name, value in program.state_dict.items()}
    program._constants = {rename(name): value for name, value in program.constants.items()}
    return program


def _used_tensors(program: Any) -> dict[str, torch.Tensor]:
    used = {node.name for node in program.graph.nodes if node.op == "placeholder" and node.users}
    specs = [spec for spec in program.graph_signature.input_specs if spec.target and spec.arg.name in used]
    stored = {spec.target.removeprefix(WEIGHT_PREFIX): stored_tensor(program, spec) for spec in specs}
    return {name: x for name, x in stored.items() if torch.is_tensor(x) and x.is_cpu and x.layout == torch.strided}


def _require_unshared(updated: Collection[str], stored: dict[str, torch.Tensor]) -> None:
    """The program takes stored tensors to be apart, so an update of one would not show in another."""
    for name in updated:
        for other, tensor in stored.items():
            if other != name and overlap(TORCH.footprint(stored[name]), TORCH.footprint(tensor)):
                raise UnsupportedError(f"{name!r} shares its memory with {other!r}, and one is updated in place")
