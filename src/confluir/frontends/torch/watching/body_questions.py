"""In the body of `torch.cond` or of a loop, Dynamo answers a question about a layout and leaves no sign of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch._dynamo.variables import TensorVariable

from confluir.frontends.torch.sandbox.confinement import is_capturing
from confluir.frontends.torch.watching.layout_ops import ASKS_FOR_LAYOUT


@contextmanager
def questions_kept_in_bodies() -> Iterator[None]:
    """Each of the source's becomes a node of the body, where a `LayoutWatch` finds it."""
    usual: Any = TensorVariable.call_method

    def call_method(tensor: Any, translator: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        is_torchs_own = translator.f_globals.get("__name__", "").startswith("torch.")
        if name in ASKS_FOR_LAYOUT and is_capturing() and not is_torchs_own:
            translator.output.create_proxy("call_method", name, (tensor.as_proxy(),), {})
        return usual(tensor, translator, name, *args, **kwargs)

    with patch.object(TensorVariable, "call_method", call_method):
        yield
