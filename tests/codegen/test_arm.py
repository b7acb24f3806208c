"""Code for each Arm target, compiled here and run under the emulator, on a CPU that has no more than it asks for."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import confluir
from tests.c_library.building import ARM
from tests.codegen.machine_code import innermost_loops
from tests.emulation import needs_arm_emulator
from tests.helpers import assert_same

pytestmark = needs_arm_emulator

# The emulated CPU, and the instructions that the target's products have to use.
TARGETS = {
    "armv8-a": ("cortex-a53", ["fmla", "smlal"]),
    "armv8.2-a+dotprod": ("neoverse-n1", ["fmla", "sdot"]),
    "armv8.6-a": ("max,sve=off,pauth=off", ["fmla", "smmla", "usmmla", "bfmmla"]),
}


def emulated(executable, folder):
    """A function that calls it through its C library."""
    cpu, _ = TARGETS[executable.report.target]
    machine = replace(ARM, launcher=(*ARM.launcher, "-cpu", cpu))
    executable.export_c(library := folder / "library")
    machine.make(library)
    return lambda *inputs: tuple(map(torch.from_numpy, machine.outputs_of_example(library, *inputs)))


# The models in tests/c_library run the slow one.
@pytest.mark.parametrize("target", ["armv8-a", pytest.param("armv8.2-a+dotprod", marks=pytest.mark.slow), "armv8.6-a"])
def test_products_tails_and_vector_math(target, tmp_path):
    integers, floats = torch.randint(-128, 128, (75, 32), dtype=torch.int8), torch.randn(75, 29)
    halves = torch.randint(-8, 8, (75, 32)).bfloat16()
    integers[:, 0] = -128  # where a saturating instruction would go wrong

    def source(x, signed):
        products = signed.int() @ integers.int(), signed.byte().int() @ integers.int(), x @ floats
        return *products, (signed.bfloat16() @ halves).float(), F.gelu(x).softmax(0), x.half().float().sin().sum(0)

    def inputs(rows):
        return torch.randn(rows, 75), torch.randint(-128, 128, (rows, 75), dtype=torch.int8)

    executable = confluir.compile(source, inputs(13), dynamic_shapes=[{0: "n"}, {0: "n"}], target=target)
    _, instructions = TARGETS[target]
    loops = innermost_loops(executable)
    for instruction in instructions:
        loop = max(loops, key=lambda loop: sum(line.startswith(instruction) for line in loop))
        assert sum(line.startswith(instruction) for line in loop) >= 24
        assert not [line for line in loop if "[sp" in line]

    call = emulated(executable, tmp_path)
    for given in (inputs(1), inputs(9), inputs(50)):
        assert_same(call(*given), source(*given))


@pytest.mark.slow
@torch.no_grad()
def test_the_other_families_of_kernels(tmp_path):
    convolution = nn.Conv2d(64, 67, 3, padding=1)

    def source(x, places, image, keys):
        ordered = x.topk(3).values, x.sort(1).values, x.cumsum(1), x.scatter_add(1, places, x)
        square = x[:, :11].T @ x[:, :11] + torch.eye(11)
        ordered += torch.linalg.inv(square), torch.linalg.cholesky(square)
        return *ordered, convolution(image), F.scaled_dot_product_attention(keys, keys, keys, is_causal=True)

    given = torch.randn(5, 301), torch.randint(301, (5, 301)), torch.randn(1, 64, 23, 18), torch.randn(1, 2, 37, 32)
    executable = confluir.compile(source, given, target="armv8-a")
    kernels = executable.report.kernels
    assert {"selection", "sort", "scan", "scatter", "attention", "lu", "cholesky"} <= {
        kernel.kind for kernel in kernels
    }
    assert any("Winograd" in kernel.shape for kernel in kernels)
    assert_same(emulated(executable, tmp_path)(*given), source(*given))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_int4_weights_give_what_they_give_here(target, tmp_path):
    program = confluir.capture(nn.Linear(256, 70), (torch.randn(5, 256),), dynamic_shapes=[{0: "n"}])
    here = confluir.compile(program, precision="int4")
    call = emulated(confluir.compile(program, precision="int4", target=target), tmp_path)
    for x in (torch.randn(1, 256), torch.randn(37, 256)):
        assert_same(call(x), (here(x),))
