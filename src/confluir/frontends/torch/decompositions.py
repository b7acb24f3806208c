"""Makes an exported program functional, and lets torch decompose the ops that have no rule of ours."""

import warnings
from operator import attrgetter
from typing import Any

import torch
from torch._decomp import get_decompositions

from confluir.errors import CompileError
from confluir.lowering.registry import ops_with_rules

# Of torch's other decompositions, many only rename an op to a prim that we lack too, or are not functional.
_BEYOND_CORE = (
    "_addmm_activation",
    "_batch_norm_no_update",
    "_batch_norm_with_update_functional",
    "_native_batch_norm_legit_functional",
    "native_batch_norm",
    "tril_indices",
    "triu_indices",
)
# A tensor is a value to us, so these are the views that they are named after.
_COPIES = (
    *("as_strided_copy.default", "narrow_copy.default", "permute_copy.default", "view_copy.default"),
    *("select_copy.int", "slice_copy.Tensor", "split_copy.Tensor", "unbind_copy.int"),
)


def name_of(op: Any) -> str:
    return str(op).removesuffix(".default")


def decompose(exported: Any) -> Any:
    ruled = ops_with_rules()
    table = {op: function for op, function in (_core(exported) | _beyond_core()).items() if name_of(op) not in ruled}
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore", FutureWarning)  # torch trips over its own deprecations
            return exported.run_decompositions(table)
    except Exception as error:
        raise CompileError(f"torch could not make the program functional: {error}") from error


def _core(exported: Any) -> dict[Any, Any]:
    """Gathering those of other libraries is slow, so do it only for a program that uses one."""
    table = torch.export.default_decompositions()
    uses_others = any(getattr(node.target, "namespace", "aten") != "aten" for node in exported.graph.nodes)
    return table.materialize() if uses_others else table.decomp_table


def _beyond_core() -> dict[Any, Any]:
    chosen = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE])
    views = {
        attrgetter(name)(torch.ops.aten): attrgetter(name.replace("_copy", ""))(torch.ops.aten) for name in _COPIES
    }
    return views | {op: function for op, function in chosen.items() if not op._schema.is_mutable}
