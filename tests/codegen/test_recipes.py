"""The recipes on the architecture page work as they are written."""

import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from confluir import dtypes, formula
from confluir.codegen import isa
from confluir.codegen.graph import expr, folding, layout, neighbours, nodes
from confluir.codegen.kernels import family, steps
from confluir.codegen.kernels.families import FAMILIES
from confluir.codegen.llvm import builder, scope
from tests.helpers import assert_matches_plain_loops, assert_same, compile_for, kernel_kinds

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()


def recipe(title):
    return re.search(rf"### {title}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]


def run(title, *modules):
    names = {name: value for module in modules for name, value in vars(module).items()}
    exec(recipe(title), names := names | {"dataclass": dataclass})
    return names


def test_add_an_op():
    # In a process of its own, since a rule stays registered.
    script = f"""
import torch, confluir
from confluir import rule
from confluir.ir import ops
from confluir.ir.tensor import Tensor
{recipe("Add an op")}
x = torch.randn(9)
assert "hardswish" in confluir.capture(torch.nn.Hardswish(), (x,)).mlir("raw")
assert torch.allclose(confluir.compile(torch.nn.Hardswish(), (x,))(x), torch.nn.Hardswish()(x))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_add_a_kernel_family():
    modules = dtypes, formula, isa, expr, folding, layout, neighbours, nodes, builder, scope, steps, family
    FAMILIES.insert(0, run("Add a kernel family", *modules)["FAMILY"])
    try:
        executable = assert_matches_plain_loops(
            lambda x: (torch.zeros_like(x), x + 1), torch.randn(3, 5), dynamic_shapes=[{0: "n"}]
        )
    finally:
        del FAMILIES[0]
    assert kernel_kinds(executable) == ["clear", "elementwise"]


def test_add_an_instruction():
    target = replace(isa.target_named(None), dots=(run("Add an instruction", dtypes, isa)["VPDPBUSD"],))
    a, b = torch.randint(256, (7, 30), dtype=torch.uint8), torch.randint(-128, 128, (30, 40), dtype=torch.int8)
    executable = compile_for(target, lambda a: a.int() @ b.int(), a)
    assert_same(executable(a), a.int() @ b.int())
    assert kernel_kinds(executable) == ["copy", "matmul"]  # 30 is padded to whole groups of four
