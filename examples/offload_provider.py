"""Attaches a library to Confluir: the OpenBLAS that NumPy's wheel carries takes over the matrix products."""

import ctypes
from ctypes import c_float
from math import prod

import numpy as np

import confluir
from confluir.offload import Call, Compiled, Op, Pattern

ROW_MAJOR, AS_IT_IS, TRANSPOSED = 101, 111, 112


class OpenBLAS(confluir.Provider):
    name = "openblas"
    patterns = (
        # linear, addmm, mm and bmm all arrive as a matmul, with an add for the bias.
        Pattern(
            Op("aten.matmul", self=lambda a: a.rank >= 2, other=lambda b: b.rank == 2),
            Op("aten.add.Tensor", optional=True, alpha=1, other=lambda bias: bias.rank == 1),
            dtypes=["float32"],
            layout="row-or-column-major",
        ),
    )

    def __init__(self):
        library = ctypes.CDLL(np._core._multiarray_umath.__file__)  # finds what that module is linked with
        self.sgemm = library.scipy_cblas_sgemm64_

    def compile(self, region):
        product, *addition = region.operations
        a, b, c = product["self"], product["other"], region.output
        rows, (depth, columns) = prod(a.shape[:-1]), b.shape
        if a.rank > 2 and is_transposed(a):
            raise confluir.UnsupportedError("a batch of transposed matrices is not one matrix")
        calls = [self.multiply(rows, columns, depth, matrix(a), matrix(b), c, keep=0)]
        if addition:
            bias = addition[0]["other"]
            if bias.shape != (columns,):
                raise confluir.UnsupportedError("the bias has to have one value for each column")
            # A column of ones times the bias adds it to every row.
            ones = (AS_IT_IS, (c_float * rows)(*[1] * rows), 1)
            calls.append(self.multiply(rows, columns, 1, ones, (AS_IT_IS, bias.address, columns), c, keep=1))
        return Compiled(calls)

    def multiply(self, rows, columns, depth, a, b, c, keep):
        """c = a @ b + keep * c"""
        sizes, output = (rows, columns, depth), (c_float(keep), c.address, columns)
        return Call(self.sgemm, ROW_MAJOR, a[0], b[0], *sizes, c_float(1), *a[1:], *b[1:], *output, success=None)


def is_transposed(tensor):
    return tensor.order[-1] != tensor.rank - 1


def matrix(tensor):
    """As BLAS takes it: whether it is transposed, its address, and the length of a stored row."""
    return TRANSPOSED if is_transposed(tensor) else AS_IT_IS, tensor.address, tensor.shape[tensor.order[-1]]


def main():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 10)).eval()
    exe = confluir.compile(model, (torch.randn(8, 64),), dynamic_shapes=[{0: "batch"}], offload=OpenBLAS())
    print(exe.report)
    x = torch.randn(20, 64)
    torch.testing.assert_close(exe(x), model(x))
    print("It matches eager.")


if __name__ == "__main__":
    main()
