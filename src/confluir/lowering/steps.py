"""What the steps of a pipeline do, and the tests of whether each is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from confluir.errors import CompileError
from confluir.ir import locations
from confluir.ir.context import main_function, nested_ops, to_bytecode
from confluir.ir.inference import INFERENCE
from confluir.ir.passes import run_passes
from confluir.lowering import custom_ops
from confluir.lowering.complex.splitting import split_complex
from confluir.lowering.constants import exposed_operands, hide_constants
from confluir.lowering.for_export import ExportRules
from confluir.lowering.integer_layers.finding import Consumer, has_bytes, with_integer_layers
from confluir.lowering.linalg.naming import with_named_ops
from confluir.lowering.precision.rules import PrecisionRules
from confluir.lowering.registry import RuleSet, ops_with_native_rules, ops_with_overriding_rules, ops_with_rules
from confluir.lowering.rewrite import apply_rules
from confluir.lowering.unit import Unit
from confluir.lowering.unsupported import (
    CONTROL_OPS,
    REFUSAL,
    Refusal,
    draws_random_numbers,
    failing_alone,
    op_name,
    refuse,
    statements,
    torch_ops,
)

_PLUMBING = ("torch.constant.", "torch.prim.List", "torch.vtensor.", "torch.tensor_static_info_cast", "torch.runtime.")
UPSTREAM_DECOMPOSE = "func.func(canonicalize,torch-decompose-complex-ops,canonicalize,cse)"
_ON_NUMBERS = {
    "torch.runtime.assert": "the dialect cannot check a condition at run time",
    "torch.aten.item": "a size or a number depends on data",
    "torch.aten.Int.Tensor": "a size or a number depends on data",
}
_TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_VERIFY_LINALG = "torch-verify-linalg-on-tensors-backend-contract"


class Refusals(list[Refusal]):
    """Collected across steps, and reported by the one that would have to get rid of the ops."""


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[[Unit, Refusals], Unit]
    needed: Callable[[Unit], bool] = lambda unit: True


def op_names(unit: Unit) -> set[str]:
    names = set()

    def note(op: ir.Operation) -> ir.WalkResult:
        names.add(op.name)
        return ir.WalkResult.ADVANCE

    main_function(unit.module).operation.walk(note)  # several times faster than `nested_ops`
    return names


def has_torch_ops(unit: Unit) -> bool:
    return any(name.startswith(("torch.", "torch_c.")) for name in op_names(unit))


def has_foreign_ops(unit: Unit) -> bool:
    return bool(custom_ops.foreign_ops(unit.module))


def has_ops_without_rule(unit: Unit) -> bool:
    ops = statements(main_function(unit.module))
    names = {op_name(op) for op in ops if op.name.startswith("torch.") and not op.name.startswith(_PLUMBING)}
    return not names <= ops_with_rules()


def has_draws(unit: Unit) -> bool:
    return any(draws_random_numbers(op_name(op)) for op in torch_ops(unit.module))


def our_rules(to_linalg: bool) -> Callable[[Unit, Refusals], Unit]:
    def run(unit: Unit, refusals: Refusals) -> Unit:
        rules = PrecisionRules(unit.precision, len(unit.weights)) if to_linalg and unit.precision else None
        unit, refused = apply_rules(unit, to_linalg=to_linalg, rules=rules)
        refusals += refused
        return unit

    return run


def with_passes(*passes: str) -> Callable[[Unit, Refusals], Unit]:
    return lambda unit, _: unit.with_module(run_passes(unit.module, passes))


def _run_time_numbers(unit: Unit) -> list[Refusal]:
    """What is left to blame when each op lowers by itself: control flow, and numbers that are read from tensors."""
    ops = [op for op in nested_ops(main_function(unit.module)) if op.name in (*CONTROL_OPS, *_ON_NUMBERS)]
    return [Refusal(op_name(op), locations.describe(op.location), _ON_NUMBERS.get(op.name, "")) for op in ops]


def upstream(goal: str, passes: Sequence[str], keeps_custom: bool = False) -> Callable[[Unit, Refusals], Unit]:
    """Passes that can fail on an op, in which case the error lists all such ops."""

    def run(unit: Unit, refusals: Refusals) -> Unit:
        everything = list(torch_ops(unit.module))
        ops = [op for op in everything if not (keeps_custom and custom_ops.is_custom(op))]
        is_open = len(ops) < len(everything) or has_foreign_ops(unit)
        is_open |= goal == "TOSA" and "tensor.empty" in op_names(unit)  # a result with no elements
        if is_open and not refusals:  # no final check will find these
            refusals += failing_alone([op for op in ops if op.name == "torch.operator"], passes)
        try:
            if not refusals:
                return unit.with_module(
                    run_passes(unit.module, custom_ops.without_contract(passes) if is_open else passes)
                )
        except CompileError as error:
            refusals += failing_alone(ops, passes) or _run_time_numbers(unit)
            if not refusals:
                raise CompileError(f"lowering to {goal} failed: {error}") from None
        else:
            # The earlier refusals kept these from being decomposed.
            refusals += failing_alone([op for op in ops if REFUSAL not in op.attributes], [UPSTREAM_DECOMPOSE, *passes])
        raise refuse(refusals, goal)

    return run


def upstream_to_linalg(unit: Unit, refusals: Refusals) -> Unit:
    pipeline = _TO_LINALG
    if "func.call" in op_names(unit):  # of a provider's graph, which the pipeline's last pass would reject
        expanded = str(PassManager.parse(f"builtin.module({pipeline})"))
        pipeline = expanded.removeprefix("builtin.module(").removesuffix(f",{_VERIFY_LINALG})")
    return upstream("linalg", [pipeline])(unit, refusals)


def decompose(unit: Unit, refusals: Refusals) -> Unit:
    if refusals:
        return unit
    # The primitives have to survive: our lowering of them is the one that gets every dtype right.
    kept = [*INFERENCE, *sorted(ops_with_native_rules() | ops_with_overriding_rules()), "aten.sym_constrain_range"]
    decompose = f"torch-decompose-complex-ops{{legal-ops={','.join(kept)}}}"
    reduce = "" if "torch.operator" in op_names(unit) else "torch-reduce-op-variants,"  # which fails on any of those
    passes = [f"func.func({reduce}canonicalize,{decompose},canonicalize)"]
    try:
        return unit.with_module(run_passes(_with_constants_hidden(unit, ops_with_rules()).module, passes))
    except CompileError:
        return unit  # the step that has to remove the ops will name them


def hide_from_folders(unit: Unit, _: Refusals) -> Unit:
    return _with_constants_hidden(unit, None)


def _with_constants_hidden(unit: Unit, whole: set[str] | None) -> Unit:
    if not any(exposed_operands(unit.module, whole)):
        return unit
    return on_a_copy(lambda module: hide_constants(module, whole))(unit, Refusals())


def refuse_draws(to_linalg: bool) -> Callable[[Unit, Refusals], Unit]:
    """Those that would be left to upstream. It comes first, while they still have the names that the user knows."""

    def run(unit: Unit, refusals: Refusals) -> Unit:
        ruled = ops_with_rules() if to_linalg else ops_with_rules() - ops_with_native_rules()
        reason = f"{'these ' * to_linalg}random numbers are not supported; draw them outside and pass them in"
        unit = unit.with_module(ir.Module.parse(to_bytecode(unit.module)))  # the caller's module must get no marks
        for op in torch_ops(unit.module):
            if op_name(op) not in ruled and draws_random_numbers(op_name(op)):
                op.attributes[REFUSAL] = ir.UnitAttr.get()
                refusals.append(Refusal(op_name(op), locations.describe(op.location), reason))
        return unit

    return run


def has_control_flow(unit: Unit) -> bool:
    return not op_names(unit).isdisjoint(CONTROL_OPS)


def refuse_control_flow(unit: Unit, refusals: Refusals) -> Unit:
    """Upstream lowers no region to TOSA or StableHLO, and would blame an op inside it, or none."""
    unit = unit.with_module(run_passes(unit.module, ["func.func(canonicalize)"]))
    for op in (view.operation for view in main_function(unit.module).regions[0].blocks[0]):
        if op.name in CONTROL_OPS and REFUSAL not in op.attributes:
            op.attributes[REFUSAL] = ir.UnitAttr.get()
            reason = 'branches and loops can be exported to "torch" and "linalg-on-tensors" only'
            refusals.append(Refusal(op_name(op), locations.describe(op.location), reason))
    return unit


def refuse_unsigned(unit: Unit, refusals: Refusals) -> Unit:
    """Upstream's lowering to linalg treats many unsigned values as signed, and says nothing."""
    for op in torch_ops(unit.module):
        is_unsigned = any(",ui" in str(value.type) for value in [*op.operands, *op.results])
        if is_unsigned and not op.name.startswith(_PLUMBING) and REFUSAL not in op.attributes:
            op.attributes[REFUSAL] = ir.UnitAttr.get()
            refusals.append(Refusal(op_name(op), locations.describe(op.location), "not with unsigned integers"))
    return unit


