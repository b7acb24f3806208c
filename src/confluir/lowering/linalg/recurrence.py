"""A loop over whole tensors, for a recurrence that is too long to unroll or whose length is dynamic."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import scf

from confluir.formula import Size
from confluir.ir.tensor import Tensor, TensorType, active_builder
from confluir.lowering.linalg.loops import empty
from confluir.lowering.linalg.movement import tensor_op

Cell: TypeAlias = Callable[[Tensor, Sequence[Tensor]], list[Tensor]]
Region: TypeAlias = dict[str, Sequence[Size | ir.Value]]


def looped(cell: Cell, inputs: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    """The first state after each of `inputs`, stacked, and then the last value of every state."""
    builder = active_builder.get()
    carried = [empty((inputs.shape[0], *states[0].shape), states[0].dtype), *states]

    def typed(values: Sequence[ir.Value]) -> list[Tensor]:
        return [Tensor(value, like.shape, like.dtype) for value, like in zip(values, carried, strict=True)]

    bounds = builder.index(0), builder.index(inputs.shape[0]), builder.index(1)
    loop = scf.ForOp(*bounds, [builder.as_builtin(x) for x in carried])
    with builder.inside(loop.operation, loop.body):
        history, *current = typed(loop.inner_iter_args)
        row = TensorType(inputs.shape[1:], inputs.dtype)
        taken = tensor_op("extract_slice", row, [inputs], _row(inputs, loop.induction_variable))
        following = cell(Tensor(taken.result, *row), current)
        written = [_written(following[0], history, _row(history, loop.induction_variable))]
        # Writing each state over the old one spares the loop from carrying buffers that it has to free.
        written += [_written(new, old, _all(old)) for new, old in zip(following, current, strict=True)]
        scf.YieldOp(written)
    return typed(loop.results)


def _written(part: Tensor, whole: Tensor, region: Region) -> ir.Value:
    return tensor_op("insert_slice", TensorType(whole.shape, whole.dtype), [part, whole], region).result


def _all(x: Tensor) -> Region:
    return {"offsets": [0] * x.rank, "sizes": x.shape, "strides": [1] * x.rank}


def _row(x: Tensor, position: ir.Value) -> Region:
    return {"offsets": [position] + [0] * (x.rank - 1), "sizes": [1, *x.shape[1:]], "strides": [1] * x.rank}
