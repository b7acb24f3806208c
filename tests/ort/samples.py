"""Small models as text, and the comparison with ONNX Runtime's own provider."""

import numpy as np
import onnx
import onnxruntime

import confluir.ort

# An op that ONNX Runtime runs and Confluir does not.
FOREIGN = "ai.onnx.ml.Scaler <scale = [2.0], offset = [1.0]>"


def parse(text, opset=21, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "ai.onnx.ml" : 3, "local" : 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def strict():
    """Options under which a session fails unless the provider takes every node."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


def plain_session(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def assert_same(actual, expected, share=1e-5):
    """Floats may differ by a share of the largest one."""
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, list):
            assert_same(got, wanted, share)
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=share * np.abs(wanted).max(initial=0), strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


def checked_session(model, *feeds, options=None, **provider_options):
    session, plain = confluir.ort.session(model, options, **provider_options), plain_session(model)
    for feed in feeds:
        assert_same(session.run(None, feed), plain.run(None, feed))
    assert claimed_ops(session), confluir.ort.explain(session)
    return session


def claimed_ops(session):
    return [sorted(region.nodes.values()) for region in confluir.ort.explain(session).claimed]
