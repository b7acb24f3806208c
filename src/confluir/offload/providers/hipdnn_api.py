"""hipDNN's backend C API, from the headers in `projects/hipdnn/backend/include` of ROCm/rocm-libraries, and HIP's."""

import ctypes
import os
from ctypes import byref, c_int64, c_void_p
from enum import IntEnum
from typing import Any

from confluir.errors import UnsupportedError
from confluir.offload.providers.common import Handle, load_library

DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 6}
CROSS_CORRELATION = 1
FALLBACK_HEURISTIC = 0
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
_MAX_MESSAGE = 2048
_LIBRARY = "libhipdnn_backend.so"
_SYMBOLS = (
    *("hipdnnCreate", "hipdnnDestroy", "hipdnnGetErrorString", "hipdnnGetLastErrorString"),
    *("hipdnnBackendCreateDescriptor", "hipdnnBackendDestroyDescriptor", "hipdnnBackendFinalize"),
    *("hipdnnBackendSetAttribute", "hipdnnBackendGetAttribute", "hipdnnBackendExecute"),
    # HIP is looked up through hipDNN, which gives the copy that it is linked with.
    *("hipMalloc", "hipFree", "hipMemcpy", "hipGetDevice", "hipSetDevice", "hipGetErrorString"),
)


class Descriptor(IntEnum):
    ENGINE_CONFIG = 2
    HEURISTIC = 3
    PLAN = 4
    GRAPH = 10
    VARIANT_PACK = 11
    TENSOR = 14
    CONVOLUTION = 15
    POINTWISE = 18
    MATMUL = 22


class Pointwise(IntEnum):
    ADD = 2
    GELU_TANH = 19
    GELU = 21
    RELU = 34
    SIGMOID = 37
    TANH = 47


class Type(IntEnum):
    HANDLE = 0
    DATA_TYPE = 1
    BOOLEAN = 2
    INT64 = 3
    POINTER = 6
    HEURISTIC_MODE = 7
    DESCRIPTOR = 13
    CONVOLUTION_MODE = 24
    POINTWISE_MODE = 25


_C_TYPES: dict[Type, Any] = {
    **dict.fromkeys(Type, ctypes.c_int),
    **dict.fromkeys((Type.HANDLE, Type.POINTER, Type.DESCRIPTOR), c_void_p),
    Type.BOOLEAN: ctypes.c_bool,
    Type.INT64: c_int64,
}

# For each kind of descriptor, the number and the type of each attribute.
ATTRIBUTES: dict[Descriptor, dict[str, tuple[int, Type]]] = {
    Descriptor.ENGINE_CONFIG: {},
    Descriptor.HEURISTIC: {
        "mode": (100, Type.HEURISTIC_MODE),
        "graph": (101, Type.DESCRIPTOR),
        "results": (102, Type.DESCRIPTOR),
    },
    Descriptor.PLAN: {"engine_config": (301, Type.DESCRIPTOR), "workspace_size": (302, Type.INT64)},
    Descriptor.GRAPH: {
        "handle": (600, Type.HANDLE),
        "operations": (601, Type.DESCRIPTOR),
        "compute_type": (604, Type.DATA_TYPE),
        "intermediate_type": (605, Type.DATA_TYPE),
        "io_type": (606, Type.DATA_TYPE),
    },
    Descriptor.VARIANT_PACK: {
        "ids": (700, Type.INT64),
        "pointers": (701, Type.POINTER),
        "workspace": (703, Type.POINTER),
    },
    Descriptor.TENSOR: {
        "id": (1300, Type.INT64),
        "data_type": (1302, Type.DATA_TYPE),
        "shape": (1303, Type.INT64),
        "strides": (1304, Type.INT64),
        "is_virtual": (1305, Type.BOOLEAN),
    },
    Descriptor.CONVOLUTION: {
        "w": (1400, Type.DESCRIPTOR),
        "x": (1401, Type.DESCRIPTOR),
        "y": (1402, Type.DESCRIPTOR),
        "compute_type": (1500, Type.DATA_TYPE),
        "mode": (1501, Type.CONVOLUTION_MODE),
        "dilations": (1502, Type.INT64),
        "strides": (1503, Type.INT64),
        "post_paddings": (1504, Type.INT64),
        "pre_paddings": (1505, Type.INT64),
    },
    Descriptor.POINTWISE: {
        "x": (2200, Type.DESCRIPTOR),
        "y": (2201, Type.DESCRIPTOR),
        "other": (2202, Type.DESCRIPTOR),
        "mode": (2300, Type.POINTWISE_MODE),
        "compute_type": (2307, Type.DATA_TYPE),
    },
    Descriptor.MATMUL: {
        "a": (2500, Type.DESCRIPTOR),
        "b": (2501, Type.DESCRIPTOR),
        "c": (2502, Type.DESCRIPTOR),
        "compute_type": (2503, Type.DATA_TYPE),
    },
}


class HipDNNLibrary:
    def __init__(self, path: str | None) -> None:
        usual = [_LIBRARY, os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", _LIBRARY)]
        advice = f"It needs ROCm and an AMD GPU. Name its place if that is unusual: hipdnn=/path/{_LIBRARY}"
        self.c = c = load_library(usual if path is None else [path], _SYMBOLS, "hipDNN", advice)
        c.hipdnnGetErrorString.restype = c.hipGetErrorString.restype = ctypes.c_char_p
        c.hipdnnGetLastErrorString.restype = None
        try:
            self.call("hipGetDevice", byref(device := ctypes.c_int()))
            self.call("hipdnnCreate", byref(handle := Handle()))
        except UnsupportedError as error:
            raise UnsupportedError(f"offload: hipDNN cannot start ({error}). It needs an AMD GPU") from None
        self.device, self.handle = device.value, handle.owned(c.hipdnnDestroy)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.c, name)(*arguments):
            raise UnsupportedError(f"{name}: {self.describe(name, status)}")

    def describe(self, function: str, status: int) -> str:
        """Only right on the thread that made the call."""
        if not function.startswith("hipdnn"):
            return _text(self.c.hipGetErrorString(status))
        message = ctypes.create_string_buffer(_MAX_MESSAGE)
        self.c.hipdnnGetLastErrorString(message, ctypes.c_size_t(_MAX_MESSAGE))
        return ": ".join(filter(None, map(_text, (self.c.hipdnnGetErrorString(status), message.value))))

    def create(self, kind: Descriptor, *parents: Any) -> Handle:
        self.call("hipdnnBackendCreateDescriptor", kind, byref(descriptor := Handle()))
        return descriptor.owned(self.c.hipdnnBackendDestroyDescriptor, self.handle, *parents)

    def build(self, kind: Descriptor, **attributes: Any) -> Handle:
        """A finalized descriptor."""
        descriptor = self.create(kind, attributes)
        for name, value in attributes.items():
            number, type_ = ATTRIBUTES[kind][name]
            items = value if isinstance(value, list | tuple) else [value]
            data = (_C_TYPES[type_] * len(items))(*items)
            self.call("hipdnnBackendSetAttribute", descriptor, number, type_, c_int64(len(items)), data)
        self.call("hipdnnBackendFinalize", descriptor)
        return descriptor

    def get(self, descriptor: Handle, kind: Descriptor, name: str, into: Any = ()) -> int:
        """Fills the array `into`, and returns the number of elements."""
        count, room = c_int64(), c_int64(len(into))
        self.call("hipdnnBackendGetAttribute", descriptor, *ATTRIBUTES[kind][name], room, byref(count), into or None)
        return count.value


def _text(message: bytes | None) -> str:
    return (message or b"").decode(errors="replace")
