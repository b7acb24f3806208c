"""Instruction sets as tables, and the choice among them."""

from dataclasses import replace

from confluir.codegen.isa import x86
from confluir.codegen.isa.table import Dot, Intrinsic, Isa
from confluir.errors import InputError, UnsupportedError
from confluir.runtime import host

__all__ = ["TARGETS", "Dot", "Intrinsic", "Isa", "in_instructions_of", "stand_in_for", "target_named"]

TARGETS = {isa.cpu: isa for isa in x86.LEVELS}


def target_named(name: str | None) -> Isa:
    """None is the best level that this machine runs, with its own cache sizes."""
    if name is not None:
        if name not in TARGETS:
            raise InputError(f"target: expected one of {', '.join(sorted(TARGETS))} or None, got {name!r}")
        return TARGETS[name]
    for isa in TARGETS.values():
        if isa.features <= host.cpu_flags():
            l1, l2 = host.cache_bytes(1) or isa.l1_bytes, host.cache_bytes(2) or isa.l2_bytes
            return replace(isa, l1_bytes=l1, l2_bytes=l2)
    lacking = ", ".join(sorted(isa.features - host.cpu_flags()))
    raise UnsupportedError(f"this CPU lacks {lacking}, and so is below {isa.cpu}")


def in_instructions_of(host_isa: Isa, target: Isa) -> Isa:
    """The vectors, tiles and dot products of `target`, in the instructions of `host_isa`."""
    return replace(
        host_isa,
        vector_bits=target.vector_bits,
        registers=target.registers,
        dots=target.dots,
        l1_bytes=target.l1_bytes,
        l2_bytes=target.l2_bytes,
    )


def stand_in_for(target: Isa) -> Isa | None:
    """What lays out weights as `target` does, if this CPU cannot run the target's own instructions."""
    return None if target.features <= host.cpu_flags() else in_instructions_of(target_named(None), target)
