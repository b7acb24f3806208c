"""Runs one region on ONNX Runtime's own buffers."""

import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from confluir.dtypes import DType
from confluir.errors import CompileError
from confluir.frontends.onnx import capture_model
from confluir.ir.context import new_context, working_in
from confluir.onnx.variants import Variant, Variants
from confluir.ort import tensors
from confluir.ort.capi import Api
from confluir.ort.graphs import Graph
from confluir.ort.regions import GraphRegion
from confluir.runtime.report import Report


class Kernel:
    def __init__(self, api: Api, region: GraphRegion, options: Mapping[str, Any]) -> None:
        def dtypes(names: Sequence[str]) -> dict[str, np.dtype[Any]]:
            return {name: tensors.PLAIN_TYPES[region.graph.values[name].element_type] for name in names}

        self.nodes = {region.graph.title(node): node.proto.op_type for node in region.nodes}
        self._api, self._model = api, region.model()
        self._inputs, self._outputs, self._weight_names = dtypes(region.inputs), dtypes(region.outputs), region.weights
        self._weights: dict[str, np.ndarray] = {}  # views of ONNX Runtime's memory, for the compiler to read
        self._variants = Variants(self._model, arrays=self._weights, hints=True, **options)
        self._latest: Variant | None = None
        self._input_places: dict[str, int] = {}
        self._output_places: list[int] = []

    @property
    def report(self) -> Report | None:
        return None if self._latest is None else self._latest.executable.report

    def compile(self, graph: Graph) -> None:
        """Raises NeedsExampleError if that has to wait for inputs."""
        with self._borrowing(graph):
            self._variants.prepare()
            self._use(self._variants.held[0])

    def capture(self, graph: Graph, examples: Sequence[np.ndarray] = ()) -> None:
        """Only to see what the importer raises."""
        with self._borrowing(graph), working_in(new_context()):
            capture_model(self._model, examples, arrays=self._weights, hints=True, static=bool(examples))

    @contextmanager
    def _borrowing(self, graph: Graph) -> Iterator[None]:
        self._weights.update({name: graph.borrow(name) for name in self._weight_names})
        try:
            yield
        finally:
            self._weights.clear()  # they may move once the graph is settled

    def connect(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Learn the order of the fused node's inputs and outputs."""
        self._input_places = {name: place for place, name in enumerate(inputs)}
        self._output_places = [outputs.index(name) for name in self._outputs]

    def run(self, context: int) -> None:
        api = self._api
        addresses, shapes, spans, copies = [], [], [], []
        for name, dtype in self._inputs.items():
            value = api.get(api.KernelContext_GetInput, context, self._input_places[name])
            address, shape = api.get(api.GetTensorData, value), tensors.type_and_shape(api, value)[1]
            if address % dtype.itemsize:
                copies.append(tensors.view(address, shape, dtype).copy())
                address = copies[-1].ctypes.data
            addresses.append(address)
            shapes.append(shape)
            spans.append((address, address + math.prod(shape) * dtype.itemsize))

        variant, sizes = self._latest, tuple(shapes)
        if variant is None or variant.fixed or not variant.executable.accepts(sizes):
            variant = self._variant(context, list(map(tensors.view, addresses, shapes, self._inputs.values())))

        output_dtypes, postponed = list(self._outputs.values()), []

        def allocate(shape: tuple[int, ...], _: DType, number: int) -> tuple[None, int]:
            dims, dtype = (ctypes.c_int64 * len(shape))(*shape), output_dtypes[number]
            value = api.get(api.KernelContext_GetOutput, context, self._output_places[number], dims, len(shape))
            start = api.get(api.GetTensorMutableData, value)
            end = start + math.prod(shape) * dtype.itemsize
            # IO binding can put an output anywhere, even on top of an input that is still to be read.
            if start % dtype.itemsize or any(low < end and start < high for low, high in spans):
                postponed.append((tensors.view(start, shape, dtype), np.empty(shape, dtype)))
                return None, postponed[-1][1].ctypes.data
            return None, start

        variant.executable.run_in_place(addresses, sizes, allocate)
        for output, result in postponed:
            output[...] = result

    def _variant(self, context: int, inputs: list[np.ndarray]) -> Variant:
        api = self._api
        if len(self._weights) < len(self._weight_names):  # from now on they stay put, for as long as the session lives
            places = {name: self._input_places[name] for name in self._weight_names}
            values = {name: api.get(api.KernelContext_GetInput, context, place) for name, place in places.items()}
            self._weights.update({name: tensors.borrow(api, value) for name, value in values.items()})
        return self._use(self._variants.variant(inputs))

    def _use(self, variant: Variant) -> Variant:
        # ONNX Runtime sizes an output by the type that it inferred itself.
        for (name, expected), spec in zip(self._outputs.items(), variant.executable.outputs, strict=True):
            if spec.dtype.numpy != expected:
                raise CompileError(f"{name!r} comes out as {spec.dtype}, but ONNX Runtime expects {expected}")
        self._latest = variant
        return variant
