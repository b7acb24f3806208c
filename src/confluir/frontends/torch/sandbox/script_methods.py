"""Lets a trace run through a ScriptModule that an eager module calls."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from confluir.errors import UnsupportedError
from confluir.frontends.shielding import Shield

_BY_LAYOUT = ("aten::as_strided", "aten::stride", "aten::is_contiguous", "aten::storage_offset")
_ADVICE = "compile the whole with frontend='torchscript', or call the module that it was scripted from"


def make_traceable(modules: Sequence[Any], shield: Shield) -> None:
    """A ScriptModule keeps its weights in a C++ object, which no shield covers, so the trace gets a copy of that."""
    scripted = [module for module in modules if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "_c")]
    copies = {id(module): copy.copy(module._c) for module in scripted}
    for module in scripted:
        script, children = copies[id(module)], dict(module._modules.items())
        for name, child in children.items():
            if id(child) in copies and script.hasattr(name):
                script.setattr(name, copies[id(child)])
        # Its own methods fail under export.
        methods = {name: _ScriptCall(script._get_method(name), hash(module._c)) for name in script._method_names()}
        inner = vars(module).get("_actual_script_module", module)  # a traced module only wraps another
        shield.add(inner)
        vars(inner).update(
            _c=script,
            _parameters=type(inner._parameters)(torch._C.ParameterDict(script)),
            _buffers=type(inner._buffers)(torch._C.BufferDict(script)),
            _modules=type(inner._modules)(script, children),
        )
        vars(module).update(methods)


@dataclass(frozen=True)
class _ScriptCall:
    """To the modes that watch a trace, a whole method is one call."""

    method: Any
    owner: int  # the same in each run
    __name__ = "script_method"

    def __repr__(self) -> str:
        return f"{self.method.name} of {self.owner}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if has_torch_function((self,)):  # which any mode that has yet to see the call makes true
            return handle_torch_function(self, (), *args, **kwargs)
        graph = self.method.inlined_graph
        if any(graph.findAllNodes(op) for op in _BY_LAYOUT):
            raise UnsupportedError(f"a ScriptModule inside an eager module looks at strides; {_ADVICE}")
        if _changes_attributes(graph):
            raise UnsupportedError(f"a ScriptModule inside an eager module changes its attributes; {_ADVICE}")
        with torch.jit.optimized_execution(False):  # a fused kernel would read the memory of fake tensors
            return self.method(*args, **kwargs)


def _changes_attributes(graph: Any) -> bool:
    """Neither export nor the capture sees such a change. One to a tensor in place is an op like any other."""
    attributes = [node.output() for node in graph.findAllNodes("prim::GetAttr")]
    containers = [value for value in attributes if isinstance(value.type(), torch.ListType | torch.DictType)]
    is_edited = any(use.offset == 0 and "!" in use.user.schema() for value in containers for use in value.uses())
    return is_edited or bool(graph.findAllNodes("prim::SetAttr"))
