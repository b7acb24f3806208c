"""Tells what torch cannot trace, which may run in eager, from a bug in Confluir, which must not be hidden so."""

import traceback

from confluir.errors import UnsupportedError


def is_our_bug(error: Exception) -> bool:
    """torch refuses with exceptions of every class, so what counts is whose code raised it."""
    if isinstance(error, UnsupportedError):
        return False
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return innermost.f_globals.get("__name__", "").startswith("confluir.")
