"""Each limit admits what is just within it, and refuses what is just past it."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

import confluir
from confluir.runtime import limits
from tests.helpers import assert_matches_eager, assert_same


def nested(value, depth):
    return value if depth == 0 else [nested(value, depth - 1)]


def test_nesting_of_containers(tmp_path):
    def unwrap(x):
        return nested(-x, limits.MAX_NESTING) if torch.is_tensor(x) else unwrap(x[0])

    deepest = nested(np.ones((), np.float32), limits.MAX_NESTING)
    confluir.compile(unwrap, (deepest,)).save(tmp_path / "deep.cfl")
    assert confluir.load(tmp_path / "deep.cfl")(deepest) == nested(-1, limits.MAX_NESTING)
    with pytest.raises(confluir.UnsupportedError, match="limit of 64 containers"):
        confluir.compile(unwrap, ([deepest],))


def branches(depth):
    body = "%r0 = arith.addf %x, %x : tensor<3xf32>"
    for level in range(depth):
        inner = f"{body}\n scf.yield %r{level} : tensor<3xf32>"
        body = f"%r{level + 1} = scf.if %c -> tensor<3xf32> {{ {inner} }} else {{ scf.yield %x : tensor<3xf32> }}"
    return f"""func.func @main(%x: tensor<3xf32>, %flag: tensor<i1>) -> tensor<3xf32> {{
        %c = tensor.extract %flag[] : tensor<i1>
        {body}
        return %r{depth} : tensor<3xf32> }}"""


def test_nesting_of_branches(tmp_path):
    path, x = tmp_path / "deep.mlir", np.ones(3, np.float32)
    path.write_text(branches(limits.MAX_CONTROL_DEPTH))
    np.testing.assert_array_equal(confluir.compile(path)(x, np.array(True)), 2 * x)
    path.write_text(branches(limits.MAX_CONTROL_DEPTH + 1))
    with pytest.raises(confluir.UnsupportedError, match="deeper than the limit of 32"):
        confluir.compile(path)


def test_rank_and_elements():
    assert_matches_eager(lambda x: x + 1, torch.randn([1] * 62 + [2, 3]))
    x = torch.ones(1)
    with pytest.raises(confluir.UnsupportedError, match=r"test_limits\.py:\d+ has 65 dimensions, and the limit is 64"):
        confluir.compile(lambda x: x.reshape([1] * 65), (x,))
    assert_matches_eager(lambda x: x.expand(limits.MAX_ELEMENTS)[-3:] + 1, x)
    with pytest.raises(confluir.UnsupportedError, match="has 281,474,976,710,657 elements"):
        confluir.compile(lambda x: x.expand(limits.MAX_ELEMENTS + 1).sum(), (x,))


def test_a_source_that_never_ends_is_stopped(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(limits, "MAX_OPERATIONS", 20)
    with pytest.raises(confluir.UnsupportedError, match="limit of 20 operations"):
        confluir.compile(endless, (torch.ones(1),))


def test_the_operations_of_a_file_are_counted(tmp_path, monkeypatch):
    (tmp_path / "model.mlir").write_text(branches(5))
    monkeypatch.setattr(limits, "MAX_OPERATIONS", 10)
    with pytest.raises(confluir.UnsupportedError, match="limit of 10 operations"):
        confluir.capture(tmp_path / "model.mlir")


def test_onnx_functions_are_counted_without_being_expanded():
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)]
    functions = [helper.make_function("local", "f0", ["x"], ["y"], [helper.make_node("Neg", ["x"], ["y"])], opsets)]
    for level in range(30):
        calls = [helper.make_node(f"f{level}", [a], [b], domain="local") for a, b in ("xt", "ty")]
        functions.append(helper.make_function("local", f"f{level + 1}", ["x"], ["y"], calls, opsets))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("f30", ["x"], ["y"], domain="local")], "doubling", [x], [y])
    with pytest.raises(confluir.UnsupportedError, match="limit of 200,000 operations"):
        confluir.compile(helper.make_model(graph, functions=functions, opset_imports=opsets))


@pytest.mark.slow
def test_offsets_past_32_bits():
    x = torch.zeros(70_000, 65_536, dtype=torch.int8)
    x[-1, -1], rows = 7, torch.tensor([69_999, 3])
    executable = confluir.compile(lambda x, rows: (x[rows], x.amax(1), x.amax(0), x[:, -1] + 1), (x, rows))
    assert_same(executable(x, rows), (x[rows], x.amax(1), x.amax(0), x[:, -1] + 1))
