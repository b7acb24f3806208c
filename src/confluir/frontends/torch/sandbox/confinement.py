"""Confines to the capturing thread what torch, while it traces, would change for the whole process."""

import builtins
import math
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
from torch import _meta_registrations as metas
from torch._export.non_strict_utils import _tensor_min_max
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import _trace as export_internals
from torch.fx import _symbolic_trace as fx_internals
from torch.fx.experimental import proxy_tensor

from confluir.frontends.torch.sandbox.repeated_ops import RepeatedOps


class _Thread(threading.local):
    is_capturing = False


_thread = _Thread()


def is_capturing() -> bool:
    """Whether the calling thread is the one that captures."""
    return _thread.is_capturing


def join_capture() -> None:
    """For a thread that does the work of the capturing one, which waits for it."""
    _thread.is_capturing = True


@contextmanager
def confined() -> Iterator[None]:
    own_modes = torch._ops._ModeStackStateForPreDispatch()
    with ExitStack() as stack:
        stack.enter_context(patch.object(_thread, "is_capturing", True))
        # FX would pass every thread's calls of modules through its tracer, to note paths that we do not use.
        stack.enter_context(replaced_here(fx_internals._Patcher, "patch_method", lambda *args, **kwargs: None))
        # A thread that only prints a tensor would take the trace's modes off this stack, and then be traced itself.
        stack.enter_context(replaced_here(torch._ops, "mode_stack_state_for_pre_dispatch", lambda: own_modes))
        stack.enter_context(replaced_here(export_internals, "_override_builtin_ops", _symbolic_builtins))
        stack.enter_context(replaced_here(export_internals, "_compiling_state_context", _exporting))
        # Nothing reads this summary of a node's tensor, which is slow to work out for dynamic sizes.
        stack.enter_context(replaced_here(proxy_tensor, "_extract_tensor_metadata", lambda *args, **kwargs: None))
        repeated = RepeatedOps(FakeTensorMode._cached_dispatch_impl)
        stack.enter_context(replaced_here(FakeTensorMode, "_cached_dispatch_impl", repeated))
        stack.enter_context(replaced_here(proxy_tensor, "proxy_call", partial(_sizes_first, proxy_tensor.proxy_call)))
        # A fake transform resizes its result, and comparing the two shapes would hold a call to `rows != columns`.
        stack.enter_context(replaced_here(metas, "_exec_fft", partial(_into_fresh_result, metas._exec_fft)))
        # Another thread's `torch.compile` would raise if it takes itself to be traced.
        stack.enter_context(patch.object(torch._dynamo.config._config["error_on_nested_fx_trace"], "default", False))
        yield


def replaced_here(owner: Any, name: str, ours: Callable[..., Any]) -> Any:
    usual = getattr(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        return (usual if torch.compiler.is_dynamo_compiling() or not is_capturing() else ours)(*args, **kwargs)

    return patch.object(owner, name, either)


def _sizes_first(usual: Callable[..., Any], mode: Any, op: Any, is_early: bool, args: Any, kwargs: Any) -> Any:
    """torch records where a size comes from only when it is used, which may be after its tensor has changed shape."""
    for tensor in (args[0],) if torch.Tag.inplace_view in op.tags else kwargs.values():
        for size in (*tensor.shape, tensor.numel()) if isinstance(tensor, torch.Tensor) else ():
            if isinstance(size, torch.SymInt) and (pending := proxy_tensor.get_proxy_slot(size, mode.tracer, None)):
                pending.force()
    return usual(mode, op, is_early, args, kwargs)


def _into_fresh_result(usual: Callable[..., Any], out: Any, *args: Any, **kwargs: Any) -> Any:
    return usual(out.new_empty(0), *args, **kwargs)


@contextmanager
def _symbolic_builtins() -> Iterator[None]:
    """Export's versions, which do not branch on a size, and which give other results than Python's."""
    with (
        # Dynamo, in the body of a `torch.cond`, takes a minimum unless the function that is called `is max`.
        patch.multiple(torch._dynamo.variables.builtin, create=True, max=max, min=min),
        replaced_here(builtins, "max", partial(_tensor_min_max, real_callable=max, tensor_callable=torch.maximum)),
        replaced_here(builtins, "min", partial(_tensor_min_max, real_callable=min, tensor_callable=torch.minimum)),
        replaced_here(math, "pow", operator.pow),
    ):
        yield


@contextmanager
def _exporting() -> Iterator[None]:
    with (
        _for_others(torch.compiler.is_compiling, False),
        _for_others(torch.compiler.is_exporting, False),
        # Their compiled functions then run eagerly. The guards of those would see the trace's state, and compile again.
        _for_others(fx_internals.is_fx_symbolic_tracing, True),
        _compiling_state_context(),
    ):
        yield


@contextmanager
def _for_others(question: Any, answer: bool) -> Iterator[None]:
    """Changes the function itself, which its callers have imported, and which Dynamo knows by identity."""
    usual = FunctionType(question.__code__, question.__globals__)
    question.__defaults__ = (lambda: usual() if is_capturing() else answer,)
    question.__code__ = (lambda ask: ask()).__code__
    try:
        yield
    finally:
        question.__code__, question.__defaults__ = usual.__code__, None


@contextmanager
def body_replaced_here(function: Any, ours: Callable[..., Any]) -> Iterator[None]:
    """Changes the function itself, since its callers may have imported it by name."""
    usual = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    usual.__kwdefaults__ = function.__kwdefaults__
    function.__kwdefaults__ = (usual.__kwdefaults__ or {}) | {"_choose": lambda: ours if is_capturing() else usual}
    function.__code__ = (lambda *args, _choose, **kwargs: _choose()(*args, **kwargs)).__code__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = usual.__code__, usual.__kwdefaults__
