"""ONNX's backend node tests, with their own expected values and tolerances."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from confluir.api.compiler import checked
from confluir.api.program import Program
from confluir.conformance.capturing import expected_results, flattened, results_of, trial_of
from confluir.conformance.cases import Case, Sampling, Tolerance, Trial
from confluir.frontends.onnx import capture_model
from confluir.ir.context import new_context, working_in

# These expect the rounding error of NumPy's FFT in f32, 1.9e-7, where the result is 0, and tolerate only 1e-7.
_INEXACT_TRANSFORMS = ("test_dft_inverse", "test_dft_inverse_opset19")
_BFLOAT16_RTOL = 2**-6  # as in ONNX's own runner


@cache
def node_tests() -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda test: test.name)


def case_name(test: Any) -> str:
    return test.name.removeprefix("test_")


def cases(_: Sampling) -> list[Case]:
    return [
        Case("onnx", case_name(test) + (f".{number}" if number else ""), "", partial(_capture, test, data))
        for test in node_tests()
        for number, data in enumerate(test.data_sets)
    ]


def _capture(test: Any, data: Any, _: Sequence[None]) -> tuple[Program, Trial]:
    def tolerance_for(dtype: np.dtype[Any]) -> Tolerance:
        return Tolerance(max(test.rtol, _BFLOAT16_RTOL) if dtype.name == "bfloat16" else test.rtol, test.atol)

    inputs, outputs = ([numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in xs] for xs in data)
    with working_in(new_context()):
        program = Program(checked(capture_model(test.model, inputs, static=True)))
    expected = expected_results(results_of(program), outputs, tolerance_for)
    if test.name in _INEXACT_TRANSFORMS:
        exact = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
        expected = [replace(expected[0], exact=np.stack([exact.real, exact.imag], -1).astype(inputs[0].dtype))]
    return flattened(program), trial_of(program, (inputs, {}), (inputs, {}), expected)
