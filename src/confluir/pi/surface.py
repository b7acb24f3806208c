"""Gathers `pi`'s functions and `Tensor`'s methods: one for each op in the schema table, unless written by hand.

`tools/generate_pi_stubs.py` writes the stubs in which editors find them.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from confluir.ir import schemas
from confluir.pi.core import ops, overloads
from confluir.pi.core.errors import Refused
from confluir.pi.core.execution import assign
from confluir.pi.core.members import Members
from confluir.pi.core.recording import current
from confluir.pi.core.tensor import Tensor
from confluir.pi.functions import (
    arranging,
    conversion,
    creation,
    elementwise,
    indexing,
    products,
    random,
    searching,
    statistics,
    views,
)
from confluir.pi.functions.operators import OPERATORS
from confluir.pi.nn import functional

Table = dict[str, Callable[..., Any]]

# `torch.nn.functional`'s, which `torch` or the dialect has under the same name.
_FROM_FUNCTIONAL = """celu selu prelu relu6 mish softplus hardsigmoid hardswish hardshrink softshrink threshold glu
    dropout one_hot pad conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"""
# Other names for one function.
_SYNONYMS = """absolute=abs negative=neg subtract=sub multiply=mul divide=div true_divide=div clip=clamp fix=trunc
    sgn=sign arcsin=asin arccos=acos arctan=atan arcsinh=asinh arccosh=acosh arctanh=atanh arctan2=atan2 greater=gt
    greater_equal=ge less=lt less_equal=le not_equal=ne concat=cat concatenate=cat row_stack=vstack ger=outer
    swapaxes=transpose swapdims=transpose moveaxis=movedim asarray=as_tensor"""
# In PyTorch these have a form in place, which the dialect lacks.
_ALSO_IN_PLACE = """pow float_power remainder floor_divide cumsum cumprod addmm addbmm addmv index_add index_copy
    index_fill index_reduce put nan_to_num xlogy erfc lgamma digamma hypot ldexp deg2rad rad2deg sinc renorm"""
_WITH_A_COPYING_FORM = """as_strided detach diagonal expand narrow permute select split split_with_sizes squeeze t
    transpose unbind unfold unsqueeze view"""
# In place, these change which elements the tensor shows.
_CHANGES_OF_VIEW = "squeeze unsqueeze transpose swapaxes swapdims t as_strided"
# `Tensor` has attributes of its own with these names, or the ops are TorchScript's.
_NOT_OFFERED = {"slice", "index", "copy", "real", "imag", "zero", "resize", "complex", "alias", "uniform", "random"}
# The results of these share memory with an operand, or are lists, or random.
_STAND_INS = """chunk split split_with_sizes tensor_split unbind narrow flatten unflatten movedim expand_as reshape_as
    atleast_1d atleast_2d broadcast_tensors meshgrid contiguous detach type_as as_strided cpu cuda numpy_T dropout
    split_copy split_with_sizes_copy unbind_copy nonzero_numpy copy_ fill_ zero_ unsqueeze_ uniform_ bernoulli_"""


def _derived(name: str, forms: list[str]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return overloads.call(forms, args, kwargs)

    function.__name__ = function.__qualname__ = name
    vars(function)["forms"] = forms
    function.__doc__ = "\n".join(f"{form}({overloads.signature(form)})" for form in forms)
    return function


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(function)(lambda self, *args, **kwargs: assign(self, function(self, *args, **kwargs)))


def _copying(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def copying(*args: Any, **kwargs: Any) -> Any:
        view = function(*args, **kwargs)
        return view.clone() if isinstance(view, Tensor) else tuple(part.clone() for part in view)

    return copying


def _as_view_in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        recording = current.get()
        if self._view is None and recording and self._storage.serial < recording.first_serial:
            raise Refused("a capture cannot change the shape of a tensor from outside; use the form without `_`")
        self._view = function(self, *args, **kwargs)._view
        return self

    return method


def _with_common_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    synonyms = {"axis": "dim", "keepdims": "keepdim", "tensor": first_parameter(function)}

    @wraps(function)
    def storing(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
        kwargs = {synonyms.get(key, key): value for key, value in kwargs.items()}
        return function(*args, **kwargs) if out is None else overloads.stored(out, function(*args, **kwargs))

    return storing


def first_parameter(function: Callable[..., Any]) -> str:
    if forms := getattr(function, "forms", None):
        firsts = [schemas.table()[form].operands[0][:2] for form in forms]
        return "input" if ["self", "Tensor"] in firsts or ["input", "Tensor"] in firsts else ""
    code = inspect.unwrap(function).__code__
    return code.co_varnames[0] if code.co_argcount else ""


def _offered_by(module: Any) -> Table:
    own = {name: f for name, f in vars(module).items() if inspect.isfunction(f) and f.__module__ == module.__name__}
    return {name: function for name, function in own.items() if not name.startswith("_") or name.endswith("__")}


def _gather() -> tuple[Table, Table]:
    found: Table = {}
    for name, forms in ops.overloads_by_name().items():
        forms = [form for form in forms if any("Tensor" in kind for _, kind in schemas.table()[form].results)]
        if forms and not (name.startswith("_") or ops.is_in_place(name) or name in _NOT_OFFERED):
            found[name] = _derived(name, forms)
    for module in (
        arranging,
        conversion,
        creation,
        elementwise,
        indexing,
        products,
        random,
        searching,
        statistics,
        views,
    ):
        found |= {name: _with_common_keywords(function) for name, function in _offered_by(module).items()}
    found |= {name: getattr(functional, name) for name in _FROM_FUNCTIONAL.split()}
    found |= {f"{name}_copy": _copying(found[name]) for name in _WITH_A_COPYING_FORM.split()}
    synonyms = dict(pair.split("=") for pair in _SYNONYMS.split())
    found |= {synonym: found[name] for synonym, name in synonyms.items()}

    in_dialect = [name[:-1] for name in ops.overloads_by_name() if ops.is_in_place(name)]
    updating = {*in_dialect, *_ALSO_IN_PLACE.split()} & found.keys()
    updating |= {synonym for synonym, name in synonyms.items() if name in updating}
    found = {f"{name}_": _in_place(found[name]) for name in updating} | found
    found |= {f"{name}_": _as_view_in_place(found[name]) for name in _CHANGES_OF_VIEW.split()}

    kinds = {name: first_parameter(function) for name, function in found.items()}
    methods = {name: found[name] for name in found if kinds[name] in ("self", "input") and name not in vars(Tensor)}
    methods |= OPERATORS | conversion.CONVERTERS
    methods["where"] = lambda self, condition, other: searching.where(condition, self, other)
    ops.WRITTEN_IN_PI.update(
        {name: f for name, f in found.items() if name.endswith("_copy") or not hasattr(f, "forms")}
    )
    ops.STAND_INS.update({name: found[name] for name in _STAND_INS.split()}, alias=found["detach"])
    return {name: function for name, function in found.items() if kinds[name] != "self"}, methods


FUNCTIONS, METHODS = _gather()
for _name, _method in METHODS.items():
    setattr(Members, _name, _method)
