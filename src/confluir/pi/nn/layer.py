"""What the layers share."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, dataclass_transform

from confluir.pi.core.ops import aten
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.module import Module
from confluir.pi.nn.parameter import Parameter


def new_parameter(shape: Any, device: Any, dtype: Any, *, wanted: bool = True) -> Any:
    return Parameter(aten.empty(shape, device=device, dtype=dtype)) if wanted else None


def shown(module: Module, *names: str) -> str:
    """For `extra_repr`."""
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in names)


@dataclass_transform(eq_default=False)
class Configured(Module):
    """A layer that is a function and its settings. Like a dataclass, it takes its annotated attributes as arguments."""

    _function: ClassVar[Any]
    _settings: ClassVar[inspect.Signature] = inspect.Signature()
    __signature__: ClassVar[inspect.Signature | None] = _settings

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if function is not None:
            cls._function = staticmethod(function)
        if "__init__" in vars(cls):
            cls.__signature__ = None
        if cls.__module__.startswith("confluir.") and (names := inspect.get_annotations(cls)):
            kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
            own = [inspect.Parameter(name, kind, default=vars(cls).get(name, empty)) for name in names]
            cls._settings = cls.__signature__ = inspect.Signature([*cls._settings.parameters.values(), *own])
            for name in names.keys() & vars(cls).keys():
                delattr(cls, name)  # or it would hide a buffer of that name

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        try:
            given = self._settings.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}{self._settings}: {error}") from None
        given.apply_defaults()
        for name, value in given.arguments.items():
            (self.register_buffer if isinstance(value, Tensor) else self.__setattr__)(name, value)

    def _apply_function(self, *inputs: Any, **overrides: Any) -> Any:
        settings = {name: getattr(self, name) for name in self._settings.parameters}
        return self._function(*inputs, **settings | overrides)

    def extra_repr(self) -> str:
        return shown(self, *(name for name in self._settings.parameters if name not in self._buffers))


class Unary(Configured):
    def forward(self, input: Tensor) -> Any:
        return self._apply_function(input)
