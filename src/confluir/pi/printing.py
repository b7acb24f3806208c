"""Records ops into a module for reading, with every tensor that has data as a literal."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch_mlir import ir

from confluir.ir.context import count_uses, new_context, verify, working_in
from confluir.ir.tensor import Tensor as Value
from confluir.ir.types import is_tensor, read_tensor_type
from confluir.pi.core.recording import Recording


@contextmanager
def mlir_mod_ctx() -> Iterator[ir.Module]:
    """The ops inside the block go into the function `main` of this module, which returns what no other op uses."""
    from confluir.ir.builder import Builder  # loads the func dialect, which is slow

    with working_in(new_context()), Builder([]) as builder, Recording(builder, {}, has_literals=True) as recording:
        try:
            yield builder.module
        finally:
            results = [value for op in recording.block for value in op.results if is_tensor(value.type)]
            unused = [value for value in results if not count_uses(value)]
            builder.finish([Value(value, *read_tensor_type(value.type)) for value in unused])  # type: ignore[arg-type]
    verify(builder.module, "pi")
