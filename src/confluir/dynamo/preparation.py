"""What has to be settled before AOTAutograd traces Dynamo's graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._inductor import config

from confluir.frontends.torch.decompositions import name_of
from confluir.frontends.torch.margin_loss import SPELLINGS
from confluir.lowering.registry import ops_with_users_rules


@contextmanager
def prepared(module: torch.fx.GraphModule) -> Iterator[None]:
    ruled, has_users_rule = ops_with_users_rules(), False
    for part in (part for part in module.modules() if isinstance(part, torch.fx.GraphModule)):
        calls = [node for node in part.graph.nodes if node.op == "call_function"]
        has_users_rule |= any(name_of(node.target) in ruled for node in calls)
        if unfaithful := [node for node in calls if node.target in SPELLINGS]:
            for node in unfaithful:
                node.target = SPELLINGS[node.target]
            part.recompile()
    # As in `decompose`, a rule for an op that updates tensors needs torch's older wrapper.
    with config.patch({"enable_auto_functionalized_v2": False} if has_users_rule else {}):
        yield
