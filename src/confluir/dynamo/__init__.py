"""The backend behind `torch.compile(model, backend="confluir")`, which torch finds by its entry point."""

# ruff: noqa: E402
from confluir.frontends.torch_version import require_supported_torch

require_supported_torch()

from confluir.dynamo.autograd import backend

__all__ = ["backend"]
