"""Tells a program that is faulty from one that torch cannot trace."""

from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes

from confluir.errors import CompileError, Error, UnsupportedError

# How torch says that the program is valid, but that it cannot trace it.
_BEYOND_TRACING = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedFakeTensorException,
    fake_tensor.UnsupportedOperatorException,
    symbolic_shapes.PendingUnbackedSymbolNotFound,
)
# It has no class for packed weights, a missing kernel, a symbol where it wants a number, or a fault of its own.
_SIGNS = (
    *("__obj_flatten__", "could not find kernel for"),
    *("instead found type 'Sym", "expected to contain only concrete integers", "INTERNAL ASSERT"),
)


class _Untraceable(UnsupportedError, CompileError):
    """The program is valid, and tracing it failed."""


def class_for(error: Exception) -> type[Error]:
    is_valid = isinstance(error, _BEYOND_TRACING) or any(sign in str(error) for sign in _SIGNS)
    return _Untraceable if is_valid else CompileError
