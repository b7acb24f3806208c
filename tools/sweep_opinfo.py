"""Compare Confluir with eager on PyTorch's OpInfo samples: `python -m tools.sweep_opinfo [PATTERN ...]`.

Needs the `expecttest` package. Prints a line for each entry and then the totals; exits with 1 if any entry is wrong,
fails inside the compiler or crashes.
"""

import argparse
import collections
import contextlib
import enum
import fnmatch
import math
import multiprocessing
import sys
import warnings
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import confluir
from confluir.lowering.registry import ops_with_rules
from confluir.lowering.unsupported import op_name, torch_ops
from tests.helpers import assert_same

SECONDS_PER_ENTRY = 600
SPECIAL_VALUES = (math.nan, math.inf, -math.inf, -0.0, 0.0)
UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
# These may name any of several equal elements.
AMBIGUOUS_INDICES = ("topk", "kthvalue", "mode")
# The signs of their vectors are free, so the values are compared, and the products in which the signs cancel.
EIGENVECTORS, SINGULAR_VECTORS = ("linalg.eigh",), ("svd", "linalg.svd")
SINGLE_PRECISION = {"rtol": 1e-3, "atol": 1e-4}


def unique_parts(name, results):
    if name in EIGENVECTORS:
        values, vectors = results
        return [values, (vectors * values.unsqueeze(-2)) @ vectors.mH, vectors.mH @ vectors]
    if name in SINGULAR_VECTORS:
        left, values, right = results
        right, count = right.mH if name == "svd" else right, values.shape[-1]
        product = (left[..., :count] * values.unsqueeze(-2)) @ right[..., :count, :]
        return [values, product, left.mH @ left, right @ right.mH]
    return results


