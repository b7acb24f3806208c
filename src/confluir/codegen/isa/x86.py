"""The levels of x86-64."""

from confluir.codegen.isa.table import Dot, Intrinsic, Isa
from confluir.dtypes import float32, float64, int16, int32

# Each feature as Linux names it, and as LLVM does.
_V2 = {
    "cx16": "cx16",
    "lahf_lm": "sahf",
    "pni": "sse3",
    "popcnt": "popcnt",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "ssse3": "ssse3",
}
_V3 = _V2 | {"abm": "lzcnt", "bmi1": "bmi"} | {x: x for x in ("avx", "avx2", "bmi2", "f16c", "fma", "movbe", "xsave")}
_V4 = _V3 | {x: x for x in ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")}


def _intrinsic(name: str, feature: str, *operands: int) -> Intrinsic:
    return Intrinsic(f"llvm.x86.{name}", frozenset([feature]), operands)


_SSE_DOTS = (Dot(int16, int16, int32, columns=4, depth=2, intrinsic=_intrinsic("sse2.pmadd.wd", "ssse3", 1, 2)),)
_AVX2_DOTS = (
    Dot(float32, float32, float32, columns=8, is_fused=True),
    Dot(float64, float64, float64, columns=4, is_fused=True),
    Dot(int16, int16, int32, columns=8, depth=2, intrinsic=_intrinsic("avx2.pmadd.wd", "avx2", 1, 2)),
)
_AVX512_DOTS = (
    Dot(float32, float32, float32, columns=16, is_fused=True),
    Dot(float64, float64, float64, columns=8, is_fused=True),
    Dot(int16, int16, int32, columns=16, depth=2, intrinsic=_intrinsic("avx512.pmaddw.d.512", "avx512bw", 1, 2)),
)

# Its last operands ask for every lane, and for the current rounding mode.
_SCALEF = Intrinsic("llvm.x86.avx512.mask.scalef.ps.512", frozenset(["avx512f"]), (0, 1, 0), ((-1, int16), (4, int32)))


def _level(
    cpu: str, features: dict[str, str], dots: tuple[Dot, ...], bits: int, masked_bits: tuple[int, ...], l2_bytes: int
) -> Isa:
    return Isa(
        cpu=cpu,
        features=frozenset(features),
        llvm_features=tuple(features.values()),
        vector_bits=bits,
        registers=32 if "avx512f" in features else 16,
        register_prefix="xmm",
        masked_bits=masked_bits,
        dots=dots,
        has_fma="fma" in features,
        converts_f16="f16c" in features,
        spin_hint="llvm.x86.sse2.pause",
        store_fence="llvm.x86.sse.sfence",
        scale=_SCALEF if _SCALEF.needs <= features.keys() else None,
        l2_bytes=l2_bytes,
    )


# The best comes first.
LEVELS = (
    _level("x86-64-v4", _V4, _AVX512_DOTS, bits=512, masked_bits=(8, 16, 32, 64), l2_bytes=1 << 20),
    _level("x86-64-v3", _V3, _AVX2_DOTS, bits=256, masked_bits=(32, 64), l2_bytes=512 << 10),
    _level("x86-64-v2", _V2, _SSE_DOTS, bits=128, masked_bits=(), l2_bytes=256 << 10),
)
