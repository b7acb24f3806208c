"""Writes docs/ops.md from reports of `confluir conform`: `python -m tools.write_op_table REPORT.json ...`."""

import argparse
from collections import defaultdict
from pathlib import Path

from confluir.conformance.reports.summary import pass_rate, totals
from confluir.conformance.results import Status, merged, read_report

TABLE = Path(__file__).parent.parent / "docs" / "ops.md"
_MARKS = {Status.PASS: "yes", Status.UNSUPPORTED: "no", Status.SKIPPED: "n/a"}


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def table(report):
    results = [result for result in report.results if result.suite == "opinfo"]
    counts = totals(results)
    dtypes = sorted({result.dtype for result in results}, key=lambda dtype: (dtype != "float32", dtype))
    marks = defaultdict(dict)
    for result in results:
        marks[result.name][result.dtype] = _MARKS.get(result.status, f"**{result.status}**")

    def rates(dtype):
        own = counts[f"opinfo {dtype}"]
        listed = [own[status] for status in _MARKS]
        return row(dtype, own.total(), *listed, own.total() - sum(listed), pass_rate(own))

    return "\n".join(
        [
            "# PyTorch ops\n",
            f"The entries of torch {report.environment['torch']}'s OpInfo database, compiled and compared with eager.",
            "[The conformance suite](conformance.md#our-results) says how, and how to write this page again.\n",
            row("dtype", "Entries run", "yes", "no", "n/a", "Faults", "yes, of all but n/a"),
            "|---|--:|--:|--:|--:|--:|--:|",
            *map(rates, dtypes),
            "",
            "**yes**: every sample tried is right. **no**: at least one raises `UnsupportedError`, and none is wrong.",
            "**n/a**: `torch.export` cannot capture a sample, or none has dense tensors. A fault is anything else.",
            "In float64, eager is the less exact on [some special functions](numerics.md), which count as faults.",
            "An empty cell was not run, or PyTorch lacks that dtype for the op.\n",
            row("Op", *dtypes),
            "|---" * (1 + len(dtypes)) + "|",
            *(row(f"`{name}`", *(marks[name].get(dtype, "") for dtype in dtypes)) for name in sorted(marks)),
            "",
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    TABLE.write_text(table(merged([read_report(path) for path in parser.parse_args().reports])))


if __name__ == "__main__":
    main()
