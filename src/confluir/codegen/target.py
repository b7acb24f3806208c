"""What the code generator needs to know about a CPU."""

from dataclasses import dataclass, replace

from confluir.dtypes import DType
from confluir.errors import InputError, UnsupportedError
from confluir.runtime import host


@dataclass(frozen=True)
class Target:
    cpu: str  # as LLVM names it
    features: frozenset[str]  # as /proc/cpuinfo names them
    vector_bits: int
    registers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    def lanes(self, dtype: DType) -> int:
        """Narrow types get as many lanes as f32, which they are usually mixed with."""
        return self.vector_bits // max(dtype.bits, 32)


_V2 = frozenset({"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"})
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

TARGETS = {
    target.cpu: target
    for target in (
        Target("x86-64-v4", _V4, vector_bits=512, registers=32, l2_bytes=1 << 20),
        Target("x86-64-v3", _V3, vector_bits=256, registers=16),
        Target("x86-64-v2", _V2, vector_bits=128, registers=16, l2_bytes=256 << 10),
    )
}


def target_named(name: str | None) -> Target:
    """None is the best level that this machine runs, with its own cache sizes."""
    if name is not None:
        if name not in TARGETS:
            raise InputError(f"target: expected one of {', '.join(sorted(TARGETS))} or None, got {name!r}")
        return TARGETS[name]
    for target in TARGETS.values():
        if target.features <= host.cpu_flags():
            l1, l2 = host.cache_bytes(1) or target.l1_bytes, host.cache_bytes(2) or target.l2_bytes
            return replace(target, l1_bytes=l1, l2_bytes=l2)
    raise UnsupportedError(f"this CPU lacks {', '.join(sorted(_V2 - host.cpu_flags()))}, and so is below x86-64-v2")


def stand_in_for(target: Target) -> Target | None:
    """The same vectors and tiles in this CPU's instructions, if it cannot run the target's own."""
    if target.features <= host.cpu_flags():
        return None
    own = target_named(None)
    return replace(target, cpu=own.cpu, features=own.features)
