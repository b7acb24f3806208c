"""The forms of `dynamic_shapes` that only torch can read."""

from collections.abc import Sequence
from typing import Any

from torch.export import AdditionalInputs, ShapesCollection

from confluir.errors import InputError
from confluir.frontends.call import ExampleCall
from confluir.frontends.dynamic import Requests, read_requests, requests_by_leaf


def requests_for(source: Any, call: ExampleCall, dynamic_shapes: Any) -> Requests:
    if isinstance(dynamic_shapes, ShapesCollection):
        return requests_by_leaf(call, _collected(dynamic_shapes, call.leaves))
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(source, *call.spread(call.arguments))
    return read_requests(call, dynamic_shapes)


def _collected(collection: Any, leaves: Sequence[Any]) -> Sequence[Any]:
    """Asking about the leaves alone also finds those in classes that torch cannot look into."""
    try:
        return collection.dynamic_shapes(lambda leaves: None, (list(leaves),))["leaves"]
    except ValueError:
        raise InputError("dynamic_shapes: the collection has a tensor that is not among the arguments") from None
