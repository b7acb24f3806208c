"""How elements look in memory. In registers a bool is an i1, and both kinds of half-precision float are an f32."""

from confluir.codegen.llvm.builder import Value
from confluir.dtypes import DType, bfloat16, bool_, float16, float32, int8, int16, int32

_SIGN, _MAGNITUDE, _INFINITY = -(1 << 31), 0x7FFFFFFF, 0x7F800000
_REBIAS = (127 - 15) << 23


def stored_type(dtype: DType) -> DType:
    return int8 if dtype is bool_ else int16 if dtype.wide is not dtype else dtype


def decode(raw: Value, dtype: DType) -> Value:
    if dtype is bool_:
        return raw != 0
    if dtype is bfloat16:
        return (raw.convert("extui", int32) << 16).convert("bitcast", float32)
    if dtype is not float16:
        return raw
    if raw.code.isa.converts_f16:
        return raw.convert("bitcast", float16).convert("extf", float32)
    bits = raw.convert("extsi", int32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.convert("bitcast", float32) * 2.0**112).convert("bitcast", int32)
    return ((shifted >= 0x7C00 << 13).select(shifted | _INFINITY, finite) | (bits & _SIGN)).convert("bitcast", float32)


def encode(value: Value, dtype: DType) -> Value:
    """Floats round to the nearest, and to even on a tie."""
    if dtype is bool_:
        return value.convert("extui", int8)
    if dtype.wide is dtype:
        return value
    if dtype is float16 and value.code.isa.converts_f16:
        return value.convert("truncf", float16).convert("bitcast", int16)
    bits = value.convert("bitcast", int32)
    if dtype is bfloat16:
        return (value != value).select(0x7FC0, _round_off(bits, 16)).convert("trunci", int16)
    magnitude = bits & _MAGNITUDE
    # Adding 0.5 lines the bits of a subnormal up with the end of the mantissa, and rounds them.
    subnormal = (magnitude.convert("bitcast", float32) + 0.5).convert("bitcast", int32) - 0x3F000000
    normal = _round_off(magnitude - _REBIAS, 13).minimum(0x7C00)
    half = (magnitude > _INFINITY).select(0x7E00, (magnitude < _REBIAS + (1 << 23)).select(subnormal, normal))
    return (half | ((bits >> 16) & 0x8000)).convert("trunci", int16)


def rounded(value: Value, dtype: DType) -> Value:
    return value if dtype.wide is dtype else decode(encode(value, dtype), dtype)


def _round_off(bits: Value, count: int) -> Value:
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count
