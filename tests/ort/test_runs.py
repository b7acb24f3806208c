"""Running a session in each of the ways that ONNX Runtime offers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import confluir.ort
from confluir.runtime.executable import Executable
from tests.ort.samples import FOREIGN, assert_same, checked_session, floats, parse, plain_session, strict

WEIGHT = floats(40, 40)
LAYER = parse("layer (float[n, 40] x) => (float[n, 40] y) { p = MatMul(x, w) y = Relu(p) }", w=WEIGHT)


@pytest.fixture(scope="module")
def layer():
    return confluir.ort.session(LAYER, strict(), threads=2)


def expected(x):
    return [np.maximum(x @ WEIGHT, 0)]


def count_compiles(monkeypatch):
    built, build = [], Executable.__init__
    monkeypatch.setattr(Executable, "__init__", lambda *args, **kwargs: built.append(build(*args, **kwargs)))
    return built


def test_one_compile_serves_every_size_stride_and_alignment(layer, monkeypatch):
    built = count_compiles(monkeypatch)
    misaligned = np.frombuffer(b"\0" + floats(5, 40).tobytes(), np.float32, offset=1).reshape(5, 40)
    for x in floats(1, 40), floats(0, 40), floats(67, 40), floats(40, 9).T, misaligned:
        assert_same(layer.run(None, {"x": x}), expected(x))
    assert not built


def test_bound_buffers_are_read_and_written_where_they_are(layer, monkeypatch):
    seen, run = [], Executable.run_in_place

    def spy(self, addresses, shapes, allocate):
        seen.extend(addresses)
        run(self, addresses, shapes, lambda *result: seen.append(allocate(*result)[1]) or (None, seen[-1]))

    monkeypatch.setattr(Executable, "run_in_place", spy)
    x, y = floats(6, 40), np.zeros((6, 40), np.float32)
    binding = layer.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    layer.run_with_iobinding(binding)
    assert_same([y], expected(x))
    assert seen == [x.ctypes.data, y.ctypes.data]

    binding.bind_cpu_input("x", floats(7, 40))
    with pytest.raises(Exception, match="shape"):
        layer.run_with_iobinding(binding)


def test_an_output_may_be_bound_to_the_memory_of_an_input(layer):
    x = floats(50, 40)
    wanted, binding = expected(x), layer.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    layer.run_with_iobinding(binding)
    assert_same([x], wanted)


def test_calls_may_overlap(layer):
    inputs = [floats(1 + seed % 23, 40, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(lambda x: layer.run(None, {"x": x}), inputs), strict=True):
            assert_same(result, expected(x))


def test_onnx_runtime_may_call_from_its_own_threads():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.execution_mode = 2, onnxruntime.ExecutionMode.ORT_PARALLEL
    session = checked_session(LAYER, {"x": floats(3, 40)}, options=options)
    done, results, feed = threading.Event(), [], {"x": floats(4, 40)}
    session.run_async(None, feed, lambda outputs, data, error: (results.extend(outputs), done.set()), None)
    assert done.wait(60)
    assert_same(results, expected(feed["x"]))


def test_element_types_scalars_and_sizes_that_depend_on_data():
    model = parse(
        """g (float16[n] h, uint8[n] u, bool[n] keep, double s) => (float16[n] a, uint8[?] b, int64[1, ?] c, double d) {
            a = Neg(h)
            b = Compress(u, keep)
            c = NonZero(keep)
            d = Sqrt(s)
        }"""
    )
    feed = {"h": floats(4).astype(np.float16), "u": np.array([1, 200, 3, 255], np.uint8), "s": np.array(2.0)}
    masks = [np.array(mask, bool) for mask in ([0, 1, 0, 1], [0, 0, 0, 0])]
    checked_session(model, *(feed | {"keep": mask} for mask in masks), options=strict())


def test_a_value_that_decides_a_rank_is_compiled_for_once(monkeypatch):
    model = parse(
        "g (float[2, 40] x, int64[1] axes) => (float[?] y) { p = MatMul(x, w) y = ReduceSum <keepdims = 0> (p, axes) }",
        w=WEIGHT,
    )
    built = count_compiles(monkeypatch)
    session = checked_session(model, options=strict())
    assert confluir.ort.explain(session).claimed[0].report is None
    for seed, axis in enumerate([0, 1, 0, 1]):
        feed = {"x": floats(2, 40, seed=seed), "axes": np.array([axis])}
        assert_same(session.run(None, feed), plain_session(model).run(None, feed))
    assert len(built) == 2
    assert confluir.ort.explain(session).claimed[0].report.kernels


def test_shapes_that_the_model_leaves_open_or_gets_wrong():
    model = parse(
        f"""g (float[] x, float[n] a, float[n] b) => (float[] y, float[n] sum) {{
            scaled = {FOREIGN} (x)
            y = Softmax(scaled)
            foreign = {FOREIGN} (a)
            sum = Add(foreign, b)
        }}"""
    )
    feeds = [{"x": floats(5), "a": floats(3), "b": floats(3)}, {"x": floats(2, 5), "a": floats(3), "b": floats(1)}]
    assert len(confluir.ort.explain(checked_session(model, *feeds)).left) == 2


def test_a_bad_index_is_an_error_of_onnx_runtime_and_the_session_lives_on():
    model = parse("g (int64[n] ids) => (float[n, 40] y) { [lookup] y = Gather(w, ids) }", w=WEIGHT)
    session = confluir.ort.session(model)
    with pytest.raises(InvalidArgument, match=r"Confluir: input 'ids'.* 40 elements, got 41.*lookup"):
        session.run(None, {"ids": np.array([3, 41])})
    assert_same(session.run(None, {"ids": np.array([3, -1])}), [WEIGHT[[3, -1]]])
    assert session.get_providers()[0] == "ConfluirExecutionProvider"
