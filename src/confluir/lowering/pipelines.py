"""The steps from a frontend's module to each output type."""

from collections.abc import Sequence

from confluir import progress
from confluir.errors import InputError, UnsupportedError
from confluir.ir.context import main_function, verify
from confluir.ir.dumps import dump
from confluir.lowering import custom_ops
from confluir.lowering.complex.splitting import has_complex, split_complex
from confluir.lowering.foreign import drop_broadcast_branches, expand_softmax, prepare_stablehlo
from confluir.lowering.integer_layers.finding import Consumer
from confluir.lowering.own_kernels import for_own_kernels
from confluir.lowering.steps import (
    UPSTREAM_DECOMPOSE,
    Refusals,
    Step,
    decompose,
    export_rules,
    has_control_flow,
    has_draws,
    has_foreign_ops,
    has_named_linalg_ops,
    has_ops_without_rule,
    has_torch_ops,
    hide_from_folders,
    integer_layers,
    name_linalg_ops,
    on_a_copy,
    op_names,
    our_rules,
    refuse_control_flow,
    refuse_draws,
    refuse_unsigned,
    split_alone,
    split_for_export,
    upstream,
    upstream_to_linalg,
    with_passes,
)
from confluir.lowering.unit import Unit
from confluir.lowering.unsupported import Refusal, torch_ops


def _to_upstream(output_type: str, goal: str, *passes: str) -> list[Step]:
    return [
        # For TOSA, upstream would draw random numbers once, as constants.
        *[Step("refuse-draws", refuse_draws(to_linalg=False), has_draws)] * (output_type == "tosa"),
        Step("split-complex", split_for_export(output_type), has_complex),
        Step("aten-rules", export_rules(output_type, is_last=False), has_ops_without_rule),
        Step("upstream-decompositions", decompose, has_ops_without_rule),
        *[integer_layers(Consumer(is_affine=output_type == "tosa"), output_type)] * (output_type != "torch"),
        Step("export-rules", export_rules(output_type, is_last=True), has_torch_ops),
        Step("hide-constants", hide_from_folders),
        *[Step("refuse-control-flow", refuse_control_flow, has_control_flow)] * (output_type != "torch"),
        *[_custom_ops_to_calls(output_type)] * (output_type != "torch"),
        *[Step("disguise-foreign-ops", on_a_copy(custom_ops.disguise), has_foreign_ops)] * (output_type == "stablehlo"),
        Step(f"upstream-to-{output_type}", upstream(goal, [UPSTREAM_DECOMPOSE, *passes], keeps_custom=True)),
        Step("unmask-foreign-ops", on_a_copy(custom_ops.unmask), lambda u: "stablehlo.custom_call" in op_names(u)),
    ]


def _custom_ops_to_calls(output_type: str) -> Step:
    return Step(
        "custom-ops-to-calls",
        on_a_copy(lambda module: custom_ops.to_calls(module, has_unsigned=output_type == "stablehlo")),
        lambda unit: any(map(custom_ops.is_custom, torch_ops(unit.module))),
    )


_NORMALIZE = [
    Step("aten-rules", our_rules(to_linalg=False), has_ops_without_rule),
    Step("upstream-decompositions", decompose, has_ops_without_rule),
]
_TO_PRIMITIVES = [
    Step("refuse-draws", refuse_draws(to_linalg=True), has_ops_without_rule),
    Step("split-complex", split_complex, has_complex),
    *_NORMALIZE,
]
_LINALG_RULES = Step("linalg-rules", our_rules(to_linalg=True), has_torch_ops)
_REST_TO_LINALG = [
    Step("refuse-unsigned", refuse_unsigned, has_torch_ops),
    Step("upstream-to-linalg", upstream_to_linalg, has_torch_ops),
]
BEFORE_OFFLOAD = [Step("split-complex", split_alone, has_complex)]

PIPELINES: dict[str, list[Step]] = {
    "raw": [],
    "torch": _to_upstream("torch", "the torch backend contract", "torch-verify-backend-contract-no-decompositions"),
    "linalg-on-tensors": [
        *_TO_PRIMITIVES,
        integer_layers(Consumer()),
        _LINALG_RULES,
        _custom_ops_to_calls("linalg-on-tensors"),
        *_REST_TO_LINALG,
        # A function that only returns its arguments has no op for the steps above to notice.
        Step("convert-types", our_rules(to_linalg=True), lambda unit: "!torch" in str(main_function(unit.module).type)),
        Step("simplify", with_passes("func.func(canonicalize,cse)")),
        Step("name-linalg-ops", name_linalg_ops),
    ],
    "tosa": _to_upstream("tosa", "TOSA", "torch-backend-to-tosa-backend-pipeline"),
    "stablehlo": _to_upstream("stablehlo", "StableHLO", "torch-backend-to-stablehlo-backend-pipeline"),
}

_TO_LINALG_FROM = {
    "torch": [*_TO_PRIMITIVES, _LINALG_RULES, *_REST_TO_LINALG],
    "linalg-on-tensors": [
        Step("expand-softmax", on_a_copy(expand_softmax), lambda unit: "linalg.softmax" in op_names(unit)),
        Step("elementwise-to-linalg", with_passes("func.func(convert-elementwise-to-linalg)")),
    ],
    "tosa": [
        Step(
            "tosa-to-linalg",
            with_passes(
                "func.func(tosa-optional-decompositions,tosa-make-broadcastable,tosa-to-scf)",
                "func.func(tosa-to-linalg-named,tosa-to-linalg,tosa-to-arith{include-apply-rescale=true},tosa-to-tensor,cse)",
            ),
        ),
        Step("drop-broadcast-branches", on_a_copy(drop_broadcast_branches)),
    ],
    "stablehlo": [
        Step("drop-shape-constraints", with_passes("func.func(remove-shape-constraints,canonicalize)")),
        Step("prepare-stablehlo", on_a_copy(prepare_stablehlo)),
        Step(
            "stablehlo-to-linalg",
            with_passes(
                "stablehlo-legalize-to-linalg",
                "func.func(shape-to-shape-lowering)",
                "convert-shape-to-std,stablehlo-convert-to-signless,canonicalize,reconcile-unrealized-casts,cse",
                "func.func(convert-elementwise-to-linalg)",
            ),
        ),
    ],
}


def pipeline_to_codegen(dialect: str, *, plain_loops: bool = False) -> list[Step]:
    """Ends with linalg.generic for every linalg op, so that the code generator need read only maps and iterators.

    Fourier transforms and eliminations are left whole for their kernels, except for `plain_loops`.
    """
    steps = _TO_LINALG_FROM[dialect]
    if not plain_loops:
        steps = [Step(step.name, for_own_kernels()(step.run), step.needed) for step in steps]
    generalize = with_passes("func.func(linalg-morph-ops{named-to-generic category-to-generic})")
    return [*steps, Step("generalize", generalize, has_named_linalg_ops)]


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
    refusals = Refusals(refused_earlier)
    for step in steps:
        if step.needed(unit):
            progress.stage(f"lowering ({step.name})")
            before, unit = unit, step.run(unit, refusals)
            if unit is not before:
                verify(unit.module, step.name)
                dump(step.name, unit.module)
    return unit
