"""Every op that takes indices, offsets or lengths: a call fails exactly where ONNX Runtime's does."""

from dataclasses import replace

import numpy as np
import pytest

import confluir
from tests.frontends.onnx.models import assert_matches_onnxruntime, floats, parse
from tests.frontends.onnx.ops.drawing import Case
from tests.frontends.onnx.ops.judging import JUDGES, difference, model_of

INDEX = object()  # stands for the input that is swept
FAR = 1 << 32  # becomes 0 if it is cut to 32 bits
TRIED = (1, 0, 2, 3, 4, 5, 9, -1, -2, -3, -4, -5, -9, FAR, -FAR, (1 << 63) - 1, -(1 << 63))


def row(op_type, *inputs, form=lambda n: [0, n], dtype=np.int64, tried=TRIED, opset=24, outputs=1, **attributes):
    """`form` puts the number that is tried into the input."""
    values = [np.array(form(n), dtype) for n in tried if dtype == np.int64 or abs(n) < 99]
    inputs = [x if x is None or x is INDEX else np.asarray(x) for x in inputs]
    return pytest.param(Case(op_type, opset, inputs, attributes, outputs), values, id=op_type.rpartition(".")[2])


def alone(n):
    return n


def listed(n):
    return [n]


def nested(n):
    return [[0, n]]


SMALL = [n for n in TRIED if abs(n) < 99]  # for sizes of results
X, HEADS, IMAGES = floats(3, 4), floats(2, 1, 4, 16), floats(2, 1, 4, 4)
SEQUENCES, TABLES = floats(2, 1, 16), floats(2, 4, 8)
EMBEDDINGS = floats(4, 8), floats(3, 8), floats(2, 8), floats(8), floats(8)
IDS, PAIR, LAYER = np.int32([[0, 1]]), np.float32([1, 2]), (floats(3, 2, 2), floats(1, 2, 2), floats(1, 2, 2))

ROWS = [
    row("Gather", X, INDEX),
    row("Gather", X, INDEX, form=alone, dtype=np.int32, axis=1),
    row("Gather", floats(1, 2), INDEX, form=lambda n: [0, n - 1], tried=SMALL),
    row("Gather", floats(3, 0), INDEX),
    row("GatherElements", X, INDEX, form=nested),
    row("GatherND", X, INDEX, form=nested),
    row("GatherND", X, INDEX, form=lambda n: [[0], [1], [n]], batch_dims=1),
    row("ScatterElements", X, INDEX, floats(1, 2), form=nested),
    row("ScatterElements", X, INDEX, floats(1, 2), form=nested, reduction="max"),
    row("ScatterND", X, INDEX, floats(1), form=nested),
    row("ScatterND", X, INDEX, floats(1), form=nested, reduction="mul"),
    row("TensorScatter", HEADS, floats(2, 1, 2, 16), INDEX),
    row("TensorScatter", HEADS, floats(2, 1, 2, 16), INDEX, mode="circular"),
    row("OneHot", INDEX, 4, PAIR),
    row("OneHot", INDEX, np.float32(4), PAIR, dtype=np.float32, form=lambda n: [n + 0.5], tried=SMALL),
    row("OneHot", [0, 2], INDEX, PAIR, form=alone, tried=SMALL),
    row("ReverseSequence", floats(3, 2), INDEX),
    row("TopK", X, INDEX, form=listed, tried=SMALL, outputs=2),
    row("Compress", X, INDEX, form=lambda n: np.arange(6) == n, dtype=bool, tried=range(6), axis=0),
    row("Slice", X, INDEX, [2], form=listed),
    row("Slice", X, INDEX, [-9], [1], [-1], form=listed),
    row("Slice", X, [2], INDEX, [1], [-2], form=listed),
    row("Split", X, INDEX, form=lambda n: [n, 3 - n], tried=SMALL, outputs=2),
    row("Trilu", X, INDEX, form=alone),
    row("Tile", X, INDEX, form=lambda n: [1, n], tried=SMALL),
    row("MaxUnpool", floats(1, 1, 2), INDEX, form=lambda n: [[[0, n]]], kernel_shape=[2], strides=[2]),
    row("RoiAlign", IMAGES, np.float32([[0, 0, 2, 2]] * 2), INDEX, opset=16),
    row("MaxRoiPool", IMAGES, INDEX, form=lambda n: [[n, 0, 0, 2, 2]], dtype=np.float32, pooled_shape=[1, 1]),
    row("NonMaxSuppression", abs(floats(1, 3, 4)), floats(1, 1, 3), INDEX, form=listed),
    row("NonMaxSuppression", abs(floats(1, 3, 4)), floats(1, 1, 3), [2], INDEX, form=listed, dtype=np.float32),
    row("NegativeLogLikelihoodLoss", floats(2, 3), INDEX),
    row("SoftmaxCrossEntropyLoss", floats(2, 3), INDEX, floats(3), ignore_index=9),
    row("RNN", *LAYER, None, INDEX, dtype=np.int32, hidden_size=2),
    row("Attention", HEADS, HEADS, HEADS, None, None, None, INDEX, form=lambda n: [4, n]),
    row("RotaryEmbedding", floats(1, 1, 2, 16), *TABLES, INDEX, form=nested),
    row("com.microsoft.RotaryEmbedding", floats(1, 2, 16), INDEX, *TABLES, form=listed),
    row("com.microsoft.EmbedLayerNormalization", INDEX, IDS, *EMBEDDINGS, form=nested, dtype=np.int32, outputs=2),
    row("com.microsoft.EmbedLayerNormalization", IDS, INDEX, *EMBEDDINGS, form=nested, dtype=np.int32, outputs=2),
    row("com.microsoft.MultiHeadAttention", *[SEQUENCES] * 3, None, INDEX, dtype=np.int32, num_heads=1),
    row(
        "com.microsoft.GroupQueryAttention",
        *[SEQUENCES] * 3,
        *(HEADS, HEADS, INDEX, np.int32(4)),
        dtype=np.int32,
        num_heads=1,
        kv_num_heads=1,
        outputs=3,
    ),
]


