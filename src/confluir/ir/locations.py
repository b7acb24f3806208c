"""Source locations: where in the user's code an op comes from."""

from collections.abc import Sequence

from torch_mlir import ir

UNKNOWN = "unknown location"


def from_frames(frames: Sequence[tuple[str, int]]) -> ir.Location:
    """A call stack, innermost frame first."""
    files = [ir.Location.file(name, line, 0) for name, line in frames]
    if len(files) > 1:
        return ir.Location.callsite(files[0], files[1:])
    return files[0] if files else ir.Location.unknown()


def describe(location: ir.Location) -> str:
    """The innermost `file:line`."""
    if isinstance(location, ir.FileLineColLoc):
        return f"{location.filename}:{location.start_line}"
    if isinstance(location, ir.CallSiteLoc):
        return describe(location.callee)
    if isinstance(location, ir.FusedLoc):
        return next((text for text in map(describe, location.locations) if text != UNKNOWN), UNKNOWN)
    if isinstance(location, ir.NameLoc):
        inner = describe(location.child_loc)
        return location.name_str if inner == UNKNOWN else inner
    return UNKNOWN
