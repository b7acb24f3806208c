"""Finds the tensors that a forward pass can save for the backward pass channels last."""

from typing import Any

import torch

from confluir.dynamo import kinds
from confluir.dynamo.partition import Partition, Piece

_ATEN = torch.ops.aten


def saved_images(graph: Any, visible: int, partition: Partition) -> list[Any]:
    """Those that follow from a convolution, whose kernels write and read channels last, and that Python never sees."""
    images: set[Any] = set()
    for node in graph.nodes:
        ranks = {x.ndim for source in node.all_input_nodes if source in images for x in kinds.tensors_of(source)[:1]}
        follows = not kinds.is_view(node) and any(x.ndim in ranks for x in kinds.tensors_of(node)[:1])
        if node.target is _ATEN.convolution.default or follows:
            images.add(node)
    output, native = graph.output_node(), {n for step in partition.steps if isinstance(step, Piece) for n in step.nodes}

    def is_only_saved(node: Any) -> bool:
        renamed = [user for user in node.users if user.target in (_ATEN.alias.default, _ATEN.detach.default)]
        others = [user for user in node.users if user is not output and user not in renamed]
        is_for_python = any(
            user not in native or (kinds.is_view(user) and user in partition.outside) for user in others
        )
        return node not in output.args[0][:visible] and not is_for_python and all(map(is_only_saved, renamed))

    return [node for node in images & native & partition.outside if is_only_saved(node)]
