"""One session's provider: ONNX Runtime asks it what it can run, then for the functions that run it."""

import ctypes
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from confluir.frontends.onnx import NeedsExampleError
from confluir.ort import claims
from confluir.ort.callbacks import keep, reporting, returning
from confluir.ort.capi import Api, Severity, structure, texts, words
from confluir.ort.graphs import Graph, value_names
from confluir.ort.kernel import Kernel
from confluir.ort.options import NAME, Options, read_options
from confluir.ort.report import Claimed, Report

REPORT_REQUEST = "ep.confluir.report"  # a dynamic option, which is the one way from a session to its provider
answers = threading.local()

# By the address of their structures. Sessions may outlive this module, so these never die.
_providers: dict[int, "ExecutionProvider"] = keep({})
_kernels: dict[int, Kernel] = keep({})


class Callbacks:
    """The members of an `OrtEp` and of an `OrtNodeComputeInfo`, in order."""

    def __init__(self, api: Api) -> None:
        nothing = returning(0)
        self.provider = {
            "GetName": returning(NAME),
            "GetCapability": reporting(api, lambda this, *rest: _providers[this].claim(*rest), 3),
            "Compile": reporting(api, lambda this, *rest: _providers[this].hand_over(*rest), 5),
            "ReleaseNodeComputeInfos": nothing,  # they go with the provider
            "GetPreferredDataLayout": 0,
            "ShouldConvertDataLayoutForOp": 0,
            "SetDynamicOptions": reporting(api, _answer, 4),
        }
        self.kernel = {
            "CreateState": nothing,
            "Compute": reporting(api, lambda this, state, context: _kernels[this].run(context), 3),
            "ReleaseState": nothing,
        }


class ExecutionProvider:
    def __init__(self, api: Api, callbacks: Callbacks, options: Options, logger: int) -> None:
        self._api, self._callbacks, self._options, self._logger = api, callbacks, options, logger
        self.structure = structure(callbacks.provider)
        self.kernels: list[tuple[Any, Kernel]] = []  # each with its structure
        self._offered: dict[str, Kernel] = {}  # by the names of their outputs
        self._left: dict[str, str] = {}
        self._left_in_subgraphs: dict[str, str] = {}
        self._is_tentative = False
        self._failure: BaseException | None = None

    def report(self) -> Report:
        return Report([Claimed(dict(kernel.nodes), kernel.report) for _, kernel in self.kernels], dict(self._left))

    def claim(self, handle: int, support: int) -> None:
        """Called for each subgraph, innermost first, and then for the model; all again if a function is inlined."""
        api = self._api
        try:
            if self._failure is None:
                return self._claim(Graph(api, handle), support)
        except BaseException as error:
            self._failure = error
        # An error returned from here is only logged, so claim some node and fail when asked to compile it.
        free = [node for node in api.handles("Graph", "Nodes", handle) if not api.text(api.Node_GetEpName, node)]
        self._fuse(support, free[:1], needs_constants=True)

    def _claim(self, graph: Graph, support: int) -> None:
        self._offered = {}
        # ONNX Runtime asks about a model with local functions several times before it settles on a graph.
        self._is_tentative |= claims.may_call_functions(graph)
        decision = claims.Decision(self._api, graph, self._options, compiles=not self._is_tentative)
        for region, kernel in decision.claimed:
            is_final = region.has_fixed_shapes and kernel.report is not None
            self._fuse(support, [node.handle for node in region.nodes], needs_constants=not is_final)
            self._offered |= dict.fromkeys(region.outputs, kernel)
        for failure in decision.failures:
            self._api.log(self._logger, Severity.WARNING, f"Confluir left nodes that it failed to compile: {failure}")

        self._left_in_subgraphs |= decision.left
        for node in graph.nodes:
            if node.provider not in ("", NAME):  # perhaps only because we left it in an earlier round
                title = graph.title(node)
                self._left_in_subgraphs[title] = self._left.get(title, f"{node.provider} was asked first")
        if not graph.is_nested:
            self._left, self._left_in_subgraphs = self._left_in_subgraphs, {}
        for title, reason in decision.left.items():
            self._api.log(self._logger, Severity.INFO, f"Confluir left {title!r}: {reason}")

    def _fuse(self, support: int, nodes: list[int], *, needs_constants: bool) -> None:
        options = structure({})
        ctypes.c_bool.from_buffer(options, 4).value = not needs_constants  # drop_constant_initializers
        handles = (ctypes.c_size_t * len(nodes))(*nodes)
        self._api.check(self._api.EpGraphSupportInfo_AddNodesToFuse(support, handles, len(nodes), options))

    def hand_over(self, graphs: int, fused_nodes: int, count: int, results: int) -> None:
        if self._failure is not None:
            raise self._failure
        for place, node in enumerate(words(fused_nodes, count)):
            inputs, outputs = value_names(self._api, node, "Inputs"), value_names(self._api, node, "Outputs")
            kernel, functions = self._offered[outputs[0]], structure(self._callbacks.kernel)
            if self._is_tentative:
                with suppress(NeedsExampleError):
                    kernel.compile(Graph(self._api, words(graphs, count)[place]))
            kernel.connect(inputs, outputs)
            self.kernels.append((functions, kernel))
            _kernels[ctypes.addressof(functions)] = kernel
            words(results, count)[place] = ctypes.addressof(functions)
            self._api.log(self._logger, Severity.INFO, f"Confluir {Claimed(kernel.nodes, kernel.report)}")
        self._offered = {}


def create(api: Api, callbacks: Callbacks, settings: Mapping[str, str], logger: int) -> int:
    provider = ExecutionProvider(api, callbacks, read_options(settings), logger)
    _providers[ctypes.addressof(provider.structure)] = provider
    return ctypes.addressof(provider.structure)


def release(handle: int) -> None:
    for functions, _ in _providers.pop(handle).kernels:
        del _kernels[ctypes.addressof(functions)]


def _answer(this: int, keys: int, values: int, count: int) -> None:
    if REPORT_REQUEST in texts(keys, count):
        answers.report = _providers[this].report()
