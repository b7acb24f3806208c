"""What the providers for graph libraries share."""

import ctypes
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import prod
from typing import Any

from confluir.errors import UnsupportedError
from confluir.offload.patterns import Op
from confluir.offload.region import Operation, Region, Tensor
from confluir.runtime.threads import look_for_openmp

CONVOLUTION = Op("aten.convolution", transposed=False, rank={3, 4, 5})
MATMUL = Op("aten.matmul", self=lambda a: a.rank >= 2, other=lambda b: b.rank >= 2)
# A library can add in its epilogue only if that leaves the shape as it is.
ADD = Op("aten.add.Tensor", optional=True, alpha=1, where=lambda op: op["self"].shape == op.result.shape)


class Handle(ctypes.c_void_p):
    """An object of a C library, which is destroyed with its last reference, and before its `parents`."""

    def owned(self, destroy: Callable[[ctypes.c_void_p], Any], *parents: Any) -> "Handle":
        finalizer = weakref.finalize(self, lambda value, _: destroy(value), ctypes.c_void_p(self.value), parents)
        finalizer.atexit = False  # another thread may still be running on it
        return self


def load_library(candidates: Iterable[str], symbols: Iterable[str], title: str, advice: str) -> ctypes.CDLL:
    problems = []
    for path in candidates:
        try:
            library = ctypes.CDLL(path, mode=ctypes.RTLD_LOCAL)  # its own LLVM, if any, must not meet MLIR's
        except (OSError, ValueError) as error:
            problems.append(str(error))
            continue
        if not (missing := [name for name in symbols if not hasattr(library, name)]):
            look_for_openmp()
            return library
        problems.append(f"{path or 'the empty path'} lacks {missing[0]}")
    raise UnsupportedError(f"offload: cannot load {title} ({'; '.join(problems)}). {advice}")


def with_equal_ranks(region: Region) -> Region:
    """Spells broadcasting out, and makes a batch of products with one right operand into a single product."""
    first = region.operations[0]
    bias = first.arguments.get("bias")
    region = region.with_tensors(lambda x: x if x == bias else _with_rank(x, region.output.rank))
    return _as_one_product(region) if first.name == "aten.matmul" else region


def is_bias(op: Operation) -> bool:
    """Whether it adds one value to each column."""
    return op.name == "aten.add.Tensor" and prod(op["other"].shape) == op["other"].shape[-1] == op.result.shape[-1]


def _with_rank(x: Tensor, rank: int) -> Tensor:
    extra = rank - x.rank
    return replace(x, shape=(1,) * extra + x.shape, order=(*range(extra), *(dim + extra for dim in x.order)))


def _as_one_product(region: Region) -> Region:
    right, rows = region.operations[0]["other"], region.output.shape[:-1]
    others = [x for x in region.inputs if x != right]
    is_flat = [prod(x.shape[:-1]) == 1 or (x.shape[:-1] == rows and list(x.order) == sorted(x.order)) for x in others]
    if right.rank == 2 or prod(right.shape[:-2]) != 1 or not all(is_flat):
        return region

    def flat(x: Tensor) -> Tensor:
        order = (1, 0) if x == right and x.order[-1] != x.rank - 1 else (0, 1)
        return replace(x, shape=(prod(x.shape[:-1]), x.shape[-1]), order=order)

    return region.with_tensors(flat)
