"""Models in ONNX's text form, and their comparison with ONNX Runtime."""

import numpy as np
import onnx.parser
import onnxruntime

import confluir


def parse(text, opset=18, domains=""):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]>\n{text}')


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        for got, wanted in zip(actual, expected, strict=True):
            assert_close(got, wanted)
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def reference(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # or its sums of bytes saturate on AVX2
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda *inputs: session.run(None, {v.name: x for v, x in zip(session.get_inputs(), inputs, strict=True)})


def assert_matches_onnxruntime(model, *calls, example=()):
    """One compile, and a comparison on each tuple of inputs. Returns the executable."""
    executable, expected = confluir.compile(model, example), reference(model)
    for inputs in calls:
        assert_close(executable(*inputs), expected(*inputs))
    return executable
