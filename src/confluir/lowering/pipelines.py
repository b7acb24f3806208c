"""The steps from a frontend's module to each output type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from confluir.errors import CompileError, InputError, UnsupportedError
from confluir.ir import locations
from confluir.ir.context import main_function, nested_ops, to_bytecode, verify
from confluir.ir.dumps import dump
from confluir.ir.inference import INFERENCE
from confluir.ir.passes import run_passes
from confluir.lowering import custom_ops
from confluir.lowering.complex.splitting import has_complex, split_complex
from confluir.lowering.for_export import ExportRules
from confluir.lowering.foreign import drop_broadcast_branches, prepare_stablehlo
from confluir.lowering.linalg.naming import with_named_ops
from confluir.lowering.registry import ops_with_rules
from confluir.lowering.rewrite import apply_rules
from confluir.lowering.unit import Unit
from confluir.lowering.unsupported import (
    CONTROL_OPS,
    REFUSAL,
    Refusal,
    failing_alone,
    op_name,
    refuse,
    statements,
    torch_ops,
    why_no_native_code,
)

_PLUMBING = ("torch.constant.", "torch.prim.List", "torch.vtensor.", "torch.tensor_static_info_cast", "torch.runtime.")
_TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_VERIFY_LINALG = "torch-verify-linalg-on-tensors-backend-contract"


class _Refusals(list[Refusal]):
    """Collected across steps, and reported by the one that would have to get rid of the ops."""


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[[Unit, _Refusals], Unit]
    needed: Callable[[Unit], bool] = lambda unit: True


def _op_names(unit: Unit) -> set[str]:
    return {op.name for op in nested_ops(main_function(unit.module))}


def _has_torch_ops(unit: Unit) -> bool:
    return any(name.startswith(("torch.", "torch_c.")) for name in _op_names(unit))


def _has_foreign_ops(unit: Unit) -> bool:
    return bool(custom_ops.foreign_ops(unit.module))


def _has_ops_without_rule(unit: Unit) -> bool:
    ops = statements(main_function(unit.module))
    names = {op_name(op) for op in ops if op.name.startswith("torch.") and not op.name.startswith(_PLUMBING)}
    return not names <= ops_with_rules()


def _rules(to_linalg: bool) -> Callable[[Unit, _Refusals], Unit]:
    def run(unit: Unit, refusals: _Refusals) -> Unit:
        unit, refused = apply_rules(unit, to_linalg=to_linalg)
        refusals += refused
        return unit

    return run


def _passes(*passes: str) -> Callable[[Unit, _Refusals], Unit]:
    return lambda unit, _: unit.with_module(run_passes(unit.module, passes))


def _control_flow(unit: Unit) -> list[Refusal]:
    """What is left to blame when each op lowers by itself."""
    ops = [op for op in nested_ops(main_function(unit.module)) if op.name in (*CONTROL_OPS, "torch.runtime.assert")]
    return [Refusal(op_name(op), locations.describe(op.location)) for op in ops]


def _upstream(goal: str, passes: Sequence[str], keeps_custom: bool = False) -> Callable[[Unit, _Refusals], Unit]:
    """Passes that can fail on an op, in which case the error lists all such ops."""

    def run(unit: Unit, refusals: _Refusals) -> Unit:
        everything = list(torch_ops(unit.module))
        ops = [op for op in everything if not (keeps_custom and custom_ops.is_custom(op))]
        is_open = len(ops) < len(everything) or _has_foreign_ops(unit)
        if is_open and not refusals:  # no final check will find these
            refusals += failing_alone([op for op in ops if op.name == "torch.operator"], passes)
        try:
            if not refusals:
                return unit.with_module(
                    run_passes(unit.module, custom_ops.without_contract(passes) if is_open else passes)
                )
        except CompileError as error:
            refusals += failing_alone(ops, passes) or _control_flow(unit)
            if not refusals:
                raise CompileError(f"lowering to {goal} failed: {error}") from None
        else:
            # The earlier refusals kept these from being decomposed.
            refusals += failing_alone(
                [op for op in ops if REFUSAL not in op.attributes], [_UPSTREAM_DECOMPOSE, *passes]
            )
        raise refuse(refusals, goal)

    return run


def _upstream_to_linalg(unit: Unit, refusals: _Refusals) -> Unit:
    pipeline = _TO_LINALG
    if "func.call" in _op_names(unit):  # of a provider's graph, which the pipeline's last pass would reject
        expanded = str(PassManager.parse(f"builtin.module({pipeline})"))
        pipeline = expanded.removeprefix("builtin.module(").removesuffix(f",{_VERIFY_LINALG})")
    return _upstream("linalg", [pipeline])(unit, refusals)


def _decompose(unit: Unit, refusals: _Refusals) -> Unit:
    if refusals:
        return unit
    # The primitives have to survive: our lowering of them is the one that gets every dtype right.
    decompose = f"torch-decompose-complex-ops{{legal-ops={','.join(INFERENCE)},aten.sym_constrain_range}}"
    reduce = "" if "torch.operator" in _op_names(unit) else "torch-reduce-op-variants,"  # which fails on any of those
    passes = [f"func.func({reduce}canonicalize,{decompose},canonicalize)"]
    try:
        return unit.with_module(run_passes(unit.module, passes))
    except CompileError:
        return unit  # the step that has to remove the ops will name them


def _refuse_by_name(unit: Unit, refusals: _Refusals) -> Unit:
    """Comes first, while these ops still have the names that the user knows."""
    ruled = ops_with_rules()
    unit = unit.with_module(ir.Module.parse(to_bytecode(unit.module)))  # the marks must not reach the caller's module
    for op in torch_ops(unit.module):
        if op_name(op) not in ruled and (reason := why_no_native_code(op_name(op))):
            op.attributes[REFUSAL] = ir.UnitAttr.get()
            refusals.append(Refusal(op_name(op), locations.describe(op.location), reason))
    return unit


def _refuse_unsigned(unit: Unit, refusals: _Refusals) -> Unit:
    """Upstream's lowering to linalg treats many unsigned values as signed, and says nothing."""
    for op in torch_ops(unit.module):
        is_unsigned = any(",ui" in str(value.type) for value in [*op.operands, *op.results])
        if is_unsigned and not op.name.startswith(_PLUMBING) and REFUSAL not in op.attributes:
            op.attributes[REFUSAL] = ir.UnitAttr.get()
            refusals.append(Refusal(op_name(op), locations.describe(op.location), "not with unsigned integers"))
    return unit


