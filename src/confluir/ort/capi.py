"""ONNX Runtime's C API through ctypes. Handles are plain integers."""

import ctypes
from collections.abc import Callable, Mapping
from ctypes import byref, c_char_p, c_void_p
from enum import IntEnum
from typing import Any

from confluir.errors import CompileError

VERSION = 24


class ErrorCode(IntEnum):
    """`OrtErrorCode`. EP_FAIL is left out: on that, the Python package drops the provider and runs again."""

    FAIL = 1
    INVALID_ARGUMENT = 2
    NOT_IMPLEMENTED = 9


class Severity(IntEnum):
    INFO = 1
    WARNING = 2


# Each function's place in `OrtApi`, which only ever grows, and its number of arguments.
_FUNCTIONS = {
    "CreateStatus": (0, 2),
    "GetErrorMessage": (2, 1),
    "GetTensorMutableData": (51, 2),
    "CastTypeInfoToTensorInfo": (55, 2),
    "GetOnnxTypeFromTypeInfo": (56, 2),
    "GetTensorElementType": (60, 2),
    "GetDimensionsCount": (61, 2),
    "GetDimensions": (62, 3),
    "GetSymbolicDimensions": (63, 3),
    "KernelContext_GetInput": (90, 3),
    "KernelContext_GetOutput": (91, 5),
    "ReleaseStatus": (93, 1),
    "ReleaseValue": (96, 1),
    "ReleaseTypeInfo": (98, 1),
    "CastTypeInfoToSequenceTypeInfo": (104, 2),
    "GetSequenceElementType": (107, 2),
    "Logger_LogMessage": (247, 6),
    "ReadOpAttr": (272, 5),
    "GetValueInfoName": (289, 2),
    "GetValueInfoTypeInfo": (290, 2),
    "GetKeyValuePairs": (298, 4),
    "ReleaseKeyValuePairs": (300, 1),
    "HardwareDevice_Type": (307, 1),
    "GetEpApi": (317, 0),
    "GetTensorSizeInBytes": (318, 2),
    "ValueInfo_GetInitializerValue": (326, 2),
    "ValueInfo_IsConstantInitializer": (331, 2),
    "ValueInfo_IsFromOuterScope": (332, 2),
    "Graph_GetName": (333, 2),
    "Graph_GetOnnxIRVersion": (335, 2),
    "Graph_GetNumOperatorSets": (336, 2),
    "Graph_GetOperatorSets": (337, 4),
    "Graph_GetNumInputs": (338, 2),
    "Graph_GetInputs": (339, 3),
    "Graph_GetNumOutputs": (340, 2),
    "Graph_GetOutputs": (341, 3),
    "Graph_GetNumInitializers": (342, 2),
    "Graph_GetInitializers": (343, 3),
    "Graph_GetNumNodes": (344, 2),
    "Graph_GetNodes": (345, 3),
    "Graph_GetParentNode": (346, 2),
    "Node_GetId": (348, 2),
    "Node_GetName": (349, 2),
    "Node_GetOperatorType": (350, 2),
    "Node_GetDomain": (351, 2),
    "Node_GetNumInputs": (353, 2),
    "Node_GetInputs": (354, 3),
    "Node_GetNumOutputs": (355, 2),
    "Node_GetOutputs": (356, 3),
    "Node_GetNumImplicitInputs": (357, 2),
    "Node_GetImplicitInputs": (358, 3),
    "Node_GetNumAttributes": (359, 2),
    "Node_GetAttributes": (360, 3),
    "OpAttr_GetTensorAttributeAsOrtValue": (362, 2),
    "OpAttr_GetType": (363, 2),
    "OpAttr_GetName": (364, 2),
    "Node_GetNumSubgraphs": (365, 2),
    "Node_GetSubgraphs": (366, 4),
    "Node_GetEpName": (368, 2),
    "GetTensorData": (378, 2),
    "GetSessionOptionsConfigEntries": (379, 2),
    "TensorTypeAndShape_HasShape": (390, 1),
    "GetTensorElementTypeAndShapeDataReference": (414, 4),
}
_PROVIDER_FUNCTIONS = {"CreateEpDevice": (0, 5), "EpGraphSupportInfo_AddNodesToFuse": (2, 4)}  # in `OrtEpApi`


class Api:
    """The functions above, as attributes. Every argument and result is one machine word."""

    def __init__(self, base: int) -> None:
        self._bind(_function(base, 0, 1)(VERSION), _FUNCTIONS)  # `GetApi` heads an `OrtApiBase`
        self._bind(self.GetEpApi(), _PROVIDER_FUNCTIONS)

    def _bind(self, table: int, functions: dict[str, tuple[int, int]]) -> None:
        vars(self).update({name: _function(table, *place) for name, place in functions.items()})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(f"ONNX Runtime's {name} is not bound")

    def check(self, status: int | None) -> None:
        if status:
            message = decode(ctypes.string_at(self.GetErrorMessage(status)))
            self.ReleaseStatus(status)
            raise CompileError(f"ONNX Runtime says: {message}")

    def get(self, function: Callable[..., Any], *arguments: Any) -> int:
        """What a function stores through its last argument: a handle, a count, an enum or a bool."""
        result = c_void_p()
        self.check(function(*arguments, byref(result)))
        return result.value or 0

    def text(self, function: Callable[..., Any], handle: int) -> str:
        result = c_char_p()
        self.check(function(handle, byref(result)))
        return decode(result.value)

    def handles(self, owner: str, plural: str, handle: int) -> list[int]:
        """One of the lists that a graph or node has. An optional value that is left out is 0."""
        count = self.get(getattr(self, f"{owner}_GetNum{plural}"), handle)
        result = (ctypes.c_size_t * count)()
        if count:
            self.check(getattr(self, f"{owner}_Get{plural}")(handle, result, count))
        return list(result)

    def settings(self, session_options: int) -> dict[str, str]:
        pairs = self.get(self.GetSessionOptionsConfigEntries, session_options)
        keys, values, count = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_size_t()
        self.GetKeyValuePairs(pairs, byref(keys), byref(values), byref(count))
        settings = dict(zip(texts(keys.value, count.value), texts(values.value, count.value), strict=True))
        self.ReleaseKeyValuePairs(pairs)
        return settings

    def log(self, logger: int, severity: Severity, message: str) -> None:
        self.check(self.Logger_LogMessage(logger, severity, encode(message), b"confluir", 0, b""))


def structure(members: Mapping[str, int]) -> Any:
    """One of the structures that a provider fills in: a version, then function pointers. Later ones are null."""
    return (ctypes.c_size_t * 32)(VERSION, *members.values())


def words(address: int, count: int) -> Any:
    """An array of pointers or sizes in someone else's memory."""
    return (ctypes.c_size_t * count).from_address(address)


def texts(address: int, count: int) -> list[str]:
    return [decode(item) for item in (c_char_p * count).from_address(address)]


def decode(text: bytes | None) -> str:
    return (text or b"").decode(errors="backslashreplace")


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace").replace(b"\0", b"\\0")


def _function(table: int, place: int, arguments: int) -> Callable[..., Any]:
    # These keep the GIL: they are short, and taking it back from a busy thread costs milliseconds.
    return ctypes.PYFUNCTYPE(c_void_p, *[c_void_p] * arguments)(words(table, place + 1)[place])
