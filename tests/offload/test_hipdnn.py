"""The tests that take `provider` also run on the real library, where it loads."""

import ctypes
import gc
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import confluir
import confluir.ort
from confluir.offload import HipDNN
from tests.helpers import assert_same
from tests.offload.cases import (
    MILESTONES,
    Convolutions,
    Products,
    assert_offloaded_matches_eager,
    mlp,
    reasons,
    regions,
)


class StandIn:
    """Its global integers are attributes."""

    def __init__(self, path):
        vars(self).update(path=path, library=ctypes.CDLL(path), provider=HipDNN(path))

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value

    def transfers(self, run):
        self.uploads = self.downloads = 0
        run()
        return self.uploads, self.downloads


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("the stand-in needs a C compiler")
    path, source = tmp_path_factory.mktemp("hipdnn") / "built.so", Path(__file__).with_name("hipdnn_stand_in.c")
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", source, "-o", path, "-lm"], check=True)
    return path


@pytest.fixture
def stand_in(built, tmp_path):
    """A copy, so that each test starts with its own counts."""
    library = StandIn(str(shutil.copy(built, tmp_path / "libhipdnn_backend.so")))
    yield library
    assert library.violations == 0, (ctypes.c_char * 256).in_dll(library.library, "last_violation").value


@pytest.fixture(params=["stand-in", "real"])
def provider(request):
    if request.param == "stand-in":
        return request.getfixturevalue("stand_in").provider
    try:
        return HipDNN()
    except confluir.UnsupportedError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", MILESTONES)
def test_milestones(provider, name):
    make, shape, expected = MILESTONES[name]
    executable = assert_offloaded_matches_eager(provider, make(), torch.randn(shape))
    # Which ops a real engine fuses is its own affair.
    assert [region.split()[0] for region in regions(executable)] == [region.split()[0] for region in expected]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_through_onnx_runtime(provider, tmp_path):
    model, x = mlp(), torch.randn(4, 12)
    torch.onnx.export(model, (x,), tmp_path / "mlp.onnx", input_names=["x"], dynamo=False)
    (y,) = confluir.ort.session(tmp_path / "mlp.onnx", offload=provider).run(None, {"x": x.numpy()})
    assert_same(torch.from_numpy(y), model(x).detach())
    assert len(provider.cache) == 2


@pytest.mark.parametrize("model", [Convolutions, Products])
def test_every_kind_of_region(provider, model, request):
    executable = assert_offloaded_matches_eager(provider, model().eval(), *model.inputs())
    assert regions(executable) if "real" in request.node.name else tuple(regions(executable)) == model.REGIONS


def test_dynamic_sizes_and_overlapping_calls(provider):
    model = nn.Sequential(mlp(), nn.GELU(approximate="tanh"))
    inputs = [torch.randn(rows, 12) for rows in (3, 0, 1, 40, 3, 17)]
    executable = confluir.compile(model, (inputs[0],), dynamic_shapes=[{0: "batch"}], offload=provider)
    with ThreadPoolExecutor(3) as pool, torch.no_grad():
        assert_same(list(pool.map(executable, inputs * 4)), list(map(model, inputs * 4)))


def test_only_what_crosses_to_or_from_the_host_is_transferred(stand_in):
    layers = [nn.Linear(6, 6) for _ in range(5)]

    def model(x):
        hidden = layers[1](layers[0](x).reshape(8, 6)).relu()  # stays on the device, through the reshape
        on_host = layers[2](hidden).sin()
        return layers[3](on_host), layers[4](on_host) + hidden, layers[0](x)

    x = torch.randn(2, 4, 6)
    executable = assert_offloaded_matches_eager(stand_in.provider, model, x, dynamic_shapes=None)
    weights = stand_in.uploads - 2
    assert (weights, stand_in.transfers(lambda: executable(x))) == (10, (2, 4))


def test_a_tensor_is_uploaded_whole_when_a_region_reads_only_its_start(stand_in):
    x, weight = torch.randn(8, 6), torch.randn(6, 3)
    assert_offloaded_matches_eager(stand_in.provider, lambda x: (x[:2] @ weight, x @ weight), x)


def test_an_input_that_is_updated_in_place_is_uploaded_again(stand_in):
    def model(cache, rows, weight):
        before = cache @ weight
        cache[rows] = before[:2, :1]
        return before, cache @ weight

    arguments = torch.randn(300, 64), torch.tensor([3, 5]), torch.randn(64, 2)
    executable = confluir.compile(model, arguments, offload=stand_in.provider)
    assert executable._binary.entries["main"].results[0].stage is None  # it is updated in place
    assert_same(executable(arguments[0].clone(), *arguments[1:]), model(*arguments))


def test_weights_are_not_uploaded_again_for_new_sizes(stand_in):
    executable = confluir.compile(mlp(), (torch.randn(4, 12),), dynamic_shapes=[{0: "n"}], offload=stand_in.provider)
    assert stand_in.uploads == 4
    assert stand_in.transfers(lambda: executable(torch.randn(9, 12))) == (1, 1)


def test_repeated_layers_share_a_plan_and_everything_is_released(stand_in):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    executable = assert_offloaded_matches_eager(stand_in.provider, model, torch.randn(2, 6))
    assert (stand_in.plans, stand_in.executions) == (1, 4)
    del executable
    stand_in.provider.cache.clear()
    gc.collect()
    assert (stand_in.live_descriptors, stand_in.live_allocations) == (0, 0)


def test_a_declined_chain_is_tried_without_its_tail(stand_in):
    stand_in.most_operations = 2
    layer = nn.Linear(6, 6)
    executable = assert_offloaded_matches_eager(
        stand_in.provider, lambda x, h: (layer(x).relu(), h @ h), torch.randn(2, 6), torch.randn(3, 3).half()
    )
    assert regions(executable) == ["linear"]
    assert [region.ops for region in executable.report.declined] == [("aten.linear", "aten.relu"), ("aten.matmul",)]
    assert reasons(executable) == ["hipDNN has no engine for it"] * 2
    assert "hipDNN has no engine for it" in str(executable.report)


def test_a_failure_is_an_exception_that_leaks_nothing(stand_in):
    model, x = mlp(), torch.randn(4, 12)
    executable = confluir.compile(model, (x,), offload=f"hipdnn={stand_in.path}")
    live, stand_in.failing_execution = stand_in.live_descriptors, 1
    message = "hipdnn failed on aten.linear . aten.relu at .*hipdnnBackendExecute: .*EXECUTION_FAILED: the GPU fell off"
    with pytest.raises(confluir.ExecutionError, match=message):
        executable(x)
    assert (stand_in.executions, stand_in.downloads, stand_in.live_descriptors) == (1, 0, live)
    assert_same(executable(x), model(x).detach())


def test_a_full_device(stand_in):
    stand_in.failing_allocation = 1
    with pytest.raises(MemoryError, match="on the GPU: out of memory"):
        confluir.compile(F.linear, (torch.ones(2, 2), torch.ones(2, 2)), offload=stand_in.provider)(
            *torch.ones(2, 2, 2)
        )


@pytest.mark.parametrize(("path", "cause"), [("/nowhere/lib.so", "No such file"), ("libm.so.6", "lacks hipdnnCreate")])
def test_without_the_library(path, cause):
    with pytest.raises(confluir.UnsupportedError, match=f"cannot load hipDNN .*{cause}.*needs ROCm and an AMD GPU"):
        confluir.compile(mlp(), (torch.randn(4, 12),), offload=f"hipdnn={path}")
