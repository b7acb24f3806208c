"""What each dtype can hold."""

import numpy as np

from confluir import dtypes
from confluir.dtypes import DType
from confluir.pi.core.errors import ArgumentError
from confluir.pi.core.options import as_dtype


class finfo:
    def __init__(self, type: DType = dtypes.float32) -> None:
        if not as_dtype(type).is_float:
            raise ArgumentError(f"finfo takes a floating-point dtype; for {type} use iinfo")
        import ml_dtypes  # slow to import, and rarely needed

        limits = ml_dtypes.finfo(as_dtype(type).numpy)
        self.bits, self.dtype = int(limits.bits), as_dtype(type).name
        self.max, self.min, self.eps = float(limits.max), float(limits.min), float(limits.eps)
        self.tiny = self.smallest_normal = float(limits.smallest_normal)
        self.resolution = 10.0 ** -int(limits.precision)


class iinfo:
    def __init__(self, type: DType) -> None:
        if not as_dtype(type).is_integer:
            raise ArgumentError(f"iinfo takes an integer dtype, not {type}")
        limits = np.iinfo(as_dtype(type).numpy)
        self.bits, self.dtype, self.max, self.min = limits.bits, as_dtype(type).name, int(limits.max), int(limits.min)
