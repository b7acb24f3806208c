"""A two-layer MLP in ONNX, compiled directly and run through ONNX Runtime with Confluir as its provider."""

import numpy as np
import onnx

import confluir.ort

GRAPH = """
<ir_version: 10, opset_import: ["" : 18]>
mlp (float[batch, 784] x) => (float[batch, 10] logits) {
    product = MatMul(x, w1)
    biased = Add(product, b1)
    hidden = Relu(biased)
    logits = Gemm(hidden, w2, b2)
}
"""
SHAPES = {"w1": (784, 256), "b1": (256,), "w2": (256, 10), "b2": (10,)}


def main() -> None:
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal(shape, np.float32) / 16 for name, shape in SHAPES.items()}
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())

    print("=== MLIR ===", confluir.capture(model).mlir("torch"), sep="\n")
    executable = confluir.compile(model)
    print("=== Kernels ===", executable.report, sep="\n")
    session = confluir.ort.session(model)
    print("=== The provider ===", confluir.ort.explain(session), sep="\n")

    for batch in (1, 32):  # one compile serves every batch size
        x = random.standard_normal((batch, 784), np.float32)
        expected = np.maximum(x @ weights["w1"] + weights["b1"], 0) @ weights["w2"] + weights["b2"]
        for (logits,) in (executable(x), session.run(None, {"x": x})):
            np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-4)
        print(f"At batch size {batch}, both match NumPy.")


if __name__ == "__main__":
    main()
