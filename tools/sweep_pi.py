"""Run the samples of PyTorch's OpInfo database through pi's functions of the same names, and compare.

The values are computed at once, without compiling. A refusal is counted; a wrong result, or an error on a sample that
PyTorch accepts, is listed, and makes the exit status 1.
"""

import argparse
import collections
import itertools
import re
import sys
import warnings
from operator import attrgetter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map

import confluir
from confluir import pi
from tests.helpers import assert_same
from tests.pi.twins import plain

DTYPES = [torch.float32, torch.int64, torch.bool]
RANDOM = "empty|rand|dropout|bernoulli|multinomial|normal$|exponential|uniform|rrelu|multi_head"
ORDER_OF_TIES_IS_OPEN = "^(topk|kthvalue|sort|argsort)$"
ARGUMENTS_DIFFER = "^(where|einsum|as_strided)$|functional.embedding|_backward"  # OpInfo's, from the function's
LEFT_OUT = re.compile(f"{RANDOM}|{ORDER_OF_TIES_IS_OPEN}|{ARGUMENTS_DIFFER}")


def to_pi(value):
    if isinstance(value, torch.Tensor):
        return pi.tensor(value.detach().numpy())
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return getattr(pi, str(value).removeprefix("torch."))
    return str(value) if isinstance(value, torch.device) else value


def outcome(info, function, sample):
    try:
        args, kwargs = tree_map(to_pi, ((sample.input, *sample.args), sample.kwargs))
        expected = plain(info.op(sample.input, *sample.args, **sample.kwargs))
    except Exception:
        return "skipped", ""
    try:
        assert_same(plain(function(*args, **kwargs)), expected)
    except confluir.UnsupportedError:
        return "refused", ""
    except Exception as error:
        return "wrong" if isinstance(error, AssertionError) else "error", f"{sample.summary()}\n    {error}"
    return "passed", ""


def counterpart(name):
    for owner in (pi, pi.Tensor):
        try:
            found = attrgetter(name)(owner)
        except AttributeError:
            continue
        if callable(found):
            return found
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.sweep_pi", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the ops whose names match")
    parser.add_argument("--samples", type=int, default=40, help="the most for each op and dtype (default: 40)")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for info in op_db:
        function = counterpart(info.name)
        if function is None or LEFT_OUT.search(info.name) or not re.search(options.k, info.name):
            continue
        failures = {}
        for dtype in (dtype for dtype in DTYPES if dtype in info.supported_dtypes("cpu")):
            torch.manual_seed(0)
            for sample in itertools.islice(info.sample_inputs("cpu", dtype), options.samples):
                kind, detail = outcome(info, function, sample)
                counts[kind] += 1
                if detail:
                    failures.setdefault(kind, detail)
        for kind, detail in failures.items():
            print(f"{kind}: {info.name} {detail}")
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int(counts["wrong"] + counts["error"] > 0)


if __name__ == "__main__":
    sys.exit(main())
