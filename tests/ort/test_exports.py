"""What `torch.onnx.export` writes for attention compiles to the kernels that PyTorch's own op does."""

import numpy as np

import confluir
from tests.ort.samples import assert_same, floats, parse, plain_session

LAYER = """
    zero{n} = Constant <value = float {{0}}> ()
    never{n} = Constant <value = float {{-inf}}> ()
    root{n} = Constant <value = float[1] {{0.6}}> ()
    mask{n} = Where(keep, zero{n}, never{n})
    q{n} = Mul(x{n}, root{n})
    t{n} = Transpose <perm = [0, 2, 1]> (x{n})
    k{n} = Mul(t{n}, root{n})
    product{n} = MatMul(q{n}, k{n})
    scores{n} = Add(product{n}, mask{n})
    weights{n} = Softmax(scores{n})
    nan{n} = IsNaN(weights{n})
    cleared{n} = Where(nan{n}, zero{n}, weights{n})
    x{next} = MatMul(cleared{n}, x{n})
"""


def test_exported_attention_builds_its_mask_once_and_scales_no_operand():
    body = "".join(LAYER.format(n=n, next=n + 1) for n in range(2))
    model = parse(f"g (float[2, 9, 8] x0, bool[9, 9] keep) => (float[2, 9, 8] x2) {{ {body} }}")
    feed = {"x0": floats(2, 9, 8), "keep": np.tri(9, k=-1, dtype=bool)}  # the first row is masked out whole
    executable = confluir.compile(model)
    assert_same(executable(**feed), plain_session(model).run(None, feed))
    kinds = [kernel.kind for kernel in executable.report.kernels if kernel.kind != "pack"]
    assert kinds == ["elementwise", "attention", "attention"]
