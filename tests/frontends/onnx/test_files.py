import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import confluir
from tests.frontends.onnx.models import assert_close, floats, parse

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90405214\n"


def linear():
    model = parse("g (float[n, 30] x) => (float[] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(floats(30, 20), "w"))
    return model


def external(folder, location="w.bin", **entries):
    model = linear()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=value)
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_external_data_at_an_odd_offset_and_behind_a_cache_s_links(tmp_path):
    external(tmp_path / "blobs", offset="3")
    (tmp_path / "blobs" / "abc").write_bytes(b"xyz" + floats(30, 20).tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to("../blobs/m.onnx")
    (tmp_path / "snapshot" / "w.bin").symlink_to("../blobs/abc")
    assert_close(confluir.compile(tmp_path / "snapshot" / "m.onnx")(floats(2, 30)), [floats(2, 30) @ floats(30, 20)])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (linear().SerializeToString()[:1000], "is truncated"),
        (b"<!DOCTYPE html><html>Not found</html>", "is not an ONNX model"),
        (b"PK\x03\x04" + bytes(99), "is not an ONNX model"),
        (POINTER, "is a Git LFS pointer"),
    ],
    ids=["empty", "truncated", "html", "zip", "pointer"],
)
def test_a_bad_file_gets_an_error_with_its_cause(contents, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(confluir.CompileError, match=f"m.onnx {message}"):
        confluir.capture(tmp_path / "m.onnx")


def test_no_truncation_goes_unnoticed(tmp_path):
    contents = linear().SerializeToString()
    for length in [*range(80), *range(len(contents) - 80, len(contents))]:
        (tmp_path / "m.onnx").write_bytes(contents[:length])
        with pytest.raises(confluir.CompileError, match=r"truncated|empty"):
            confluir.capture(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("contents", "entries", "message"),
    [
        (None, {}, "is missing"),
        (bytes(100), {}, "is truncated"),
        (bytes(2400), {"offset": "8"}, "is truncated"),
        (bytes(2400), {"offset": "-1"}, "has the offset"),
        (POINTER, {}, "is a Git LFS pointer"),
    ],
    ids=["missing", "short", "offset", "negative", "pointer"],
)
def test_bad_external_data(contents, entries, message, tmp_path):
    if contents:
        (tmp_path / "w.bin").write_bytes(contents)
    with pytest.raises(confluir.CompileError, match=message):
        confluir.capture(external(tmp_path, **entries))


def test_external_data_stays_inside_the_folder(tmp_path):
    (tmp_path / "outside.bin").write_bytes(bytes(2400))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "link").symlink_to("../outside.bin")
    for location in ("../outside.bin", str(tmp_path / "outside.bin"), "link"):
        with pytest.raises(confluir.CompileError, match="outside the model's folder"):
            confluir.capture(external(tmp_path / "model", location))
    with pytest.raises(confluir.InputError, match="pass the path"):
        confluir.capture(onnx.load(tmp_path / "model" / "m.onnx", load_external_data=False))


@pytest.mark.parametrize("field", ["raw_data", "float_data"])
def test_a_tensor_larger_than_its_data(field):
    model = linear()
    weight = model.graph.initializer[0]
    weight.dims[:] = [1 << 40, 1 << 20]
    if field == "float_data":
        weight.ClearField("raw_data")
        weight.float_data[:] = [1, 2]
    with pytest.raises(
        confluir.CompileError, match=r"'w' is declared as float\[1099511627776, 1048576\].*its data has"
    ):
        confluir.capture(model)


@pytest.mark.slow
def test_a_model_over_two_gigabytes(tmp_path):
    rows, width = 600_000, 1024
    table = np.memmap(tmp_path / "w.bin", np.float32, "w+", shape=(rows, width))
    table[-1] = floats(width)
    table.flush()
    model = onnx.load(external(tmp_path), load_external_data=False)
    model.graph.initializer[0].dims[:] = [rows, width]
    lookup = parse("g (int64[n] x) => (float[] y) { y = Gather(w, x) }")
    lookup.graph.initializer.extend(model.graph.initializer)
    (tmp_path / "m.onnx").write_bytes(lookup.SerializeToString())
    assert_close(confluir.compile(tmp_path / "m.onnx")(np.array([rows - 1, 0])), [np.asarray(table[[-1, 0]])])
