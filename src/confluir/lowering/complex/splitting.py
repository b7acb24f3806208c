"""The step that leaves no complex type in a module. Arguments and results get a last dimension of two parts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from confluir.dtypes import DType
from confluir.errors import UnsupportedError
from confluir.ir import locations
from confluir.ir.builder import COMPLEX_NUMBER, Builder
from confluir.ir.context import captured_values, main_function
from confluir.ir.inference import INFERENCE
from confluir.ir.tensor import Tensor
from confluir.ir.types import read_tensor_type, torch_tensor_type
from confluir.lowering.complex.operations import OPERATIONS
from confluir.lowering.complex.value import Complex, from_pairs, to_pairs
from confluir.lowering.registry import RuleSet, ops_with_rules, takes_complex
from confluir.lowering.rewrite import Replay
from confluir.lowering.unit import Unit
from confluir.lowering.unsupported import REFUSAL, Refusal, op_name, statements

_REASON = "not with complex numbers"
# The primitives that can make a complex tensor out of real operands.
_WITH_DTYPE = {
    f"aten.{name}"
    for name in ("to.dtype", "view.dtype", "full", "sum.dim_IntList", "prod.dim_int", "cumsum", "cumprod")
}
# Their ordinary rules neither order nor conjugate, and so are right for complex numbers as they stand.
_INDIFFERENT = """
    alias clone contiguous detach lift_fresh lift_fresh_copy _to_copy copy reshape _unsafe_view expand unsqueeze
    squeeze squeeze.dim squeeze.dims t transpose.int select.int select_scatter split_with_sizes repeat roll unfold
    diagonal diagonal_scatter as_strided as_strided_scatter index.Tensor _unsafe_index.Tensor index_put
    _unsafe_index_put take put masked_scatter masked_select nonzero nonzero_static scatter.value scatter_add
    scatter.reduce scatter.value_reduce scalar_tensor full_like new_full fill.Scalar fill.Tensor zeros ones
    empty.memory_format empty_strided empty_permuted zeros_like ones_like empty_like new_zeros new_ones new_empty
    new_empty_strided tril triu isnan rsub.Scalar rsub.Tensor pow.Scalar where.Scalar where.ScalarSelf
    where.ScalarOther masked_fill.Scalar masked_fill.Tensor logical_and logical_or logical_xor logical_not sum prod
    mean mean.dim any any.dim any.dims all all.dim all.dims linear bilinear mm bmm mv dot addmm addmv addbmm baddbmm
    conv1d conv2d conv3d size.int numel index_add index_copy index_fill.int_Scalar index_fill.int_Tensor
"""
_ACCEPTED = {*OPERATIONS, *(f"aten.{name}" for name in _INDIFFERENT.split()), "prims.convert_element_type"}


class _ComplexRules(RuleSet):
    def __init__(self, ordinary: RuleSet) -> None:
        super().__init__(to_linalg=False)
        self._ordinary = ordinary

    def __call__(self, name: str, operands: list[Any]) -> Any:
        if _holds_complex(operands) or (name in _WITH_DTYPE and INFERENCE[name](*operands).dtype.is_complex):
            if name in OPERATIONS:
                return OPERATIONS[name](*operands)
            if not _is_accepted(name):
                raise UnsupportedError(_REASON)
        return self._ordinary(name, operands)


class _ComplexReplay(Replay):
    def _lower(self, op: ir.Operation) -> list[Any]:
        return self._copy(op) if self._is_complex(op) and not _is_accepted(op_name(op)) else super()._lower(op)

    def _copy(self, op: ir.Operation, refused: bool = False) -> list[Any]:
        """No later step can take a complex op. Real stand-ins let those carry on, and name what else is in the way."""
        if not self._is_complex(op):
            return super()._copy(op, refused)
        if not refused and REFUSAL not in op.attributes:
            reason = _REASON if op_name(op) in ops_with_rules() else ""
            self.refusals.append(Refusal(op_name(op), locations.describe(op.location), reason))
        return [self._stand_in(*read_tensor_type(result.type)) for result in op.results]

    def _stand_in(self, sizes: Sequence[int | None], dtype: DType) -> Tensor:
        op = self._builder.emit("confluir.refused", [], [], [torch_tensor_type(sizes, dtype.real)])
        op.attributes[REFUSAL] = ir.UnitAttr.get()
        part = self._builder.adopt(op.result)
        return Complex(part, part) if dtype.is_complex else part

    def _is_complex(self, op: ir.Operation) -> bool:
        return _makes_complex(op) or _holds_complex(self._values.get(value) for value in captured_values(op))


def has_complex(unit: Unit) -> bool:
    ops = statements(main_function(unit.module))
    return any(spec.dtype.is_complex for spec in unit.arguments) or any(map(_makes_complex, ops))


def split_complex(unit: Unit, refusals: list[Refusal], ordinary: RuleSet | None = None) -> Unit:
    rules = _ComplexRules(ordinary or RuleSet(to_linalg=False))
    with Builder([spec.as_pairs for spec in unit.arguments], intercept=rules) as builder:
        pairs = zip(builder.arguments, unit.arguments, strict=True)
        arguments = [from_pairs(x) if spec.dtype.is_complex else x for x, spec in pairs]
        replay = _ComplexReplay(builder, rules)
        results = replay.run(main_function(unit.module).regions[0].blocks[0], arguments)
        module = builder.finish([to_pairs(x) if isinstance(x, Complex) else x for x in results])
    refusals += replay.refusals
    split = tuple(number for number, x in enumerate(results) if isinstance(x, Complex))
    signature = replace(unit.signature, complex_results=split)
    return replace(unit, signature=signature).with_module(module, tuple(builder.guards.values()))


def _is_accepted(name: str) -> bool:
    return name in _ACCEPTED or takes_complex(name)


def _holds_complex(operands: Iterable[Any]) -> bool:
    return any(_holds_complex(x) if isinstance(x, list) else isinstance(x, Complex | complex) for x in operands)


def _makes_complex(op: ir.Operation) -> bool:
    return any("complex" in str(result.type) for result in op.results) or op_name(op) == COMPLEX_NUMBER