def name_linalg_ops(unit: Unit, _: Refusals) -> Unit:
    return unit.with_module(with_named_ops(unit.module))


def on_a_copy(change: Callable[[ir.Module], None]) -> Callable[[Unit, Refusals], Unit]:
    def run(unit: Unit, _: Refusals) -> Unit:
        module = ir.Module.parse(to_bytecode(unit.module))
        change(module)
        return unit.with_module(module)

    return run


def _export_rule_set(unit: Unit, output_type: str, is_last: bool) -> ExportRules:
    types = {value.type for op in torch_ops(unit.module) for value in [*op.operands, *op.results]}
    has_f64 = any(str(type_).rstrip(">").endswith("f64") for type_ in types)
    return ExportRules(output_type, has_f64=has_f64, is_last=is_last)


def export_rules(output_type: str, *, is_last: bool) -> Callable[[Unit, Refusals], Unit]:
    def run(unit: Unit, refusals: Refusals) -> Unit:
        unit, refused = apply_rules(unit, to_linalg=False, rules=_export_rule_set(unit, output_type, is_last))
        refusals += refused
        return unit

    return run


def split_for_export(output_type: str) -> Callable[[Unit, Refusals], Unit]:
    return lambda unit, refusals: split_complex(unit, refusals, _export_rule_set(unit, output_type, False))


def integer_layers(consumer: Consumer, output_type: str | None = None) -> Step:
    """Under the rules of the export to `output_type`, or else under our own."""

    def run(unit: Unit, refusals: Refusals) -> Unit:
        rules = _export_rule_set(unit, output_type, False) if output_type else RuleSet(to_linalg=False)
        return with_integer_layers(unit, consumer, rules, refusals)

    return Step("integer-layers", run, has_bytes)


def split_alone(unit: Unit, refusals: Refusals) -> Unit:
    split = split_complex(unit, refusals)
    if refusals:
        raise refuse(refusals, "real arithmetic")
    return split


def has_named_linalg_ops(unit: Unit) -> bool:
    plain = ("linalg.generic", "linalg.yield", "linalg.index", "linalg.fill")
    return any(name.startswith("linalg.") and name not in plain for name in op_names(unit))
