"""Writes docs/onnx_ops.md from a report of `make sweep-onnx`: `python -m tools.sweep_onnx REPORT.json ...`."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import onnx

from confluir.conformance.results import Status, merged, read_report
from confluir.conformance.suites.onnx_nodes import case_name, node_tests
from confluir.frontends.onnx.registry import converters

TABLE = Path(__file__).parent.parent / "docs" / "onnx_ops.md"


def table(verdicts: dict[str, str]) -> str:
    by_op = defaultdict(list)
    for case in node_tests():
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            by_op[case.model.graph.node[0].op_type].append(verdicts[case_name(case)] == "pass")
    rows, missing = [], []
    for schema in sorted((s for s in onnx.defs.get_all_schemas() if s.domain == ""), key=lambda schema: schema.name):
        is_function = schema.has_function or schema.has_context_dependent_function
        passed = by_op[schema.name]
        if schema.name in converters() or (is_function and any(passed)):
            how = "direct" if schema.name in converters() else "by its function"
            rows.append(f"| {schema.name} | {how} | {f'{sum(passed)} of {len(passed)}' if passed else ''} |")
        else:
            missing.append(schema.name)
    contributed = sorted(name.rpartition(".")[2] for name in converters() if not onnx.defs.has(name))
    count, inexact = (list(verdicts.values()).count(verdict) for verdict in ("pass", "inexact"))
    return "\n".join(
        [
            "# ONNX ops\n",
            "[`make sweep-onnx`](conformance.md#our-results) gives this page. It runs the node tests of",
            f"onnx {onnx.__version__} with their own tolerances.\n",
            f"**{count:,} of {len(verdicts):,} pass ({count / len(verdicts):.1%}).**",
            f"{inexact} tests of the inverse `DFT` expect a rounding error of NumPy's where we give the exact 0.",
            "All others raise `UnsupportedError`; see [the limits](onnx.md#limits).\n",
            f"Not supported: {', '.join(missing)}, and the ops of `ai.onnx.ml` and the optimizers.\n",
            f"Of ONNX Runtime's own ops, these are supported for inference: {', '.join(contributed)}.\n",
            "| Op | Converted | Its own tests that pass |\n|---|---|--:|",
            *rows,
            "",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    results = merged([read_report(path) for path in parser.parse_args().reports]).results
    # A test that we only pass by its exact result is not counted.
    verdicts = {r.name: "inexact" if r.outcome.matched_exact else r.status for r in results if r.suite == "onnx"}
    if any(verdicts.get(case_name(test)) not in (Status.PASS, Status.UNSUPPORTED, "inexact") for test in node_tests()):
        sys.exit("the page needs a full run in which every test passes or is unsupported")
    TABLE.write_text(table(verdicts))


if __name__ == "__main__":
    main()