def assert_close(actual, expected):
    """Single precision by a fixed tolerance for each element, and the rest as the tests compare it."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, torch.Tensor) and wanted.dtype.to_real() is torch.float32:
            torch.testing.assert_close(got, wanted, equal_nan=True, **SINGLE_PRECISION)
        else:
            assert_same(got, wanted)


class Verdict(enum.IntEnum):
    """An entry gets the worst verdict of its samples."""

    PASS = enum.auto()
    UNSUPPORTED = enum.auto()
    CANNOT_EXPORT = enum.auto()
    INTERNAL_ERROR = enum.auto()
    CRASH = enum.auto()
    WRONG = enum.auto()


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


class Case:
    """One sample, as a function of its tensors."""

    def __init__(self, entry, sample):
        self.entry = entry
        self._leaves, self._structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf.detach() for leaf in self._leaves if isinstance(leaf, torch.Tensor)]

    def __str__(self):
        def describe(x):
            return f"{x.dtype}{list(x.shape)}".removeprefix("torch.")

        return str(tree_map_only(torch.Tensor, describe, tree_unflatten(self._leaves, self._structure)))

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        first, args, kwargs = tree_unflatten(leaves, self._structure)
        results = tree_flatten(self.entry.op(first, *args, **kwargs))[0]
        if self.entry.name in UNINITIALIZED:
            return [torch.zeros_like(result) for result in results]
        return results[:1] if self.entry.name in AMBIGUOUS_INDICES else results

    def arguments(self):
        return [x.clone(memory_format=torch.contiguous_format) for x in self.tensors]

    def runs_eagerly(self):
        try:
            self(self.arguments())
        except Exception:
            return False
        return True

    def plant_special_values(self):
        self.tensors = self.arguments()
        for x in self.tensors[:2]:
            if x.is_floating_point():
                for position, value in zip(torch.randperm(x.numel()), SPECIAL_VALUES, strict=False):
                    x.view(-1)[position] = value

    def compare(self, actual):
        """None if `actual` is right."""
        # As tensors, so that one NaN equals another.
        actual, expected = tree_map_only(float, torch.DoubleTensor().new_tensor, (actual, self(self.arguments())))
        actual, expected = unique_parts(self.entry.name, actual), unique_parts(self.entry.name, expected)
        try:
            assert_close(actual, expected)
        except AssertionError as error:
            if not self._matches_exact_result(actual, expected):
                return Outcome(Verdict.WRONG, f"{self}: {error}")
        return None

    def _matches_exact_result(self, actual, expected):
        """Eager rounds too, most of all in half precision, and being nearer the truth is no fault."""
        try:
            exact = self([in_double_precision(x) for x in self.arguments()])
            exact = unique_parts(self.entry.name, exact)
            assert_close(actual, [x.to(like.dtype) for x, like in zip(exact, expected, strict=True)])
        except Exception:
            return False
        return True


def in_double_precision(x):
    return x.cdouble() if x.is_complex() else x.double() if x.is_floating_point() else x


def name_of(entry):
    return ".".join(filter(None, [entry.name, entry.variant_test_name]))


def cases_of(entry, dtype, options):
    if dtype not in entry.supported_dtypes("cpu"):
        return []
    cases = [Case(entry, sample) for sample in entry.sample_inputs("cpu", dtype)]
    cases = [case for case in cases if all(x.layout is torch.strided for x in case.tensors)]
    generator = torch.Generator().manual_seed(options.seed + dtype.itemsize)
    chosen = [cases[number] for number in torch.randperm(len(cases), generator=generator)[: options.samples]]
    if options.special:
        for case in chosen:
            case.plant_special_values()
    return [case for case in chosen if case.runs_eagerly()]


def run_together(cases, dynamic):
    """An outcome for each case, from one compile."""

    def function(arguments):
        return [case(tensors) for case, tensors in zip(cases, arguments, strict=True)]

    def every_size(x):
        # Without a minimum, capture would spend its time trying each combination of sizes 0 and 1.
        return {dim: torch.export.Dim.AUTO(min=2) for dim, size in enumerate(x.shape) if size > 1}

    arguments = [case.arguments() for case in cases]
    shapes = (tree_map_only(torch.Tensor, every_size, arguments),) if dynamic else None
    program = confluir.capture(function, (arguments,), dynamic_shapes=shapes)
    results = confluir.compile(program, threads=1)(arguments)
    names = {op_name(op) for op in torch_ops(program._captured.unit.module)} - ops_with_rules()
    unruled = " ".join(sorted(name for name in names if name.startswith(("aten.", "prims."))))
    passed = Outcome(Verdict.PASS, f"lowered by upstream: {unruled}" if unruled else "")
    return [case.compare(actual) or passed for case, actual in zip(cases, results, strict=True)]


def failure(error):
    if isinstance(error, confluir.UnsupportedError):
        is_torchs = type(error.__cause__).__module__.startswith("torch.")
        return Outcome(Verdict.CANNOT_EXPORT if is_torchs else Verdict.UNSUPPORTED, str(error))
    is_torchs = isinstance(error, confluir.CompileError) and str(error).startswith(("torch", "tracing"))
    return Outcome(Verdict.CANNOT_EXPORT if is_torchs else Verdict.INTERNAL_ERROR, repr(error))


def check(cases, dynamic):
    """The worst outcome. After an internal error, halves the cases to find one that causes it."""
    try:
        return max(run_together(cases, dynamic))
    except Exception as error:
        outcome = failure(error)
    if outcome.verdict is not Verdict.INTERNAL_ERROR:
        return outcome
    if len(cases) == 1:
        return outcome._replace(detail=f"{cases[0]}: {outcome.detail}")
    halves = (check(half, dynamic) for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]))
    return next((narrowed for narrowed in halves if narrowed.verdict >= Verdict.INTERNAL_ERROR), outcome)


def check_entry(entry, options):
    """An outcome for each dtype that has samples. Compiling costs more than tracing, so first try all at once."""
    groups = {dtype: cases for dtype in options.dtype if (cases := cases_of(entry, getattr(torch, dtype), options))}
    if options.alone:
        return {dtype: max(check([case], options.dynamic) for case in cases) for dtype, cases in groups.items()}
    if len(groups) > 1:
        with contextlib.suppress(Exception):
            found = iter(run_together([case for cases in groups.values() for case in cases], options.dynamic))
            return {dtype: max(next(found) for _ in cases) for dtype, cases in groups.items()}
    return {dtype: check(cases, options.dynamic) for dtype, cases in groups.items()}


def serve(entries, options, connection):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for entry in entries:
        connection.send(check_entry(entry, options))


def outcomes(entries, options):
    """Runs the entries in a child process, and starts another after a crash or a hang."""
    remaining = collections.deque(entries)
    while remaining:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=serve, args=(list(remaining), options, sender))
        child.start()
        sender.close()
        try:
            while remaining:
                if not receiver.poll(SECONDS_PER_ENTRY):
                    yield remaining.popleft(), dict.fromkeys(options.dtype, Outcome(Verdict.CRASH, "timed out"))
                    break
                outcome = receiver.recv()
                yield remaining.popleft(), outcome
        except EOFError:
            child.join()
            yield remaining.popleft(), dict.fromkeys(options.dtype, Outcome(Verdict.CRASH, f"status {child.exitcode}"))
        finally:
            child.kill()
            child.join()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of entries, such as 'nn.functional.*'")
    parser.add_argument("--dtype", action="append", help="may be repeated; float32 if none is given")
    parser.add_argument("--samples", type=int, default=6, help="at most this many for each entry and dtype")
    parser.add_argument("--seed", type=int, default=0, help="chooses among the samples")
    parser.add_argument("--dynamic", action="store_true", help="leave every size dynamic that torch.export can")
    parser.add_argument("--special", action="store_true", help="plant NaN, infinities and zeros in the inputs")
    parser.add_argument("--alone", action="store_true", help="so that an unsupported sample hides no other; slow")
    options = parser.parse_args()
    options.dtype = options.dtype or ["float32"]
    return options


def main():
    options = parse_options()
    entries = [entry for entry in op_db if any(fnmatch.fnmatchcase(name_of(entry), p) for p in options.patterns)]
    totals = {dtype: collections.Counter() for dtype in options.dtype}
    for entry, by_dtype in outcomes(entries, options):
        for dtype, (verdict, detail) in by_dtype.items():
            totals[dtype][verdict] += 1
            print(f"{verdict.name:15}{name_of(entry):50}{dtype:11}{' '.join(detail.split())[:600]}", flush=True)
    for dtype, counts in totals.items():
        print(f"{dtype}:", ", ".join(f"{counts[v]} {v.name.lower().replace('_', ' ')}" for v in Verdict))
    return int(any(verdict >= Verdict.INTERNAL_ERROR for counts in totals.values() for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
