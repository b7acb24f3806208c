"""Three ways for a `torch.library` op: a rule, kept whole, and a rule that emits an op of your own dialect."""

from typing import Any

import torch
from torch_mlir import ir
from torch_mlir.dialects.ext import Dialect, Operand, Result

import confluir


def define(name):
    @torch.library.custom_op(f"acme::{name}", mutates_args=())
    def op(x: torch.Tensor, beta: float) -> torch.Tensor:
        return x * (x * beta).sigmoid()

    op.register_fake(lambda x, beta: torch.empty_like(x))
    return op


by_rule, kept_whole, in_dialect = map(define, ("by_rule", "kept_whole", "in_dialect"))


@confluir.rule("acme.by_rule")
def from_simpler_ops(x, beta):
    return x * (x * beta).sigmoid()


class Npu(Dialect, name="npu"):
    pass


class SwishOp(Npu.Operation, name="swish"):
    source: Operand[Any]
    beta: ir.FloatAttr
    activated: Result[Any]


@confluir.rule("acme.in_dialect")
def as_npu_op(x, beta):
    if not ir.Context.current.is_dialect_loaded("npu"):  # each program has a context of its own
        Npu.load()
    source = x.to_mlir()
    return x.from_mlir(SwishOp(source=source, beta=ir.FloatAttr.get_f32(beta), activated=source.type).activated)


def main():
    x = torch.randn(2, 8)
    error = (confluir.compile(lambda x: by_rule(x, 1.5), (x,))(x) - by_rule(x, 1.5)).abs().max()
    print(f"With a rule it compiles, and is off by {error:.1e}.\n")

    program = confluir.capture(lambda x: in_dialect(kept_whole(x + 1, 1.5), 0.5), (x,))
    print("Without one it stays a call, and a rule may emit `npu.swish`:\n")
    print(program.mlir("linalg-on-tensors"))


if __name__ == "__main__":
    main()
