"""What a source can ask about a layout, in a form in which a rehearsal can give it another answer."""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from confluir.runtime.assumptions import Aspect

# The position of an input, and what about its layout counts.
Influence = tuple[int, Aspect]
# With the op and the line that each counts for.
Demands = dict[Influence, str]


# The modules through which a call reaches a mode.
_MESSENGERS = (
    "confluir.frontends.torch.",
    "confluir.frontends.lazy.",
    "torch.overrides",
    "torch._tensor",
    "torch._ops",
)
IS_A_COPY = "is the result another object"


class Question(NamedTuple):
    """A truth about a layout that the source asked for. In a loop, the same is asked again."""

    cause: str
    influences: frozenset[Influence]
    details: str


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: "HiddenStride", other: Any) -> bool:
        number = other.number if isinstance(other, HiddenStride) else other
        return self.ask(compare(self.number, number), (self.dim, compare.__name__, number))

    return method


def _use(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(self.reveal(self.number), *others)


@dataclass(eq=False, repr=False)
class HiddenStride:
    """A stride in a rehearsal. To compare it is to ask a question, and any other use of it counts as it is."""

    number: Any
    dim: int | None
    ask: Callable[[Any, Any], bool]
    reveal: Callable[[Any], Any]

    __eq__, __ne__, __lt__ = map(_comparison, (operator.eq, operator.ne, operator.lt))
    __le__, __gt__, __ge__ = map(_comparison, (operator.le, operator.gt, operator.ge))
    __index__, __bool__, __repr__ = _use(int), _use(bool), _use(repr)
    __add__ = __radd__ = _use(operator.add)
    __mul__ = __rmul__ = _use(operator.mul)


def asking_frame() -> FrameType:
    frame = sys._getframe(1)
    while _module_of(frame).startswith(_MESSENGERS) and frame.f_back:
        frame = frame.f_back
    return frame


def is_asked_by_torch() -> bool:
    """Its tracing machinery, unlike its layers, looks at strides for ends of its own."""
    module = _module_of(asking_frame())
    return module.startswith("torch.") and not module.startswith(("torch.nn.", "torch.fx.interpreter"))


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
