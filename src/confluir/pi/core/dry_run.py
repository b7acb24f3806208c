"""Stand-ins for the op builder, on which the rules run without making IR: for result types, or for values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import Size
from confluir.ir import numpy_ops, schemas
from confluir.ir.inference import INFERENCE
from confluir.ir.tensor import Number, TensorType, active_emitter
from confluir.ir.tensor import Tensor as Value
from confluir.lowering.registry import RuleSet


class NeedsBuilder(UnsupportedError):
    """The rule loops, branches or measures a size, or it has no NumPy form."""

    def __str__(self) -> str:
        return "it can be captured and compiled, but not computed outside a capture"


class DryRun:
    """Its values have a shape and a dtype, and nothing else."""

    builtin = False

    def __init__(self, require: Callable[[Size, str], None]) -> None:
        self.require = require
        self._rules = RuleSet(to_linalg=False)

    def __getattr__(self, name: str) -> Any:
        raise NeedsBuilder

    def run(self, name: str, operands: Sequence[Any]) -> Any:
        token = active_emitter.set(self)
        try:
            return self.op(name, *operands)
        finally:
            active_emitter.reset(token)

    def op(self, name: str, *args: Any, **kwargs: Any) -> Any:
        operands = schemas.bind(name, args, kwargs)
        if (replacement := self._rules(name, operands)) is not NotImplemented:
            return replacement
        if name not in INFERENCE:
            raise NeedsBuilder
        return self._primitive(name, INFERENCE[name](*operands), operands)

    def literal(self, data: np.ndarray) -> Value:
        return constant(data)

    def measure(self, x: Any) -> Size:
        if isinstance(x, Value | Number):
            raise NeedsBuilder
        return x

    def check(self, condition: Any, message: str) -> None:
        """Lowering runs the rule again, and adds the check."""

    def _primitive(self, name: str, types: Any, operands: list[Any]) -> Any:
        return Value(None, *types) if isinstance(types, TensorType) else [Value(None, *type_) for type_ in types]


class Evaluation(DryRun):
    """Its values hold NumPy arrays."""

    def __init__(self) -> None:
        super().__init__(_require_now)

    def measure(self, x: Any) -> Size:
        return int(_element(x))

    def check(self, condition: Any, message: str) -> None:
        if not _element(condition):
            raise ValueError(message)

    def _primitive(self, name: str, types: Any, operands: list[Any]) -> Any:
        if name not in numpy_ops.PRIMITIVES:
            raise NeedsBuilder
        return numpy_ops.evaluate(name, types, operands)


def constant(data: np.ndarray) -> Value:
    return Value(data, data.shape, dtypes.lookup(data.dtype.name))


def _element(x: Any) -> Any:
    x = x.tensor if isinstance(x, Number) else x
    return x.value.item() if isinstance(x, Value) else x


def _require_now(condition: Size, message: str) -> None:
    if int(condition) < 0:
        raise ValueError(f"expected {message}")
