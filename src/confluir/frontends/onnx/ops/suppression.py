"""NonMaxSuppression. Each step of one loop picks a box for every image and class at once."""

import math
from typing import Any

from confluir import dtypes
from confluir.frontends.onnx.registry import converts
from confluir.ir import control, ops, shapes
from confluir.ir.tensor import Number, Tensor, as_tensor, emit
from confluir.lowering.rules.selection import coordinates, selected

# The lower and the upper edge, for each of the two directions.
Edges = list[tuple[Tensor, Tensor]]


def _edges(boxes: Tensor, is_centred: bool) -> Edges:
    pairs = [(emit("select.int", boxes, -1, dim), emit("select.int", boxes, -1, dim + 2)) for dim in (0, 1)]
    if is_centred:
        return [(centre - extent / 2, centre + extent / 2) for centre, extent in pairs]
    return [(ops.minimum(a, b), ops.maximum(a, b)) for a, b in pairs]


def _area(edges: Edges) -> Tensor:
    height, width = (ops.maximum(high - low, 0) for low, high in edges)
    return height * width


def _overlap(a: Edges, b: Edges) -> Tensor:
    """Intersection over union."""
    shared = _area([(ops.maximum(p[0], q[0]), ops.minimum(p[1], q[1])) for p, q in zip(a, b, strict=True)])
    return shared / (_area(a) + _area(b) - shared)


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    batch, _, count = scores.shape
    for size, expected in zip(boxes.shape, (batch, count, 4), strict=True):
        shapes.same_size(size, expected)
    if most is None or scores.numel == 0:
        return ops.full([0, 3], 0, dtypes.int64)
    tolerated = as_tensor(0, boxes.dtype) if iou_threshold is None else iou_threshold.reshape([])
    ops.require_all((tolerated >= 0) & (tolerated <= 1), "iou_threshold is not between 0 and 1")
    passes = ~ops.isnan(scores) if score_threshold is None else scores > score_threshold.reshape([])
    # Most boxes score too low in every class. A spare one that never passes keeps the rest from being empty.
    boxes, scores, passes = ops.pad(boxes, [0, 0], [1, 0]), ops.pad(scores, [0], [1]), ops.pad(passes, [0], [1], False)
    kept = selected((passes.sum([0, 1]) > 0) | (ops.arange(count + 1) == count))
    scores, passes = (emit("index_select", x, 2, kept) for x in (scores, passes))
    edges = _edges(emit("index_select", boxes, 1, kept).unsqueeze(1), bool(center_point_box))
    places, limit = ops.positions(scores, 2), most.reshape([])

    def pick(step: Number, carried: list[Any]) -> tuple[Tensor, list[Tensor]]:
        remains, picks = carried
        peak = scores.where(remains, -math.inf).amax(2, keepdim=True)
        best = places.where(remains & (scores == peak), kept.numel - 1).amin(2, keepdim=True)
        picks = best.where((places == step.tensor) & (remains.sum(2, keepdim=True) > 0), picks)
        chosen: Any = [[emit("gather", edge.expand(scores.shape), 2, best) for edge in pair] for pair in edges]
        remains = remains & (places != best) & ~(_overlap(edges, chosen) > tolerated)
        return (step.tensor + 1 < limit) & (remains.sum() > 0), [remains, picks]

    _, picks = control.loop_while(limit > 0, pick, [passes, ops.full(scores.shape, -1, dtypes.int64)])
    image, label, order = coordinates(picks >= 0)
    box = emit("index_select", kept, 0, emit("index.Tensor", picks, [image, label, order]))
    return ops.cat([column.unsqueeze(1) for column in (image, label, box)], 1)
