import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import confluir
from confluir.offload import OneDNN
from tests.helpers import assert_same, kernel_kinds
from tests.offload.cases import MILESTONES, Convolutions, Products, assert_offloaded_matches_eager, mlp, regions


@pytest.mark.parametrize("name", MILESTONES)
def test_milestones(name):
    make, shape, expected = MILESTONES[name]
    executable = assert_offloaded_matches_eager("onednn", make(), torch.randn(shape))
    assert regions(executable) == expected
    # All that is left to do is to put the channels last on the way in, and first on the way out.
    assert kernel_kinds(executable) == ["copy", "copy"] * (len(shape) == 4)


def test_convolutions():
    model, others = Convolutions().eval(), [Convolutions.inputs(batch) for batch in (1, 5)]
    shapes = [{0: "batch"}, None]
    executable = assert_offloaded_matches_eager("onednn", model, *model.inputs(), dynamic_shapes=shapes, also=others)
    assert tuple(regions(executable)) == model.REGIONS


def test_products():
    model, others = Products(), [Products.inputs(batch) for batch in (0, 1, 9)]
    shapes = [None, None, {0: "batch"}]
    executable = assert_offloaded_matches_eager("onednn", model, *model.inputs(), dynamic_shapes=shapes, also=others)
    assert tuple(regions(executable)) == model.REGIONS


def test_nan_and_infinity_pass_through_the_activations():
    x = torch.tensor([[torch.nan], [torch.inf], [-torch.inf], [-3.0], [0.0], [2.0]])
    ones = torch.ones(1, 17)

    def model(x):
        convolved = F.conv1d(x.T[None], ones.T[..., None]).relu()
        return (x @ ones).relu(), (x @ ones).tanh(), (x @ ones).sigmoid(), convolved

    assert len(assert_offloaded_matches_eager("onednn", model, x).report.offloaded) == 4


def test_repeated_layers_compile_once_and_use_their_own_weights():
    provider, x = OneDNN(), torch.randn(3, 40)
    models = [nn.Sequential(*(nn.Linear(40, 40) for _ in range(3))) for _ in range(2)]
    executables = [confluir.compile(model, (x,), offload=provider) for model in models]
    assert len(provider.cache) == 1
    assert {region.graph for region in executables[0].report.offloaded} == {"graph_0"}
    provider.cache.clear()
    assert len(provider.cache) == 0
    for executable, model in zip(executables, models, strict=True):
        assert_same(executable(x), model(x).detach())


def test_a_weight_is_packed_once_for_sizes_that_want_the_same_layout():
    model, others = nn.Linear(128, 128), [(torch.randn(rows, 128),) for rows in range(60, 70)]
    executable = assert_offloaded_matches_eager("onednn", model, *others[0], dynamic_shapes=[{0: "n"}], also=others)
    assert len(executable._binding._constants) == 1


def test_overlapping_calls_leave_the_thread_count_of_torch_alone():
    model, inputs = nn.Sequential(nn.Linear(64, 200), nn.Softplus(), nn.Linear(200, 64)), list(torch.randn(24, 90, 64))
    executable = confluir.compile(model, (inputs[0],), offload="onednn", threads=3)
    with ThreadPoolExecutor(3) as pool, torch.no_grad():
        assert_same(list(pool.map(executable, inputs)), list(map(model, inputs)))
    before = ctypes.CDLL("libgomp.so.1").omp_get_max_threads()
    executable(inputs[0])
    assert ctypes.CDLL("libgomp.so.1").omp_get_max_threads() == before


def test_another_copy_of_the_library(tmp_path):
    (tmp_path / "other.so").symlink_to(OneDNN()._library.c._name)
    assert regions(assert_offloaded_matches_eager(f"onednn={tmp_path}/other.so", mlp(), torch.randn(4, 12)))
    with pytest.raises(confluir.UnsupportedError, match=r"cannot load oneDNN .*missing\.so.*`onednn` extra"):
        OneDNN(tmp_path / "missing.so")


@pytest.mark.slow
def test_without_torch_and_in_a_forked_child(tmp_path):
    confluir.capture(nn.Linear(300, 300), (torch.ones(200, 300),)).save(tmp_path / "layer.mlirbc")
    script = f"""
import os, sys, numpy, confluir
exe = confluir.compile({str(tmp_path / "layer.mlirbc")!r}, offload="onednn", threads=2)
x = numpy.ones((200, 300), "float32")
expected = exe(x)
assert len(exe.report.offloaded) == 1 and "torch" not in sys.modules
if os.fork() == 0:
    os._exit(int(not numpy.array_equal(exe(x), expected)))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, env=os.environ)
