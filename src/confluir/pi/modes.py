"""PyTorch's global switches, so that code which sets them runs. Gradients are always off."""

from contextlib import ContextDecorator
from types import SimpleNamespace
from typing import Any

from confluir import dtypes
from confluir.dtypes import DType
from confluir.pi.core.errors import Refused


class no_grad(ContextDecorator):
    """Changes nothing. It serves as a context manager, and as a decorator with or without parentheses."""

    def __new__(cls, mode: Any = True) -> Any:
        return mode if callable(mode) else super().__new__(cls)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


inference_mode = enable_grad = set_grad_enabled = no_grad


def _never() -> bool:
    return False


cuda = SimpleNamespace(is_available=_never)
jit = SimpleNamespace(is_scripting=_never, is_tracing=_never)


is_grad_enabled = _never


def get_default_dtype() -> DType:
    return dtypes.float32


def set_default_dtype(d: DType) -> None:
    if d is not dtypes.float32:
        raise Refused(f"the default dtype is always float32; pass dtype=pi.{d}, or call model.to(pi.{d})")
