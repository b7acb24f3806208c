"""Makes an exported program functional, and lets torch decompose the ops that have no rule of ours."""

import warnings
from typing import Any

import torch
from torch._decomp import decomposition_table

from confluir.errors import CompileError
from confluir.lowering.registry import ops_with_rules


def name_of(op: Any) -> str:
    return str(op).removesuffix(".default")


def decompose(exported: Any) -> Any:
    ruled = ops_with_rules()
    table = torch.export.default_decompositions()
    for op in list(table.keys()):
        if name_of(op) in ruled:
            table.pop(op)
    try:
        program = _run(exported, table)
    except Exception as error:
        raise CompileError(f"torch could not make the program functional: {error}") from error

    # Beyond the core set torch has reference decompositions, but some only rename an op to a prim that we lack too.
    def unruled(candidate: Any) -> set[Any]:
        targets = {node.target for node in candidate.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
        return {op for op in targets if name_of(op) not in ruled}

    tried: set[Any] = set()
    while remaining := sorted((unruled(program) & decomposition_table.keys()) - tried, key=str):
        op = remaining[0]
        tried.add(op)
        if op.namespace == "aten" and not op.__name__.startswith(("_assert", "sym_")):
            table[op] = decomposition_table[op]
            try:
                attempt = _run(program, table)
            except Exception:  # the op stays, for upstream to lower or for the error to name
                attempt = None
            if attempt is None or any(new.namespace == "prims" for new in unruled(attempt) - unruled(program)):
                table.pop(op)
            else:
                program = attempt
    return program


def _run(program: Any, table: Any) -> Any:
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", FutureWarning)  # torch trips over its own deprecations
        return program.run_decompositions(table.copy())
