"""What a trace took for granted about its arguments, beyond their nesting, dtypes and sizes.

A program lists only those on which its result was found to depend, so most have none.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from confluir.errors import InputError
from confluir.runtime.digests import digest_of
from confluir.runtime.tree import Parts, Path, name_of

# What a source can depend on in a tensor's layout: the order of its dimensions in memory, where each element lies,
# the strides as numbers (which also tells apart those of dimensions of size 1), or where it starts in its storage.
# The others are flags that torch keeps beside the strides, and a trace takes each to be off.
Aspect: TypeAlias = Literal["order", "spacing", "strides", "offset", "requires_grad", "is_conj", "is_neg"]

_FLAGS = ("requires_grad", "is_conj", "is_neg")

_PLAIN_CLASSES: dict[str | None, type] = {"tuple": tuple, "list": list, "dict": dict}


class Placement(NamedTuple):
    """Where the elements of a tensor lie, as PyTorch counts it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Any) -> "Placement | None":
        """None for anything but a strided tensor. An array is placed as `torch.from_numpy` would place it."""
        if hasattr(tensor, "storage_offset") and not isinstance(tensor, type):
            is_strided = str(tensor.layout) == "torch.strided" and not tensor.is_nested
            return Placement(tuple(tensor.shape), tensor.stride(), tensor.storage_offset()) if is_strided else None
        if not hasattr(tensor, "__array__"):
            return None
        array = np.asarray(tensor)
        return Placement(array.shape, tuple(step // max(array.itemsize, 1) for step in array.strides), 0)

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions from outermost to innermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim]))

    def is_spaced_by(self, strides: Sequence[int]) -> bool:
        rows = zip(self.shape, self.strides, strides, strict=True)
        return 0 in self.shape or all(size == 1 or own == other for size, own, other in rows)

    def is_in_order(self, order: Sequence[int]) -> bool:
        steps = [self.strides[dim] for dim in order if self.shape[dim] > 1]
        return all(outer > inner > 0 for outer, inner in pairwise(steps))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """`order` has the dimensions from outermost to innermost."""
    inside = {dim: order[position + 1 :] for position, dim in enumerate(order)}
    return tuple(math.prod(max(shape[inner], 1) for inner in inside[dim]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    """The tensor was traced as dense, with its dimensions in `order`; or else with just these `strides`."""

    path: Path
    aspect: Aspect
    cause: str
    order: tuple[int, ...]
    strides: tuple[int, ...] = ()
    offset: int = 0

    def check(self, parts: Parts) -> None:
        if self.aspect in _FLAGS:
            flag = getattr(parts[self.path], self.aspect, False)
            if flag() if callable(flag) else flag:
                raise _broken([self.path], f"{self.aspect} to be false", f"the result depends on {self.cause}")
            return
        given = Placement.of(parts[self.path])
        if given is None or len(given.shape) != len(self.order):  # the checks of type and shape say so better
            return
        strides = self.strides or dense_strides(given.shape, self.order)
        if self.aspect == "offset":
            holds, difference = given.offset == self.offset, f"storage offset {self.offset}, got {given.offset}"
        else:
            holds = given.strides == strides if self.aspect == "strides" else given.is_spaced_by(strides)
            holds |= self.aspect == "order" and not self.strides and given.is_in_order(self.order)
            difference = f"strides {list(strides)}, got {list(given.strides)}"
        if not holds:
            raise _broken([self.path], difference, f"the result of {self.cause} depends on the layout")


@dataclass(frozen=True)
class KeyOrder:
    """The order of a mapping, of an object's attributes, or of the keywords that `**kwargs` collects."""

    path: Path
    keys: tuple[Any, ...]

    def check(self, parts: Parts) -> None:
        given = [key for key in parts.container(self.path) if key in self.keys]
        if given != list(self.keys):
            difference = f"the order {list(self.keys)}, got {given}"
            raise _broken([self.path], difference, "the result depends on the order of the keys")


@dataclass(frozen=True)
class Identity:
    """Whether some arguments, or parts of them, are one object."""

    paths: tuple[Path, ...]
    relation: Literal["one object", "different objects", "more than one object"]

    def check(self, parts: Parts) -> None:
        count = len({id(parts[path]) for path in self.paths})
        holds = {"one object": count == 1, "different objects": count == len(self.paths)}.get(self.relation, count > 1)
        if not holds:
            came = "the same object" if count == 1 else f"{count} different objects"
            raise _broken(self.paths, f"{self.relation}, got {came}", "the result depends on which are the same")


@dataclass(frozen=True)
class NotAWeight:
    """The argument is not this tensor of the source's own, which a saved file can only know by its contents."""

    path: Path
    name: str
    digest: str

    def check(self, parts: Parts) -> None:
        if digest_of(parts[self.path]) == self.digest:
            difference = f"a tensor other than the weight {self.name!r}, got one with its contents"
            raise _broken([self.path], difference, "the result depends on whether they are one object")


@dataclass(frozen=True)
class ContainerClass:
    """A class is known by its name, which a saved file can keep."""

    path: Path
    name: str | None  # None if any named tuple with these fields will do
    fields: tuple[str, ...] = ()
    or_plain: bool = False  # the source cannot take a tuple, list or dict here, so one can only stand for the class

    def check(self, parts: Parts) -> None:
        cls = type(parts[self.path])
        fields = fields_of(cls)
        if self.name in _PLAIN_CLASSES:
            is_alike = issubclass(cls, _PLAIN_CLASSES[self.name])
        else:
            is_alike = self.name in (None, cls.__name__) and fields == self.fields
        if is_alike or (self.or_plain and cls in _PLAIN_CLASSES.values()):
            return
        expected, came = _spell_class(self.name or "named tuple", self.fields), _spell_class(cls.__name__, fields)
        raise _broken([self.path], f"{expected}, got {came}", "the result depends on the class")


@dataclass(frozen=True)
class Assumptions:
    layouts: tuple[Layout, ...] = ()
    key_orders: tuple[KeyOrder, ...] = ()
    identities: tuple[Identity, ...] = ()
    classes: tuple[ContainerClass, ...] = ()
    weights: tuple[NotAWeight, ...] = ()

    def check(self, parts: Parts) -> None:
        for group in (self.classes, self.key_orders, self.identities, self.layouts, self.weights):
            for assumption in group:
                assumption.check(parts)


def fields_of(cls: type) -> tuple[str, ...]:
    """Those of a named tuple, or of one of torch's `return_types`."""
    return tuple(getattr(cls, "__match_args__", ())) if issubclass(cls, tuple) else ()


def _spell_class(name: str, fields: Sequence[str]) -> str:
    return f"a {name} with the fields {list(fields)}" if fields else f"a {name}"


def _broken(paths: Sequence[Path], difference: str, reason: str) -> InputError:
    names = ", ".join(repr(name_of(path)) for path in paths)
    return InputError(f"input {names}: expected {difference}; {reason}")
