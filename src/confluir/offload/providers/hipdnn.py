"""hipDNN on an AMD GPU, through its backend API."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from confluir.errors import UnsupportedError
from confluir.offload.calls import WORKSPACE, Call, Variable
from confluir.offload.patterns import Op, Pattern
from confluir.offload.provider import Compiled, Memory, Provider
from confluir.offload.providers import hipdnn_api as api
from confluir.offload.providers.common import ADD, CONVOLUTION, MATMUL, Handle, with_equal_ranks
from confluir.offload.providers.hipdnn_api import Descriptor, Pointwise
from confluir.offload.region import Operation, Region, Tensor

_MODES = {
    "aten.add.Tensor": Pointwise.ADD,
    "aten.relu": Pointwise.RELU,
    "aten.gelu": Pointwise.GELU,
    "aten.sigmoid": Pointwise.SIGMOID,
    "aten.tanh": Pointwise.TANH,
}
_ACTIVATION = Op("aten.relu", "aten.gelu", "aten.sigmoid", "aten.tanh", optional=True)
_FLOAT = api.DATA_TYPES["float32"]


class _DeviceMemory(Memory):
    """hipDNN runs on the default stream, with which `hipMemcpy` keeps order."""

    def __init__(self, library: api.HipDNNLibrary) -> None:
        self._library = library

    def allocate(self, nbytes: int) -> int:
        if status := self._library.c.hipMalloc(ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(nbytes)):
            reason = self._library.describe("hipMalloc", status)
            raise MemoryError(f"cannot allocate {nbytes:,} bytes on the GPU: {reason}")
        return address.value or 0

    def free(self, address: int) -> None:
        self._library.c.hipFree(ctypes.c_void_p(address))

    def upload(self, destination: object, source: object, nbytes: int) -> Call:
        return Call(self._library.c.hipMemcpy, destination, source, nbytes, api.HOST_TO_DEVICE)

    def download(self, destination: object, source: object, nbytes: int) -> Call:
        return Call(self._library.c.hipMemcpy, destination, source, nbytes, api.DEVICE_TO_HOST)


class HipDNN(Provider):
    name = "hipdnn"
    patterns = (
        Pattern(CONVOLUTION, ADD, ADD, _ACTIVATION, dtypes=api.DATA_TYPES),
        Pattern(MATMUL, ADD, ADD, _ACTIVATION, dtypes=api.DATA_TYPES, layout="row-or-column-major"),
    )

    def __init__(self, library: str | os.PathLike[str] | None = None) -> None:
        self._library = api.HipDNNLibrary(None if library is None else os.fspath(library))
        self._lock = threading.RLock()
        self.memory = _DeviceMemory(self._library)

    @contextmanager
    def in_use(self, threads: int) -> Iterator[None]:
        """A handle serves one thread at a time, and each thread has a current device of its own."""
        with self._lock:
            self._library.call("hipGetDevice", ctypes.byref(before := ctypes.c_int()))
            self._library.call("hipSetDevice", self._library.device)
            try:
                yield
            finally:
                self._library.c.hipSetDevice(before)

    def explain(self, call: Call, status: int) -> str:
        return self._library.describe(call.name, status)

    def compile(self, region: Region) -> Compiled:
        plan = self._plan(self._graph(with_equal_ranks(region)))
        self._library.get(plan, Descriptor.PLAN, "workspace_size", workspace := (ctypes.c_int64 * 1)())
        c, pack, operands = self._library.c, Variable(), [*region.inputs, region.output]
        attributes: dict[str, list[object]] = {
            "ids": [x.id for x in operands],
            "pointers": [x.address for x in operands],
            "workspace": [WORKSPACE if workspace[0] else None],
        }
        # A finalized variant pack cannot be changed, so each execution makes its own.
        destroy = Call(c.hipdnnBackendDestroyDescriptor, pack)
        calls = [Call(c.hipdnnBackendCreateDescriptor, Descriptor.VARIANT_PACK, pack.address, undo=destroy)]
        for name, attribute in api.ATTRIBUTES[Descriptor.VARIANT_PACK].items():
            calls.append(Call(c.hipdnnBackendSetAttribute, pack, *attribute, len(attributes[name]), attributes[name]))
        calls += [Call(c.hipdnnBackendFinalize, pack), Call(c.hipdnnBackendExecute, self._library.handle, plan, pack)]
        return Compiled(calls, workspace[0])

    def _graph(self, region: Region) -> Handle:
        build, tensors = self._library.build, dict[int, Handle]()
        stored = {x.id for x in (*region.inputs, region.output)}

        def tensor(x: Tensor) -> Handle:
            if x.id not in tensors:
                is_virtual = x.id not in stored
                layout = {"shape": x.shape, "strides": x.strides, "is_virtual": is_virtual}
                data_type = _FLOAT if is_virtual else api.DATA_TYPES[x.dtype]
                tensors[x.id] = build(Descriptor.TENSOR, id=x.id, data_type=data_type, **layout)
            return tensors[x.id]

        def operation(op: Operation) -> Handle:
            operands, y = [tensor(x) for x in op.tensors], tensor(op.result)
            if op.name == "aten.matmul":
                return build(Descriptor.MATMUL, a=operands[0], b=operands[1], c=y, compute_type=_FLOAT)
            if op.name == "aten.convolution":
                window = {"strides": op["stride"], "dilations": op["dilation"], "mode": api.CROSS_CORRELATION}
                window |= {"pre_paddings": op["padding"], "post_paddings": op["padding"]}
                return build(Descriptor.CONVOLUTION, x=operands[0], w=operands[1], y=y, compute_type=_FLOAT, **window)
            mode = Pointwise.GELU_TANH if op.arguments.get("approximate") == "tanh" else _MODES[op.name]
            inputs = dict(zip(("x", "other"), operands, strict=False))
            return build(Descriptor.POINTWISE, **inputs, y=y, mode=mode, compute_type=_FLOAT)

        operations = [operation(op) for op in _with_bias_apart(region)]
        types = {"compute_type": _FLOAT, "intermediate_type": _FLOAT, "io_type": api.DATA_TYPES[region.output.dtype]}
        return build(Descriptor.GRAPH, handle=self._library.handle, operations=operations, **types)

    def _plan(self, graph: Handle) -> Handle:
        """From the best engine that can build one."""
        library, refusal = self._library, UnsupportedError("hipDNN has no engine for it")
        heuristic = library.build(Descriptor.HEURISTIC, graph=graph, mode=api.FALLBACK_HEURISTIC)
        count = library.get(heuristic, Descriptor.HEURISTIC, "results")
        configs = [library.create(Descriptor.ENGINE_CONFIG, heuristic) for _ in range(count)]
        if configs:
            count = library.get(heuristic, Descriptor.HEURISTIC, "results", (ctypes.c_void_p * count)(*configs))
        for config in configs[:count]:
            try:
                library.call("hipdnnBackendFinalize", config)
                return library.build(Descriptor.PLAN, engine_config=config)
            except UnsupportedError as error:
                refusal = UnsupportedError(str(error))
        raise refusal


def _with_bias_apart(region: Region) -> list[Operation]:
    """hipDNN's convolution has no bias, and infers the groups from the shapes."""
    first, *rest = region.operations
    if (bias := first.arguments.get("bias")) is None:
        return [first, *rest]
    product = replace(first.result, id=region.output.id + 1)
    column = replace(bias, shape=(1, *bias.shape, *[1] * (product.rank - 2)), order=product.order)
    addition = Operation("aten.add.Tensor", {"self": product, "other": column}, first.result)
    return [Operation(first.name, {**first.arguments, "bias": None}, product), addition, *rest]
