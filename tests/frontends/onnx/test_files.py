import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub.utils._shared_blobs import SHARED_BLOBS_MARKER_NAME
from onnx import TensorProto, numpy_helper

import confluir
from confluir.frontends.onnx import load
from confluir.frontends.onnx.tensors import to_array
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


def hugging_face_snapshot(cache, shared):
    """The model in a cache whose repository keeps the `shared` files in the store of all repositories."""
    repository, store = cache / "models--a--b", cache / "blobs"
    snapshot = repository / "snapshots" / "0123" / "onnx"
    snapshot.mkdir(parents=True)
    external(repository / "blobs")
    (repository / "blobs" / "w.bin").write_bytes(floats(30, 20).tobytes())
    for name in ("m.onnx", "w.bin"):
        (snapshot / name).symlink_to(f"../../../blobs/{name}")
        if name in shared:
            (store / name[:2]).mkdir(parents=True)
            (repository / "blobs" / name).rename(store / name[:2] / name)
            (repository / "blobs" / name).symlink_to(f"../../blobs/{name[:2]}/{name}")
    (store / SHARED_BLOBS_MARKER_NAME).write_text("1\n")
    return snapshot / "m.onnx"


@pytest.mark.parametrize("shared", [["w.bin"], ["m.onnx"], ["m.onnx", "w.bin"]], ids="+".join)
def test_external_data_in_the_shared_store_of_the_hugging_face_cache(shared, tmp_path):
    path = hugging_face_snapshot(tmp_path, shared)
    assert_close(confluir.compile(path)(floats(2, 30)), [floats(2, 30) @ floats(30, 20)])


def test_only_that_store_is_admitted(tmp_path):
    path = hugging_face_snapshot(tmp_path / "unmarked", ["w.bin"])
    (tmp_path / "unmarked" / "blobs" / SHARED_BLOBS_MARKER_NAME).unlink()
    with pytest.raises(confluir.CompileError, match="outside the model's folder"):
        confluir.capture(path)
    path = hugging_face_snapshot(tmp_path / "cache", ["m.onnx"])
    beside_the_store = (path.parent / "w.bin").resolve().rename(tmp_path / "cache" / "other")
    (tmp_path / "cache" / "models--a--b" / "blobs" / "w.bin").symlink_to(beside_the_store)
    with pytest.raises(confluir.CompileError, match="outside the model's folder"):
        confluir.capture(path)


@pytest.mark.parametrize("length", [3, 300_000], ids=["read", "mapped"])
@pytest.mark.parametrize("one_file", [True, False])
def test_external_tensors_hold_no_file_descriptors(length, one_file, tmp_path):
    model = parse("g (float[1] x) => (y) { y = Identity(x) }")
    model.graph.initializer.extend(numpy_helper.from_array(floats(length) + n, f"w{n}") for n in range(8))
    storage = {"save_as_external_data": True, "all_tensors_to_one_file": one_file, "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", **storage)
    model, folders = load(tmp_path / "m.onnx")
    descriptors = set(os.listdir("/proc/self/fd"))
    arrays = [to_array(tensor, folders) for tensor in model.graph.initializer]
    assert set(os.listdir("/proc/self/fd")) <= descriptors
    assert_close(arrays, [floats(length) + n for n in range(8)])
    del arrays
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_an_executable_outlives_its_external_data(tmp_path):
    model, table = parse("g (int64[n] x) => (y) { y = Gather(w, x) }"), floats(1024, 512)
    model.graph.initializer.append(numpy_helper.from_array(table, "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    executable = confluir.compile(tmp_path / "m.onnx")
    (tmp_path / "w.bin").write_bytes(bytes(table.nbytes))
    assert_close(executable(np.array([7, 1000])), [table[[7, 1000]]])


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
