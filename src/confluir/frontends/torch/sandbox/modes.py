"""The base of the modes through which a capture sees the source's calls to torch."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class CaptureMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Dynamo traces the bodies of `torch.cond` and its kin, and would trace this method along with them.
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        return self.call(function, args, kwargs or {})

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
