"""Models that ONNX Runtime's own tools have quantized or optimized."""

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from onnxruntime import quantization

import confluir
from tests.frontends.onnx.models import floats, parse, reference

NETWORK = """network (float[N, 3, 12, 12] x) => (float[N, 10] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, first, first_bias)
    b = Relu(a)
    c = Conv <pads = [1, 1, 1, 1], group = 8> (b, second)
    d = Add(b, c)
    e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
    f = GlobalAveragePool(e)
    g = Flatten(f)
    h = MatMul(g, third)
    y = Gemm <transB = 1> (h, last, last_bias)
}"""
SHAPES = {"first": (8, 3, 3, 3), "first_bias": (8,), "second": (8, 1, 3, 3), "third": (8, 16), "last": (10, 16)}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.rest = iter([{"x": floats(8, 3, 12, 12)}])

    def get_next(self):
        return next(self.rest, None)


def network():
    model = parse(NETWORK)
    shapes = SHAPES | {"last_bias": (10,)}
    model.graph.initializer.extend(numpy_helper.from_array(floats(*shape) / 3, name) for name, shape in shapes.items())
    return model


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantized_network(form, tmp_path):
    # Unsigned weights, since ONNX Runtime's products of unsigned and signed bytes saturate on AVX2.
    types, path = {"weight_type": quantization.QuantType.QUInt8}, tmp_path / "quantized.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(network(), path, **types)
    else:
        types |= {"activation_type": quantization.QuantType.QUInt8, "quant_format": quantization.QuantFormat[form]}
        quantization.quantize_static(network(), path, Samples(), per_channel=True, **types)
    executable, expected = confluir.compile(path), reference(onnx.load(path))
    for x in (floats(1, 3, 12, 12), floats(5, 3, 12, 12)):
        np.testing.assert_allclose(executable(x)[0], expected(x)[0], rtol=1e-5, atol=1e-5)


def test_integer_products_stay_exact_past_the_precision_of_f32():
    model = parse("product (uint8[M, 4001] a, uint8[4001, 3] b, uint8[M, K] c, uint8[K, 3] d) => (y, z) {"
        "y = MatMulInteger(a, b) z = MatMulInteger(c, d) }")  # fmt: skip
    a, b = np.full((2, 4001), 255, np.uint8), np.full((4001, 3), 253, np.uint8)
    for result in confluir.compile(model)(a, b, a, b):
        np.testing.assert_array_equal(result, np.full((2, 3), 4001 * 255 * 253, np.int32), strict=True)


@pytest.mark.slow
def test_published_quantized_encoder():
    """A last bit can move a value to the next step, and each layer adds to that, so directions are compared."""
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    executable, expected = confluir.compile(path), reference(onnx.load(path))
    for shape in [(1, 9), (3, 40)]:
        ids = np.random.default_rng(0).integers(1000, 9000, shape)
        (got,), (want,) = (run(ids, np.ones_like(ids), np.zeros_like(ids)) for run in (executable, expected))
        cosines = (got * want).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(want, axis=-1)
        assert cosines.min() > 0.99


def test_integer_convolutions_stay_exact_at_the_sizes_where_winograd_pays():
    model = parse("""conv (uint8[1, 30, 30, 112] channels_last) => (y) {
        x = Transpose <perm = [0, 3, 1, 2]> (channels_last)
        y = ConvInteger <pads = [1, 1, 1, 1]> (x, w, x0, w0)
    }""")
    random = np.random.default_rng(0)
    x, w = (random.integers(0, 256, shape, np.uint8) for shape in [(1, 112, 30, 30), (192, 112, 3, 3)])
    stored = {"w": w, "x0": np.array(128, np.uint8), "w0": np.array(128, np.uint8)}
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in stored.items())
    expected = torch.conv2d(*(torch.from_numpy(part).double() - 128 for part in (x, w)), padding=1).int()
    np.testing.assert_array_equal(confluir.compile(model)(x.transpose(0, 2, 3, 1))[0], expected.numpy(), strict=True)
