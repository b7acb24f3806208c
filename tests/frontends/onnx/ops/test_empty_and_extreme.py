"""Dynamic sizes that turn out to be 0, and values whose squares do not fit f32."""

import numpy as np
import pytest

import confluir
from tests.frontends.onnx.models import assert_matches_onnxruntime, floats, parse, reference


def model_with(nodes, inputs, constants=""):
    """Each node has an output of its own."""
    outputs = ", ".join(f"y{number}" for number in range(len(nodes)))
    body = "\n".join(f"y{number} = {node}" for number, node in enumerate(nodes))
    return parse(f"g ({inputs}) => ({outputs}) <{constants}> {{ {body} }}", 23)


REDUCTIONS = [f"Reduce{name}(x, one)" for name in ("Max", "Min", "Mean", "Sum", "Prod")]
ON_FLOATS = ["Softmax(x)", "LogSoftmax(x)", "Hardmax(x)", "ReduceLogSumExp(x, one)", "LpNormalization(x)"]
MOVES = ["Slice(x, zero, one)", "Slice(x, back, far, one, back)", "CumSum <exclusive = 1> (x, axis)", "Trilu(x)"]
POSITIONS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-1}, int64[1] far = {-99}, int64 axis = {1}"


@pytest.mark.parametrize(
    ("name", "dtype", "nodes"),
    [("float", np.float32, REDUCTIONS + ON_FLOATS + MOVES), ("int32", np.int32, REDUCTIONS)],
    ids=["float", "int32"],
)
def test_empty_axes(name, dtype, nodes):
    calls = [[(floats(*shape) * 4).astype(dtype)] for shape in ((3, 0), (0, 3), (0, 0), (2, 5))]
    assert_matches_onnxruntime(model_with(nodes, f"{name}[N, M] x", POSITIONS), *calls)


def test_an_empty_batch_is_quantized():
    model = parse("g (float[N, 3] x) => (y, scale, zero) { y, scale, zero = DynamicQuantizeLinear(x) }")
    assert_matches_onnxruntime(model, [floats(0, 3)], [floats(2, 3)])


def test_statistics_overflow_and_vanish_where_onnx_runtimes_do():
    nodes = ["ReduceL2(x)", "ReduceMean(x)", "ReduceLogSumExp(x)", "LpNormalization(x)"]
    nodes += ["LayerNormalization(x, four)", "RMSNormalization(x, four)", "InstanceNormalization(x, one, zero)"]
    model = model_with(
        nodes, "float[1, 1, 4] x", "float[4] four = {1, 1, 1, 1}, float[1] one = {1}, float[1] zero = {0}"
    )
    executable, expected = confluir.compile(model), reference(model)
    for size in (1e19, 2e19, 1e-15, 1e-25):
        x = np.float32([[[size, -size, 0, 0]]])
        for node, actual, wanted in zip(nodes, executable(x), expected(x), strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, err_msg=f"{node} at {size}")