def _name_linalg_ops(unit: Unit, _: _Refusals) -> Unit:
    try:
        return unit.with_module(with_named_ops(unit.module))
    except CompileError:  # upstream takes some broadcasting contractions for a batch_matmul, and then rejects that
        return unit


def _on_a_copy(change: Callable[[ir.Module], None]) -> Callable[[Unit, _Refusals], Unit]:
    def run(unit: Unit, _: _Refusals) -> Unit:
        module = ir.Module.parse(to_bytecode(unit.module))
        change(module)
        return unit.with_module(module)

    return run


def _export_rules(output_type: str) -> Callable[[Unit, _Refusals], Unit]:
    def run(unit: Unit, refusals: _Refusals) -> Unit:
        types = [value.type for op in torch_ops(unit.module) for value in [*op.operands, *op.results]]
        rules = ExportRules(output_type, has_f64=any(str(type_).endswith(",f64>") for type_ in set(types)))
        unit, refused = apply_rules(unit, to_linalg=False, rules=rules)
        refusals += refused
        return unit

    return run


def _split_alone(unit: Unit, refusals: _Refusals) -> Unit:
    split = split_complex(unit, refusals)
    if refusals:
        raise refuse(refusals, "real arithmetic")
    return split


def _to_upstream(output_type: str, goal: str, *passes: str) -> list[Step]:
    return [
        _SPLIT_COMPLEX,
        Step("export-rules", _export_rules(output_type), _has_ops_without_rule),
        Step("upstream-decompositions", _decompose, _has_ops_without_rule),
        Step("export-rules", _export_rules(output_type), _has_torch_ops),
        *[_CUSTOM_OPS_TO_CALLS] * (output_type != "torch"),
        *[Step("disguise-foreign-ops", _on_a_copy(custom_ops.disguise), _has_foreign_ops)]
        * (output_type == "stablehlo"),
        Step(f"upstream-to-{output_type}", _upstream(goal, [_UPSTREAM_DECOMPOSE, *passes], keeps_custom=True)),
        Step("unmask-foreign-ops", _on_a_copy(custom_ops.unmask), lambda u: "stablehlo.custom_call" in _op_names(u)),
    ]


