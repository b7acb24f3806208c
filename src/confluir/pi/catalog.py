"""Every function of `pi`, as a module to import them from. The stub beside this file lists them for editors."""

from confluir.pi.surface import FUNCTIONS

globals().update(FUNCTIONS)
__all__ = list(FUNCTIONS)
