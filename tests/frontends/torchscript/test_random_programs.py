"""Random programs that mix views, updates in place, lists, branches and loops. RANDOM_SCRIPTS sets how many."""

import os
import random

import pytest
import torch

import confluir
from tests.helpers import assert_same

TENSORS = ("a", "b", "c", "x", "items[0]", "items[1]")


def expression(rng):
    p, q = rng.choice(TENSORS), rng.choice(TENSORS)
    fresh = [f"{p} + {q}", f"{p}.clone()", f"{p}.t() * 2", f"{q} - n", f"{p}.flip(0)", f"{p} - {q}[n % 2]"]
    return rng.choice(fresh * 3 + [p, f"{p}.t()", f"{p}.contiguous()"])


def statements(rng, depth):
    for _ in range(rng.randint(1, 3) if depth else 5):
        p, q = rng.choice(TENSORS), rng.choice(TENSORS)
        test, counter = rng.choice([f"bool({p}[0, 1] > {q}[1, 0])", "n % 2 == 0"]), f"i{depth}"
        choice = rng.randrange(9 if depth < 2 else 6)
        if choice < 2:
            yield f"{p} = {expression(rng)}"
        elif choice < 5:
            yield rng.choice(
                [f"{p}.add_({q} * 2)", f"{p}[0] = {q}[1] + 1", f"{p}.t()[1].neg_()", f"{p}[n % 2, 0] -= 3"]
            )
        elif choice == 5:
            yield f"n += int({p}[0, 0]) % 3"
        elif choice < 8:
            for header in (f"if {test}:", "else:"):
                yield header
                yield from ("    " + line for line in statements(rng, depth + 1))
        else:
            yield f"for {counter} in range(n % 3):"
            yield from ("    " + line for line in statements(rng, depth + 1))
            yield from rng.choice([[], [f"    if {test}:", "        break"]])


def program(seed):
    start = ["a, b, c, n = x + 1, x * 2, -x, int(x[0, 0])", "items = [x - 2, x.abs()]"]
    end = f"return {', '.join(f'{name} * 1' for name in TENSORS)}, n"
    return "\n    ".join(["def f(x):", *start, *statements(random.Random(seed), 0), end]) + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_SCRIPTS", 12))))
def test_a_program_is_right_or_refused_for_its_aliases(seed):
    source, scope = program(seed), {}
    exec(source, scope)
    try:
        executable = confluir.compile(torch.jit.CompilationUnit(source).f, (torch.ones(2, 2, dtype=torch.int64),))
    except confluir.UnsupportedError as error:
        assert "changed in place under another name" in str(error), source
        pytest.skip("refused")
    for _ in range(40):
        ours = torch.randint(-9, 9, (2, 2))
        theirs = ours.clone()
        assert_same((executable(ours), ours), (scope["f"](theirs), theirs))
