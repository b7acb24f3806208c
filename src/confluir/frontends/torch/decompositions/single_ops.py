"""Decomposes the few ops that need it one at a time, where torch would trace the whole program twice more."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.types import py_sym_types
from torch.utils._pytree import tree_leaves

from confluir.frontends.torch.decompositions.table import name_of, table_for
from confluir.lowering.registry import ops_to_leave_whole

_ATEN = torch.ops.aten
_LEAST_CALLS = 100  # below which torch's own pass takes no time worth saving
# Composites that are not made of other composites with rules.
_SHALLOW = {_ATEN.sym_size.int, _ATEN.pad.default, _ATEN.conv1d.padding, _ATEN.conv2d.padding, _ATEN.conv3d.padding}
_SUSPECT = {torch.Tag.maybe_aliasing_or_mutating, torch.Tag.nondeterministic_seeded}


def decompose_singly(exported: Any, *, is_own_call: bool) -> bool:
    """Whether that has made the program functional. Either way it still computes the same.

    A user's program has to come out as torch's pass would leave it, so only a plain one is taken.
    """
    graph, ruled = exported.graph, ops_to_leave_whole()
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in calls):
        return False
    calls = [node for node in calls if isinstance(node.target, torch._ops.OpOverload)]
    has_measured_sizes = has_free_unbacked_symbols([x for node in graph.nodes for x in _traced_values(node)])
    is_large_and_known = len(calls) >= _LEAST_CALLS and not has_measured_sizes
    if not is_own_call and not (is_large_and_known and all(_is_plain(x, ruled) for x in calls)):
        return False
    updates = [node for node in calls if node.target._schema.is_mutable]
    sharers = _nodes_by_memory(graph) if updates else {}
    pure = {node: _pure_equivalent(node, sharers) for node in updates}
    if None in pure.values():
        return False
    for node, target in pure.items():
        node.target = target
    table, bodies = table_for(exported), dict[str, Graph | None]()
    for node in calls:
        if not node.users or node.target is _ATEN.sym_size.int:
            continue
        if name_of(node.target) in ruled and (is_own_call or not _may_alias(node.target)):
            continue
        # Repeated blocks ask for the same ones. A size that depends on data has to be a new symbol each time.
        key = node.name if has_measured_sizes else _described(node)
        if key not in bodies:
            bodies[key] = _decomposition(node, table)
        if (body := bodies[key]) is None:
            return False
        _inline(graph, node, body)
    return True


def _traced_values(node: Node) -> list[Any]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, (torch.Tensor, *py_sym_types))]


def _may_alias(op: Any) -> bool:
    """torch's pass takes such an op apart even if it has a rule, to see whether it is a view or a copy."""
    return op is _ATEN.batch_norm.default or (op._can_decompose() and any(x.alias_info for x in op._schema.returns))


def _is_plain(node: Node, ruled: set[str]) -> bool:
    op = node.target
    assert isinstance(op, torch._ops.OpOverload)
    if op is _ATEN.batch_norm.default:
        return node.args[5] is False  # not in training
    if op.namespace != "aten" or "as_strided" in op.__name__:
        return False
    if any(isinstance(x, torch.Tensor) and (x.is_complex() or x.layout != torch.strided) for x in _traced_values(node)):
        return False
    if op is _ATEN.scaled_dot_product_attention.default:
        return name_of(op) in ruled
    # Traced alone, a composite would lose the ops inside it that have rules.
    is_shallow = op in _SHALLOW or _may_alias(op) or not op._can_decompose()
    return _SUSPECT.isdisjoint(op.tags) and (name_of(op) in ruled or is_shallow)


def _described(node: Node) -> str:
    def layout(source: Node) -> Any:
        values = [
            (x.dtype, x.shape, x.stride(), x.storage_offset()) for x in _traced_values(source) if torch.is_tensor(x)
        ]
        return "node", node.all_input_nodes.index(source), values or source.name

    return repr((node.target, map_arg((node.args, node.kwargs), layout)))


def _nodes_by_memory(graph: Graph) -> dict[Any, list[Node]]:
    found = defaultdict(list)
    for node in graph.nodes:
        for value in tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor):
                found[value.untyped_storage()].append(node)
    return found


def _pure_equivalent(update: Node, sharers: dict[Any, list[Node]]) -> Any:
    """The op that returns what `update` writes, if only its own result shows the change."""
    name, overload = update.target.__name__.split(".")
    pure = getattr(getattr(torch.ops.aten, name[:-1], None), overload, None) if name.endswith("_") else None
    values = [source.meta.get("val") for source in update.all_input_nodes]
    if pure is None or update.target.namespace != "aten" or torch.Tag.pointwise not in pure.tags:
        return None
    if any(value.dtype not in (values[0].dtype, torch.bool) for value in values if isinstance(value, torch.Tensor)):
        return None
    earlier = [node for node in sharers[values[0].untyped_storage()] if node < update]
    is_seen = any(node.op == "placeholder" or any(user > update for user in node.users) for node in earlier)
    return None if is_seen else pure


def _decomposition(node: Node, table: dict[Any, Any]) -> Graph | None:
    """None if it updates a tensor or holds one."""
    sources = node.all_input_nodes
    values = [source.meta["val"] for source in sources]

    def call(*given: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(sources, given, strict=True)).__getitem__)
        return node.target(*args, **kwargs)

    if (mode := detect_fake_mode(tree_leaves([values, node.meta.get("val")]))) is None:
        return None
    try:
        with mode, enable_python_dispatcher(), torch.no_grad(), shape_config.patch(backed_size_oblivious=True):
            body = make_fx(call, decomposition_table=table)(*values).graph
    except Exception:  # torch's own pass has more ways, and words its failures
        return None
    is_impure = any(
        each.op == "get_attr" or getattr(getattr(each.target, "_schema", None), "is_mutable", False)
        for each in body.nodes
    )
    return None if is_impure else body


def _inline(graph: Graph, node: Node, body: Graph) -> None:
    inner = [each for each in body.nodes if each.op not in ("placeholder", "output")]
    copies = dict(zip(body.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with graph.inserting_before(node):
        result = graph.graph_copy(body, copies)
    for each in inner:
        copies[each].meta |= {key: node.meta[key] for key in ("custom", "stack_trace") if key in node.meta}
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    for user in list(node.users):
        assert user.target is operator.getitem
        user.replace_all_uses_with(result[user.args[1]])