@pytest.mark.parametrize(("template", "values"), ROWS)
def test_each_index(template, values):
    cases = [replace(template, inputs=[value if x is INDEX else x for x in template.inputs]) for value in values]
    forms = [["static" if x is INDEX or not position else "constant" for position, x in enumerate(template.inputs)]]
    executable, verdicts = confluir.compile(model_of(cases[:1], forms)[0]), {}
    for case, value in zip(cases, values, strict=True):
        try:
            wanted = JUDGES["onnxruntime"](case)
        except Exception:
            wanted = None
        try:
            actual = executable(**model_of([case], forms)[1])
        except confluir.InputError as error:
            verdict = wanted and f"refused: {error}"
        else:
            verdict = difference(case, actual, wanted) if wanted else "accepted"
        assert wanted or case is not cases[0], "the first value has to be a valid one"
        verdicts[str(value.tolist())] = verdict
    assert not any(verdicts.values()), {value: verdict for value, verdict in verdicts.items() if verdict}


@pytest.mark.parametrize("given", ["Identity(i)", "Constant <value_ints = [0, -3]> ()"])
def test_gather_checks_its_indices_when_the_batch_is_empty(given):
    model = parse(f"g (float[B, N] x, int64[2] i) => (y) {{ at = {given} y = Gather <axis = 1> (x, at) }}")
    indices = np.array([0, -3])
    executable = assert_matches_onnxruntime(model, (floats(0, 3), indices), (floats(2, 3), indices))
    for batch in (0, 2):
        with pytest.raises(confluir.InputError, match="index"):
            executable(floats(batch, 2), indices)


def test_an_export_leaves_the_check_of_lengths_out():
    case = Case("Attention", 24, [HEADS, HEADS, HEADS, None, None, None, np.array([4, 2])], {})
    text = str(confluir.capture(model_of([case], [["static"] * 7])[0]).mlir("stablehlo"))
    assert "stablehlo.dot_general" in text
    assert "assert" not in text