_CUSTOM_OPS_TO_CALLS = Step(
    "custom-ops-to-calls",
    _on_a_copy(custom_ops.to_calls),
    lambda unit: any(map(custom_ops.is_custom, torch_ops(unit.module))),
)
_SPLIT_COMPLEX = Step("split-complex", split_complex, has_complex)
_NORMALIZE = [
    Step("aten-rules", _rules(to_linalg=False), _has_ops_without_rule),
    Step("upstream-decompositions", _decompose, _has_ops_without_rule),
]
_OURS_TO_LINALG = [
    Step("refuse-by-name", _refuse_by_name, _has_ops_without_rule),
    _SPLIT_COMPLEX,
    *_NORMALIZE,
    Step("linalg-rules", _rules(to_linalg=True), _has_torch_ops),
]
_REST_TO_LINALG = [
    Step("refuse-unsigned", _refuse_unsigned, _has_torch_ops),
    Step("upstream-to-linalg", _upstream_to_linalg, _has_torch_ops),
]
BEFORE_OFFLOAD = [Step("split-complex", _split_alone, has_complex)]
_UPSTREAM_DECOMPOSE = "func.func(canonicalize,torch-decompose-complex-ops,canonicalize,cse)"

PIPELINES: dict[str, list[Step]] = {
    "raw": [],
    "torch": _to_upstream("torch", "the torch backend contract", "torch-verify-backend-contract-no-decompositions"),
    "linalg-on-tensors": [
        *_OURS_TO_LINALG,
        _CUSTOM_OPS_TO_CALLS,
        *_REST_TO_LINALG,
        # A function that only returns its arguments has no op for the steps above to notice.
        Step("convert-types", _rules(to_linalg=True), lambda unit: "!torch" in str(main_function(unit.module).type)),
        Step("simplify", _passes("func.func(canonicalize,cse)")),
        Step("name-linalg-ops", _name_linalg_ops),
    ],
    "tosa": _to_upstream("tosa", "TOSA", "torch-backend-to-tosa-backend-pipeline"),
    "stablehlo": _to_upstream("stablehlo", "StableHLO", "torch-backend-to-stablehlo-backend-pipeline"),
}

_TO_LINALG_FROM = {
    "torch": _OURS_TO_LINALG + _REST_TO_LINALG,
    "linalg-on-tensors": [Step("elementwise-to-linalg", _passes("func.func(convert-elementwise-to-linalg)"))],
    "tosa": [
        Step(
            "tosa-to-linalg",
            _passes(
                "func.func(tosa-optional-decompositions,tosa-make-broadcastable,tosa-to-scf)",
                "func.func(tosa-to-linalg-named,tosa-to-linalg,tosa-to-arith,tosa-to-tensor,cse)",
            ),
        ),
        Step("drop-broadcast-branches", _on_a_copy(drop_broadcast_branches)),
    ],
    "stablehlo": [
        Step("drop-shape-constraints", _passes("func.func(remove-shape-constraints,canonicalize)")),
        Step("prepare-stablehlo", _on_a_copy(prepare_stablehlo)),
        Step(
            "stablehlo-to-linalg",
            _passes(
                "stablehlo-legalize-to-linalg",
                "func.func(shape-to-shape-lowering)",
                "convert-shape-to-std,stablehlo-convert-to-signless,canonicalize,reconcile-unrealized-casts,cse",
                "func.func(convert-elementwise-to-linalg)",
            ),
        ),
    ],
}


def _has_named_linalg_ops(unit: Unit) -> bool:
    plain = ("linalg.generic", "linalg.yield", "linalg.index", "linalg.fill")
    return any(name.startswith("linalg.") and name not in plain for name in _op_names(unit))


def pipeline_to_codegen(dialect: str) -> list[Step]:
    """Ends with linalg.generic for every linalg op, so that the code generator need read only maps and iterators."""
    generalize = _passes("func.func(linalg-morph-ops{named-to-generic category-to-generic})")
    return [*_TO_LINALG_FROM[dialect], Step("generalize", generalize, _has_named_linalg_ops)]


def pipeline_to(output_type: str, dialect: str = "torch") -> list[Step]:
    if not isinstance(output_type, str) or output_type not in PIPELINES:
        raise InputError(f"output_type: expected one of {', '.join(PIPELINES)}, got {output_type!r}")
    if dialect == "torch":
        return PIPELINES[output_type]
    if output_type in ("raw", dialect):
        return []
    if output_type == "linalg-on-tensors":
        return _TO_LINALG_FROM[dialect]
    raise UnsupportedError(f"a program that was read as {dialect} cannot be raised to {output_type}")


def lower(unit: Unit, steps: Sequence[Step], refused_earlier: Sequence[Refusal] = ()) -> Unit:
    refusals = _Refusals(refused_earlier)
    for step in steps:
        if step.needed(unit):
            before, unit = unit, step.run(unit, refusals)
            if unit is not before:
                verify(unit.module, step.name)
                dump(step.name, unit.module)
    return unit
