"""Compiles many nodes as one model, and compares each with ONNX Runtime or with ONNX's reference."""

import contextlib
import warnings
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import confluir
from tests.frontends.onnx.ops.drawing import is_float

_HALF_PRECISION = {"float16": 2e-3, "bfloat16": 1.6e-2}
_NEWEST_IN_ONNXRUNTIME = 25


def model_of(cases, forms, opset=None):
    """An input's form is "constant", "static" or "symbolic". Returns the model and its inputs."""
    nodes, inputs, constants, outputs, feed = [], [], [], [], {}
    for number, (case, form) in enumerate(zip(cases, forms, strict=True)):
        names = ["" if x is None else f"x{number}_{position}" for position, x in enumerate(case.inputs)]
        for position, (name, x) in enumerate(zip(names, case.inputs, strict=True)):
            if name and (form[position] == "constant" or position in case.constants):
                constants.append(numpy_helper.from_array(x, name))
            elif name:
                shape = [f"n{number}_{n}" if form[position] == "symbolic" and n != 1 else n for n in x.shape]
                inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))
                feed[name] = x
        results = [f"y{number}_{position}" for position in range(case.outputs)]
        domain, _, op_type = case.op_type.rpartition(".")
        nodes.append(helper.make_node(op_type, names, results, domain=domain, **case.attributes))
        outputs += [onnx.ValueInfoProto(name=name) for name in results]
    graph = helper.make_graph(nodes, "cases", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", opset or cases[0].opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=11, opset_imports=opsets), feed


def _opset_for_onnxruntime(case):
    if case.op_type == "MaxRoiPool":  # it lacks the version that only added bfloat16
        return min(case.opset, 21)
    is_standard = onnx.defs.has(case.op_type, case.opset)
    version = onnx.defs.get_schema(case.op_type, case.opset).since_version if is_standard else 1
    return min(case.opset, max(version, _NEWEST_IN_ONNXRUNTIME))


def _onnxruntime(case):
    model, feed = model_of([case], [["static"] * len(case.inputs)], _opset_for_onnxruntime(case))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feed)


def _reference(case):
    model, feed = model_of([case], [["static"] * len(case.inputs)])
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [np.asarray(y) for y in ReferenceEvaluator(model).run(None, feed)]


JUDGES = {"onnxruntime": _onnxruntime, "reference": _reference}


def expected(case):
    """None if neither implements the case. Where neither has its float64, they judge it in float32."""
    names = {x.dtype.name: x.dtype for x in case.inputs if x is not None}
    half = next((dtype for name, dtype in names.items() if name in _HALF_PRECISION), None)
    if half is not None and case.widens:
        return _expected_in_float32(case, half)
    for name in sorted(JUDGES, key=lambda name: name != case.judge):
        with contextlib.suppress(Exception):
            return JUDGES[name](case)
    return _expected_in_float32(case, np.float64) if "float64" in names and case.widens else None


def _expected_in_float32(case, dtype):
    inputs = [x.astype(np.float32) if x is not None and x.dtype == dtype else x for x in case.inputs]
    results = expected(replace(case, inputs=inputs, widens=False))
    with np.errstate(over="ignore"):
        return results and [y.astype(dtype) if y.dtype == np.float32 else y for y in results]


def difference(case, actual, wanted):
    """In words; None if there is none."""
    for position, (got, want) in enumerate(zip(actual, wanted, strict=True)):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"output {position} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        is_off = got != want
        if is_float(want.dtype):
            got, want, precision = (
                got.astype(np.float64),
                want.astype(np.float64),
                _HALF_PRECISION.get(want.dtype.name, 0),
            )
            tolerance = case.tolerance and max(case.tolerance, precision)
            is_off = ~np.isclose(got, want, tolerance, tolerance, equal_nan=True)
        if is_off.any():
            return f"{is_off.sum()} of {got.size} in output {position}: {got[is_off][:4]}, not {want[is_off][:4]}"
    return None


def failures(cases, forms, wanted):
    model, feed = model_of(cases, forms)
    try:
        results = iter(confluir.compile(model, kwargs=feed)(**feed))
    except confluir.Error as error:
        if len(cases) == 1:
            return [(cases[0], forms[0], f"{type(error).__name__}: {error}")]
        halves = slice(len(cases) // 2), slice(len(cases) // 2, None)
        found = [failure for half in halves for failure in failures(cases[half], forms[half], wanted[half])]
        return found or [(cases[0], forms[0], f"with the others, {error}")]
    verdicts = [difference(case, [next(results) for _ in want], want) for case, want in zip(cases, wanted, strict=True)]
    return [row for row in zip(cases, forms, verdicts, strict=True) if row[2]]
