"""Makes an exported program functional, and lets torch decompose the ops that have no rule of ours."""

import warnings
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._export import config as export_config
from torch._higher_order_ops import effects
from torch.utils._pytree import tree_map

from confluir.errors import CompileError
from confluir.frontends.torch.decompositions import bags, margin_loss, narrow_products
from confluir.frontends.torch.decompositions.attention_gradients import attention_backward
from confluir.frontends.torch.sandbox.confinement import replaced_here
from confluir.lowering.registry import ops_to_leave_whole, ops_with_native_rules, ops_with_rules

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
_NORMALIZATIONS = (
    *("native_layer_norm.default", "native_group_norm.default"),
    *("_native_batch_norm_legit.no_stats", "_native_batch_norm_legit_no_training.default"),
)
_UPDATING_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_functional.default


def name_of(op: Any) -> str:
    return str(op).removesuffix(".default")


def table_for(exported: Any) -> dict[Any, Any]:
    ruled = ops_to_leave_whole()
    table = {op: function for op, function in (_core(exported) | _beyond_core()).items() if name_of(op) not in ruled}
    return table | (bags.DECOMPOSITIONS if bags.uses_all_results(exported.graph) else {})


def decompose(exported: Any) -> Any:
    table = table_for(exported)
    try:
        # The newer wrapper of an op that updates tensors hands it the storages behind them, which a rule cannot take.
        older_wrapper = export_config.patch(enable_auto_functionalized_v2_for_export=False)
        # The check that follows a factorization keeps its place without a token, which cannot pass through a branch.
        without_tokens = replaced_here(effects, "has_effects", lambda op: False)
        with warnings.catch_warnings(), torch.no_grad(), older_wrapper, without_tokens:
            warnings.simplefilter("ignore", FutureWarning)  # torch trips over its own deprecations
            return exported.run_decompositions(table)
    except Exception as error:
        raise CompileError(f"torch could not make the program functional: {error}") from error


def below_autograd() -> dict[Any, Any]:
    """The table for a graph that is traced under autograd, where a copy must not turn into a view."""
    ruled = ops_with_rules() - ops_with_native_rules()  # torch draws the random numbers there
    table = _core_aten_decompositions_post_autograd() | _beyond_core()
    table |= {op: partial(one_by_one, op) for op in _foreach_ops()}
    table |= {op: partial(_copy_of, view) for op, view in _views().items()}
    table = {op: function for op, function in table.items() if name_of(op) not in ruled and not op._schema.is_mutable}
    table[bags.TRAINING] = bags.DECOMPOSITIONS[bags.TRAINING]
    return table | {op: partial(_unmixed, op) for op in attrgetter(*_NORMALIZATIONS)(torch.ops.aten)}


def _unmixed(op: Any, x: torch.Tensor, *others: Any) -> Any:
    """Under autocast a half-precision input meets f32 weights, and fake tensors get the statistics' dtype wrong."""
    if x.element_size() != 2 or not any(getattr(other, "dtype", None) is torch.float32 for other in others):
        return NotImplemented
    result, *statistics = op(x.float(), *others)
    return result.to(x.dtype), *statistics


def one_by_one(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a `_foreach` op as an op for each of its tensors."""
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


@cache
def _foreach_ops() -> list[Any]:
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if "aten::_foreach_" in name]
    return [attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten) for name in names]


def _copy_of(view: Any, *args: Any, **kwargs: Any) -> Any:
    return tree_map(lambda part: part.clone(memory_format=torch.contiguous_format), view(*args, **kwargs))


def _core(exported: Any) -> dict[Any, Any]:
    """Gathering those of other libraries is slow, so do it only for a program that uses one."""
    table = torch.export.default_decompositions()
    uses_others = any(getattr(node.target, "namespace", "aten") != "aten" for node in exported.graph.nodes)
    return table.materialize() if uses_others else table.decomp_table


def _beyond_core() -> dict[Any, Any]:
    chosen = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE])
    chosen[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = attention_backward
    chosen[_UPDATING_BATCH_NORM] = partial(_batch_norm, chosen[_UPDATING_BATCH_NORM])
    chosen[torch.ops.aten.threshold_backward.default] = _threshold_backward
    chosen[torch.ops.aten.multilabel_margin_loss.default] = margin_loss.loss
    chosen[torch.ops.aten.multilabel_margin_loss_forward.default] = margin_loss.loss_and_labels
    chosen |= narrow_products.DECOMPOSITIONS
    return _views() | {op: function for op, function in chosen.items() if not op._schema.is_mutable}


def _batch_norm(
    torchs_own: Any, x: Any, weight: Any, bias: Any, old_mean: Any, old_variance: Any, *options: Any
) -> Any:
    """torch's own trains through `var_mean`, which computes in f64. Eager's kernel needs only f32."""
    training, momentum, eps = options
    if not training:
        return torchs_own(x, weight, bias, old_mean, old_variance, *options)
    wide, dims = x.to(torch.promote_types(x.dtype, torch.float32)), [0, *range(2, x.ndim)]
    per_channel, count = [-1] + [1] * (x.ndim - 2), x.numel() // x.shape[1]
    mean = wide.mean(dims)
    centred = wide - mean.view(per_channel)
    squares = (centred * centred).sum(dims)
    scale = (squares / count + eps).rsqrt()
    result = (wide - mean.view(per_channel)) * (scale if weight is None else scale * weight).view(per_channel)
    result = result if bias is None else result + bias.view(per_channel)
    pairs = (old_mean, mean), (old_variance, squares / (count - 1))
    running = [old * (1 - momentum) + new * momentum for old, new in pairs]
    return result.to(x.dtype), mean.to(x.dtype), scale.to(x.dtype), *running


def _threshold_backward(gradient: Any, x: Any, threshold: Any) -> Any:
    """torch's own keeps the gradient's dtype, where its kernel promotes."""
    dtype = torch.result_type(gradient, x)
    return torch.where(x.to(dtype) <= threshold, 0, gradient.to(dtype))


def _views() -> dict[Any, Any]:
    return {attrgetter(name)(torch.ops.aten): attrgetter(name.replace("_copy", ""))(torch.ops.aten) for name in _COPIES}
