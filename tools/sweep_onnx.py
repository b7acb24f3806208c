"""Runs ONNX's backend node tests, and can write the table of ops in the docs from the outcome.

python -m tools.sweep_onnx [-k PATTERN] [-j JOBS] [-v] [--write-table]
"""

import argparse
import multiprocessing
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from confluir import UnsupportedError
from confluir.frontends.onnx.registry import converters
from confluir.onnx import backend

TABLE = Path(__file__).parent.parent / "docs" / "onnx_ops.md"
_SECONDS_PER_CASE = 300


def _inverse_transform(x: np.ndarray, *_: Any) -> list[np.ndarray]:
    exact = np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=1)
    return [np.stack([exact.real, exact.imag], -1).astype(x.dtype)]


# These expect the rounding error of NumPy's FFT in f32, 1.9e-7, where the result is 0, and tolerate only 1e-7.
# They are compared with the result in f64, and are not counted as passing.
INEXACT = dict.fromkeys(("test_dft_inverse", "test_dft_inverse_opset19"), _inverse_transform)


@cache
def node_tests() -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def run_case(case: Any) -> None:
    """With the comparison and the tolerances of ONNX's own runner."""
    prepared = backend.prepare(case.model)
    for pair in case.data_sets:
        inputs, expected = (
            [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in xs] for xs in pair
        )
        if case.name in INEXACT:
            expected = INEXACT[case.name](*inputs)
        for wanted, actual in zip(expected, prepared.run(inputs), strict=True):
            # The runner cannot compare a sequence that holds a tensor of rank 0.
            pair = (wanted, actual) if isinstance(wanted, list) and isinstance(actual, list) else ([wanted], [actual])
            Runner.assert_similar_outputs(*pair, case.rtol, case.atol)


def _work(cases: Sequence[Any], pipe: Any) -> None:
    for case in cases:
        try:
            run_case(case)
            pipe.send(("inexact" if case.name in INEXACT else "pass", "ours is the exact result; the test's is not"))
        except UnsupportedError as error:
            pipe.send(("unsupported", str(error)))
        except Exception as error:
            pipe.send(("wrong" if isinstance(error, AssertionError) else "error", f"{type(error).__name__}: {error}"))


def outcomes(cases: Sequence[Any]) -> Iterator[tuple[str, str]]:
    """In a child process, so that a crash or a hang costs one case."""
    done, context = 0, multiprocessing.get_context("fork")
    while done < len(cases):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(cases[done:], sender))
        child.start()
        sender.close()
        is_alive = True
        while is_alive and done < len(cases):
            try:
                outcome = receiver.recv() if receiver.poll(_SECONDS_PER_CASE) else ("crash", "it hangs")
            except EOFError:
                outcome = "crash", "the process died"
            done, is_alive = done + 1, outcome[0] != "crash"
            yield outcome
        child.kill()
        child.join()


def table(verdicts: dict[str, str]) -> str:
    by_op = defaultdict(list)
    for case in node_tests():
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            by_op[case.model.graph.node[0].op_type].append(verdicts[case.name] == "pass")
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
    count = list(verdicts.values()).count("pass")
    return "\n".join(
        [
            "# ONNX ops\n",
            "`make sweep-onnx ARGS=--write-table` writes this page. It runs the node tests of",
            f"onnx {onnx.__version__} through `confluir.onnx.backend`, with their own tolerances.\n",
            f"**{count:,} of {len(verdicts):,} pass ({count / len(verdicts):.1%}).**",
            f"{len(INEXACT)} tests of the inverse `DFT` expect a rounding error of NumPy's where we give the exact 0.",
            "All others raise `UnsupportedError`; see [the limits](onnx.md#limits).\n",
            f"Not supported: {', '.join(missing)}, and the ops of `ai.onnx.ml` and the optimizers.\n",
            f"Of ONNX Runtime's own ops, these are supported for inference: {', '.join(contributed)}.\n",
            "| Op | Converted | Its own tests that pass |\n|---|---|--:|",
            *rows,
            "",
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-k", default="", help="only tests whose name matches this regular expression")
    parser.add_argument("-j", type=int, default=1, help="how many tests to run at once")
    parser.add_argument("-v", action="store_true", help="also list the unsupported tests")
    parser.add_argument("--write-table", action="store_true", help="after a full run without failures")
    options = parser.parse_args()
    cases, verdicts = [case for case in node_tests() if re.search(options.k, case.name)], {}
    # Each child runs ahead of us for as long as its pipe has room.
    shares = [outcomes(cases[start :: options.j]) for start in range(options.j)]
    for case, share in zip(cases, cycle(shares)):
        verdict, message = next(share)
        verdicts[case.name] = verdict
        if verdict != "pass" and (options.v or verdict != "unsupported"):
            print(f"{verdict} {case.name}: {' '.join(message.split())[:300]}", flush=True)
    for share in shares:
        next(share, None)  # ends its child
    counts = Counter(verdicts.values())
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()), f"of {len(cases)}")
    has_failed = bool(counts.keys() - {"pass", "unsupported", "inexact"})
    if options.write_table and not has_failed and not options.k:
        TABLE.write_text(table(verdicts))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
