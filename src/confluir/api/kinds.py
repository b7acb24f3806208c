"""Tells the kinds of source apart, without importing a framework that the user has not."""

import inspect
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

DESCRIPTION = "a module, function, ExportedProgram, ONNX model, Program or path"


def is_instance(value: Any, module: str, name: str) -> bool:
    return sys.modules.get(module) is not None and isinstance(value, getattr(sys.modules[module], name))


def is_file_of(source: Any, suffix: str) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == suffix


def is_exported(source: Any) -> bool:
    return is_instance(source, "torch.export", "ExportedProgram")


def is_traced(source: Any) -> bool:
    """Whether it is captured by running it on an example."""
    return callable(source) and not is_exported(source)


def is_onnx(source: Any) -> bool:
    return is_instance(source, "onnx", "ModelProto") or is_file_of(source, ".onnx")


def is_script(source: Any) -> bool:
    classes = [("torch.jit", "ScriptModule"), ("torch", "ScriptFunction"), ("torch", "ScriptMethod")]
    return any(is_instance(source, module, name) for module, name in classes)


def is_pi_module(source: Any) -> bool:
    """Or a method of one."""
    return is_instance(_owner(source), "confluir.pi.nn", "Module")


def is_pi(source: Any, example: Iterable[Any]) -> bool:
    """A function shows it by the tensors among its example arguments."""
    has_pi_tensor = any(is_instance(argument, "confluir.pi", "Tensor") for argument in example)
    return is_pi_module(source) or (has_pi_tensor and not is_torch_module(source))


def is_torch_module(source: Any) -> bool:
    """Or a method of one."""
    return is_instance(_owner(source), "torch.nn", "Module")


def _owner(source: Any) -> Any:
    return source.__self__ if inspect.ismethod(source) else source
