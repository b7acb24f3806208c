"""`pi.ops.aten`: every aten op of the torch dialect, by name and by overload."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from confluir.ir import schemas
from confluir.pi.core.errors import NotInferred
from confluir.pi.core.execution import assign
from confluir.pi.core.overloads import call, signature

# Ops whose result may share memory with an operand, or is a list. `pi.surface` enters the functions that stand in.
STAND_INS: dict[str, Callable[..., Any]] = {}
# What serves where the type of an op's result cannot be inferred.
WRITTEN_IN_PI: dict[str, Callable[..., Any]] = {}


@cache
def overloads_by_name() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in schemas.table():
        if name.startswith("aten."):
            found.setdefault(name.split(".")[1], []).append(name)
    return found


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


class Op:
    """Calling it picks the overload that fits. Each overload is also an attribute, and the unnamed one `default`."""

    def __init__(self, name: str, overloads: Sequence[str]) -> None:
        self.__name__, self._overloads = name, overloads
        self.__doc__ = "\n".join(f"{overload}({signature(overload)})" for overload in overloads)

    def __repr__(self) -> str:
        return f"<pi.ops.{self._overloads[0] if len(self._overloads) == 1 else f'aten.{self.__name__}'}>"

    def __dir__(self) -> list[str]:
        return [".".join(name.split(".")[2:]) or "default" for name in self._overloads]

    def __getattr__(self, overload: str) -> "Op":
        if overload.startswith("_") or overload not in dir(self):
            raise AttributeError(f"aten.{self.__name__} has no overload {overload!r}")
        return Op(self.__name__, [f"aten.{self.__name__}.{overload}".removesuffix(".default")])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.__name__ in STAND_INS:
            return STAND_INS[self.__name__](*args, **kwargs)
        if is_in_place(self.__name__):
            # The IR has only values, so the op that is recorded is the one that returns a new tensor.
            return assign(args[0], getattr(aten, self.__name__[:-1])(*args, **kwargs))
        try:
            return call(self._overloads, args, kwargs)
        except NotInferred:
            if self.__name__ not in WRITTEN_IN_PI:
                raise
        return WRITTEN_IN_PI[self.__name__](*args, **kwargs)


class _Namespace:
    def __dir__(self) -> list[str]:
        return list(overloads_by_name())

    def __getattr__(self, name: str) -> Any:
        if name not in overloads_by_name():
            raise AttributeError(f"the torch dialect has no op aten.{name}")
        setattr(self, name, Op(name, overloads_by_name()[name]))
        return vars(self)[name]


aten = _Namespace()
