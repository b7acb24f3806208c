"""The IR after each stage, as `CONFLUIR_DUMP_DIR` shows it."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import confluir
from tests.offload.cases import batch_norm

CHECKS = {
    "outline": """
        CHECK: %[[SCALED:.*]] = torch.aten.mul.Tensor %arg1,
        CHECK: %[[FIRST:.*]] = torch.operator "onednn.graph"(%arg0, %[[SCALED]], %{{.*}})
        CHECK-NEXT: ^bb0(%[[X:arg[0-9]+]]: !torch.vtensor<[1,4,8,8],f32>
        CHECK: %[[CONVOLVED:.*]] = torch.aten.convolution %[[X]],
        CHECK-NEXT: %[[RECTIFIED:.*]] = torch.aten.relu %[[CONVOLVED]]
        CHECK-NEXT: torch.operator_terminator %[[RECTIFIED]]
        CHECK: %[[SECOND:.*]] = torch.operator "onednn.graph"(%[[FIRST]],
        CHECK: torch.operator_terminator
        CHECK: torch.aten.max_pool2d %[[SECOND]]
    """,
    "compile": """
        CHECK-NOT: onednn.graph
        CHECK: %[[GRAPH:.*]] = torch.constant.str "graph_0"
        CHECK: %[[FIRST:.*]] = torch.operator "onednn.executable"(%[[GRAPH]], {{.*}} -> !torch.vtensor<[1,8,8,4],f32>
        CHECK-NOT: torch.aten.convolution
        CHECK: torch.operator "onednn.executable"(%[[GRAPH]], {{.*}}, %[[FIRST]],
        CHECK-NOT: onednn.graph
    """,
    "buffers": """
        CHECK: %[[FIRST:.*]] = memref.alloc() : memref<1x8x8x4xf32>
        CHECK-NEXT: call @onednn.graph_0(%{{.*}}, %{{.*}}, %{{.*}}, %[[FIRST]]) {{.*}} -> ()
        CHECK-NOT: memref.copy
        CHECK: %[[SECOND:.*]] = memref.alloc() : memref<1x8x8x4xf32>
        CHECK-NEXT: call @onednn.graph_0(%[[FIRST]], %{{.*}}, %{{.*}}, %[[SECOND]]) {{.*}} -> ()
        CHECK-NEXT: bufferization.to_tensor %[[SECOND]]
        CHECK: func.func private @onednn.graph_0(memref<1x8x8x4xf32>, memref<4x4x3x3xf32>, memref<4xf32>, memref<
    """,
}


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    layers = nn.Conv2d(4, 4, 3, padding=1), batch_norm(4), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONFLUIR_DUMP_DIR", str(folder))
        confluir.compile(nn.Sequential(*layers, nn.MaxPool2d(2)), (torch.ones(1, 4, 8, 8),), offload="onednn")
    return folder


@pytest.mark.parametrize("stage", CHECKS)
def test_stage(dumps, stage, tmp_path):
    (tmp_path / "checks").write_text(CHECKS[stage])
    (dump,) = dumps.glob(f"*-offload-{stage}.mlir")
    command = [sys.executable, "-m", "filecheck", tmp_path / "checks"]
    result = subprocess.run(command, input=dump.read_text(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
