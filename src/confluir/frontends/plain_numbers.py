"""Lets `isinstance(n, int)` hold for a dynamic size in the user's code, as it does when that runs by itself.

Where an object's type does not settle it, `isinstance` asks for the object's `__class__`.
"""

from types import FrameType

_FRAMEWORKS = ("torch", "sympy", "confluir")


def is_asked_by_user(frame: FrameType) -> bool:
    """The frameworks themselves have to tell a symbol from a number."""
    while frame.f_globals.get("__name__") == "abc" and frame.f_back:  # as for `numbers.Integral`
        frame = frame.f_back
    return (frame.f_globals.get("__name__") or "").partition(".")[0] not in _FRAMEWORKS
