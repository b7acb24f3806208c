"""PyTorch's API without PyTorch: `from confluir import pi as torch`."""

from math import e, inf, nan, pi

from confluir.dtypes import DType as dtype
from confluir.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from confluir.dtypes import bool_ as bool
from confluir.dtypes import promote as promote_types
from confluir.pi import catalog, linalg, nn, special
from confluir.pi.catalog import *  # noqa: F403
from confluir.pi.control import cond, while_loop
from confluir.pi.core import ops
from confluir.pi.core.options import can_cast, device, layout, memory_format
from confluir.pi.core.overloads import promoted as result_type
from confluir.pi.core.sizes import Size, sym_max, sym_min
from confluir.pi.core.symbolic import SymInt
from confluir.pi.core.tensor import Tensor
from confluir.pi.functions.creation import BoolTensor, ByteTensor, DoubleTensor, FloatTensor, IntTensor, LongTensor
from confluir.pi.functions.random import Generator
from confluir.pi.limits import finfo, iinfo
from confluir.pi.modes import (
    cuda,
    enable_grad,
    get_default_dtype,
    inference_mode,
    is_grad_enabled,
    jit,
    no_grad,
    set_default_dtype,
    set_grad_enabled,
)
from confluir.pi.printing import mlir_mod_ctx

half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
contiguous_format, preserve_format, channels_last, channels_last_3d = memory_format
strided, newaxis = layout.strided, None

__all__ = [
    "BoolTensor",
    "ByteTensor",
    "DoubleTensor",
    "FloatTensor",
    "Generator",
    "IntTensor",
    "LongTensor",
    "Size",
    "SymInt",
    "Tensor",
    "bfloat16",
    "bool",
    "can_cast",
    "channels_last",
    "channels_last_3d",
    "cond",
    "contiguous_format",
    "cuda",
    "device",
    "double",
    "dtype",
    "e",
    "enable_grad",
    "finfo",
    "float",
    "float16",
    "float32",
    "float64",
    "get_default_dtype",
    "half",
    "iinfo",
    "inf",
    "inference_mode",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_grad_enabled",
    "jit",
    "layout",
    "linalg",
    "long",
    "memory_format",
    "mlir_mod_ctx",
    "nan",
    "newaxis",
    "nn",
    "no_grad",
    "ops",
    "pi",
    "preserve_format",
    "promote_types",
    "result_type",
    "set_default_dtype",
    "set_grad_enabled",
    "short",
    "special",
    "strided",
    "sym_max",
    "sym_min",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "while_loop",
]  # fmt: skip
__all__ += catalog.__all__
