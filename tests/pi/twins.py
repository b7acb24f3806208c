"""Runs the same source text under torch and under pi, both at once and compiled, and compares the values."""

import ast
import math
from dataclasses import dataclass

import numpy as np
import torch

import confluir
from confluir import pi
from tests.helpers import assert_same

_source = np.random.default_rng(0)


def _floats(*shape):
    return _source.standard_normal(shape, np.float32)


INPUTS = {
    "x": _floats(3, 4),
    "y": _floats(3, 4),
    "w": _floats(4, 5),
    "v": _floats(4),
    "t": _floats(2, 3, 4),
    "seq": _floats(2, 5, 8),
    "memory": _floats(2, 3, 8),
    "line": _floats(2, 4, 9),
    "img": _floats(2, 4, 7, 6),
    "vol": _floats(2, 4, 5, 4, 6),
    "p": _source.uniform(0.05, 0.95, (3, 4)).astype(np.float32),
    "i": _source.integers(-6, 7, (3, 4)),
    "ids": np.array([[1, 0, 3], [2, 2, 0]]),
    "labels": np.array([2, 0, 3]),
    "m": _floats(3, 4) > 0,
    "u": _source.integers(0, 256, (3, 4), np.uint8),
    "h": _floats(3, 4).astype(np.float16),
    "odd": np.array([[np.nan, np.inf, -np.inf, 0], [-0.0, 1, -1, 100], [-100, 0.5, 2.5, -2.5]], np.float32),
    "padding": np.array([[False] * 5, [False, False, False, True, True]]),
}


@dataclass(frozen=True)
class Case:
    """`code` is statements that end in an expression. It calls the module that `layer` makes as `layer`."""

    code: str
    layer: str | None = None

    def __str__(self):
        return f"{self.layer}: {self.code}" if self.layer else self.code

    @property
    def inputs(self):
        return sorted({node.id for node in ast.walk(ast.parse(self.code)) if isinstance(node, ast.Name)} & set(INPUTS))

    def run(self, library, layer, inputs):
        *statements, last = ast.parse(self.code).body
        names = {**_names(library), "layer": layer, **{name: inputs[name].clone() for name in self.inputs}}
        exec(compile(ast.Module(statements, []), self.code, "exec"), names)
        return eval(compile(ast.Expression(last.value), self.code, "eval"), names)

    def layers(self):
        """Under torch and under pi, with the same random weights."""
        if self.layer is None:
            return None, None
        theirs, ours = (eval(self.layer, _names(library)) for library in (torch, pi))
        if ".train()" not in self.layer:
            theirs.eval(), ours.eval()
        torch.manual_seed(0)
        for name, tensor in theirs.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(torch.rand_like(tensor) + 0.5 if "running_var" in name else torch.randn_like(tensor) / 2)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        ours.load_state_dict(theirs.state_dict())
        return theirs, ours

    def expected(self, layer, arrays):
        # With gradients off, torch's transformer layers take a short cut that zeroes padded positions.
        return plain(self.run(torch, layer, {name: torch.from_numpy(array) for name, array in arrays.items()}))


def cases(text):
    """One on each line: `code`, or `layer @ arguments`, or `layer @@ code`."""
    found = []
    for line in filter(None, map(str.strip, text.splitlines())):
        layer, marker, rest = (
            line.partition(" @@ ") if " @@ " in line else line.partition(" @ " * line.startswith("nn.") or "\n")
        )
        found.append(Case(f"layer({rest})" if marker == " @ " else rest, layer) if marker else Case(line))
    return found


def _names(library):
    return {"torch": library, "nn": library.nn, "F": library.nn.functional, "math": math, "np": np}


def plain(value):
    """Nested lists of torch tensors, whichever library made them."""
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, pi.Tensor | np.ndarray):
        array = np.array(value)
        is_bfloat16 = array.dtype.name == "bfloat16"
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
    return value.detach() if isinstance(value, torch.Tensor) else value


def assert_same_at_once(case):
    theirs, ours = case.layers()
    actual = case.run(pi, ours, {name: pi.from_numpy(array) for name, array in INPUTS.items()})
    assert_same(plain(actual), case.expected(theirs, INPUTS))


def assert_same_compiled(group, dynamic_shapes=None, also=(), **options):
    """All of `group` as one program, on the usual inputs and then with each dict in `also` in place of some."""
    layers = [case.layers() for case in group]
    usual = {name: INPUTS[name] for case in group for name in case.inputs}

    def program(**inputs):
        return [case.run(pi, ours, inputs) for case, (_, ours) in zip(group, layers, strict=True)]

    shapes = dynamic_shapes and {name: dims for name, dims in dynamic_shapes.items() if name in usual}
    executable = confluir.compile(program, kwargs=usual, frontend="pi", dynamic_shapes=shapes, **options)
    failures = []
    for others in [{}, *also]:
        arrays = {name: others.get(name, array) for name, array in usual.items()}
        for case, (theirs, _), actual in zip(group, layers, executable(**arrays), strict=True):
            try:
                assert_same(plain(actual), case.expected(theirs, arrays))
            except AssertionError as error:
                failures.append(f"{case}\n{error}")
    assert not failures, "\n\n".join(failures)
    return executable


def groups(all_cases, size=30):
    return [all_cases[start : start + size] for start in range(0, len(all_cases), size)]
