"""The base of every layer and model."""

from __future__ import annotations

import os
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Self

from confluir import dtypes
from confluir.pi.core.arguments import requested_dtype
from confluir.pi.core.errors import ArgumentError
from confluir.pi.core.recording import computing_at_once
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn import weights
from confluir.pi.nn.registry import Registry


class HookHandle:
    def __init__(self, hooks: list[Any], entry: Any) -> None:
        self._hooks, self._entry = hooks, entry

    def remove(self) -> None:
        self._hooks[:] = [entry for entry in self._hooks if entry is not self._entry]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Module(Registry):
    """As `torch.nn.Module`. Its tensors hold NumPy data, which a capture turns into weights."""

    training: bool

    def __init__(self) -> None:
        super().__init__()
        vars(self).update(training=True, _forward_pre_hooks=[], _forward_hooks=[])

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        if initialize := vars(cls).get("__init__"):
            # A module that is made while ops are being recorded still gets real weights.
            cls.__init__ = computing_at_once()(initialize)  # type: ignore[method-assign]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._announce()
        for hook, with_kwargs in list(self._forward_pre_hooks):
            changed = hook(self, args, kwargs) if with_kwargs else hook(self, args)
            if changed is not None:
                args, kwargs = (
                    changed if with_kwargs else (changed if isinstance(changed, tuple) else (changed,), kwargs)
                )
        result = self.forward(*args, **kwargs)
        for hook, with_kwargs in list(self._forward_hooks):
            changed = hook(self, args, kwargs, result) if with_kwargs else hook(self, args, result)
            result = result if changed is None else changed
        return result

    def _unimplemented(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"the module {type(self).__name__} has no method forward")

    forward: Callable[..., Any] = _unimplemented

    def register_forward_pre_hook(self, hook: Any, *, prepend: bool = False, with_kwargs: bool = False) -> HookHandle:
        return _hooked(self._forward_pre_hooks, (hook, with_kwargs), prepend)

    def register_forward_hook(self, hook: Any, *, prepend: bool = False, with_kwargs: bool = False) -> HookHandle:
        return _hooked(self._forward_hooks, (hook, with_kwargs), prepend)

    def apply(self, fn: Callable[[Any], Any]) -> Self:
        for module in self.children():
            module.apply(fn)
        with computing_at_once():
            fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"the training mode must be a bool, got {mode!r}")
        self.training = mode
        for module in self.children():
            module.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Converts the floating-point parameters and buffers."""
        dtype = requested_dtype(*args, **kwargs)
        if dtype is not None and not dtype.is_float:
            raise ArgumentError(f"a module can only be converted to a floating-point dtype, not {dtype}")
        with computing_at_once():
            for tensor in (*self.parameters(), *self.buffers()) if dtype else ():
                if tensor.dtype.is_float:
                    tensor.data = tensor.to(dtype)
        return self

    def cpu(self) -> Self:
        return self

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda")

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """Its tensors share memory with the module's."""
        found = OrderedDict() if destination is None else destination
        for name, tensor in (*self._parameters.items(), *self._buffers.items()):
            if tensor is not None and name not in self._non_persistent_buffers_set:
                found[prefix + name] = tensor if keep_vars else tensor.data
        for name, module in self._modules.items():
            if module is not None:
                module.state_dict(destination=found, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return found

    def load_state_dict(
        self, state_dict: Mapping[str, Any] | str | os.PathLike[str], strict: bool = True, assign: bool = False
    ) -> weights.IncompatibleKeys:
        """Copies in arrays or tensors by name, or the contents of a safetensors file. If it raises, nothing changes."""
        return weights.load(type(self).__name__, self.state_dict(keep_vars=True), state_dict, strict, assign)

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines() + [f"({name}): {module!r}" for name, module in self._modules.items()]
        if len(lines) > 1 or self._modules:
            return "{}(\n{}\n)".format(type(self).__name__, textwrap.indent("\n".join(lines), "  "))
        return f"{type(self).__name__}({''.join(lines)})"


def _hooked(hooks: list[Any], entry: Any, prepend: bool) -> HookHandle:
    hooks.insert(0 if prepend else len(hooks), entry)
    return HookHandle(hooks, entry)
