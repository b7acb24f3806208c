import numpy as np
import pytest

import confluir
from confluir import pi
from confluir.pi import nn
from tests.pi.twins import INPUTS

X = INPUTS["x"]


class Controlled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        row = x[0]

        def shrink(steps, y):
            y = y.clone()
            y[0] /= pi.tensor([1.0]).mul_(2)
            return steps + 1, pi.cond(y.sum() > 0, lambda: y / 2, lambda: y / 3)

        chosen = pi.cond(x.sum() > 0, lambda a: {"y": self.layer(a) + row}, lambda a: {"y": a.sin()}, (x,))
        steps, small = pi.while_loop(lambda _, y: y.abs().max() > 0.1, shrink, (pi.tensor(0), x))
        by_size = pi.cond(x.size(0) > 2, lambda: x.sum(0), lambda: -row)
        (total,) = pi.while_loop(lambda n: n < x.size(0), lambda n: n + 2, [0])
        return chosen["y"], steps, small, by_size, self.layer(row), total


def test_compiled_branches_and_loops_do_what_python_does():
    model = Controlled()
    executable = confluir.compile(model, (X,), dynamic_shapes={"x": {0: "rows"}})
    for x in (X, -X, X[:1] * 50, X / 100):
        for actual, expected in zip(executable(x), model(pi.from_numpy(x)), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def _leaking(x):
    kept = []
    pi.cond(x.sum() > 0, lambda: kept.append(x + 1), lambda: None)
    return kept[0] + 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "pi.cond or pi.while_loop"),
        (lambda x: x if x.sum().item() > 0 else -x, "pi.cond or pi.while_loop"),
        (lambda x: [x for _ in range(x.long().max())], "pi.cond or pi.while_loop"),
        (lambda x: x.tolist(), "tolist needs a tensor's value"),
        (lambda x: len(x[x > 0]), "depends on data"),
        (lambda x: pi.cond(x > 0, lambda: x, lambda: x), "one element"),
        (lambda x: pi.cond(x.sum() > 0, lambda: x, lambda: (x, x)), "same structure"),
        (lambda x: pi.cond(x.sum() > 0, lambda: x + 1, x.double), "float32.*float64"),
        (lambda x: pi.cond(x.sum() > 0, x.relu_, lambda: x), "cannot update a tensor from outside"),
        (lambda x: pi.while_loop(lambda y: y.sum() > 0, lambda y: y[1:], (x,)), "carries"),
        (_leaking, "has ended"),
    ],
)
def test_mistakes_explain_themselves(source, message):
    with pytest.raises(confluir.Error, match=rf"{message}.*test_control.py:\d+"):
        confluir.capture(source, (X,), frontend="pi")
