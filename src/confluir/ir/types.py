"""Conversions between our shapes and dtypes and MLIR's types."""

from collections.abc import Sequence

from torch_mlir import ir

from confluir import dtypes
from confluir.dtypes import DType
from confluir.errors import UnsupportedError
from confluir.formula import Size

_VALUE_TENSOR = "!torch.vtensor"
_FLOAT_TYPES = {"f16": ir.F16Type, "bf16": ir.BF16Type, "f32": ir.F32Type, "f64": ir.F64Type}


def torch_type(name: str) -> ir.Type:
    """The bindings have no classes for the torch dialect's types, so parsing is the only constructor."""
    return ir.Type.parse(f"!torch.{name}")


def torch_tensor_type(shape: Sequence[Size | None], dtype: DType) -> ir.Type:
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in shape)
    return torch_type(f"vtensor<[{sizes}],{dtype.mlir}>")


def _real(dtype: DType) -> DType:
    if dtype.is_complex:
        raise UnsupportedError("complex numbers are only supported in the torch dialect")
    return dtype


def element_type(dtype: DType) -> ir.Type:
    if _real(dtype).is_float:
        return _FLOAT_TYPES[dtype.mlir].get()
    return ir.IntegerType.get_signless(dtype.bits)


def builtin_tensor_type(shape: Sequence[Size | None], dtype: DType) -> ir.Type:
    return ir.RankedTensorType.get(static_or_dynamic(shape), element_type(dtype))


def static_or_dynamic(sizes: Sequence[Size | None]) -> list[int]:
    return [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in sizes]


def scalar_dtype(type_: ir.Type) -> DType:
    return dtypes.int64 if isinstance(type_, ir.IndexType) else _real(dtypes.lookup(str(type_)))


def is_tensor(type_: ir.Type) -> bool:
    return isinstance(type_, ir.RankedTensorType) or str(type_).startswith(_VALUE_TENSOR)


def read_tensor_type(type_: ir.Type) -> tuple[tuple[int | None, ...], DType]:
    """The sizes (None where dynamic) and dtype of a torch or builtin tensor type."""
    if isinstance(type_, ir.RankedTensorType):
        return tuple(size if size >= 0 else None for size in type_.shape), scalar_dtype(type_.element_type)
    sizes, bracket, element = str(type_).removeprefix(_VALUE_TENSOR + "<[").removesuffix(">").partition("],")
    if not bracket or not str(type_).startswith(_VALUE_TENSOR):
        raise UnsupportedError(f"expected a tensor type with a known rank and dtype, got {type_}")
    return tuple(None if size == "?" else int(size) for size in sizes.split(",") if size), dtypes.lookup(element)


def integer(value: int, bits: int = 64) -> ir.Attribute:
    """An integer attribute; `value` wraps around."""
    half = 1 << (bits - 1)
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), (value + half) % (2 * half) - half)
