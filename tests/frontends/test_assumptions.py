"""What a trace takes for granted holds for each call, or the call is refused. What it does not need may differ."""

import dataclasses
import itertools
import numbers
import pickle
import random
import threading
import time
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

import confluir
from confluir import pi
from confluir.frontends.torch.tracing.tracer import Tracer
from tests.helpers import assert_matches_eager, assert_same

A, B, C = (torch.arange(3.0) * scale + 1 for scale in (1, 10, 100))


def assumptions_of(source, *args, frontend=None, **kwargs):
    return confluir.capture(source, args, kwargs, frontend=frontend)._captured.unit.signature.assumptions


def in_every_form(source, args, kwargs, folder):
    program = confluir.capture(source, args, kwargs)
    executable = confluir.compile(program)
    executable.save(folder / "model.cfl")
    program.save(folder / "model.mlir")
    saved = [confluir.load(folder / "model.cfl"), confluir.compile(folder / "model.mlir")]
    return [executable, pickle.loads(pickle.dumps(executable)), *saved]


Pair, Swapped, Twin = namedtuple("Pair", "a b"), namedtuple("Swapped", "b a"), namedtuple("Twin", "a b")


def test_every_kind_of_assumption_survives_saving(tmp_path):
    def source(x, p, q, pair, seen, **parts):
        seen.add(2)
        total = x.contiguous().add_(1).sum() + (p if p is q else -q) + pair.a - pair.b
        return torch.cat([total, *parts.values()])

    def call(function, x=None, q=B, pair=Pair(A, B), seen=None, parts="uv"):  # noqa: B008
        x = torch.zeros(2, 2) if x is None else x
        return function(x, A, q, pair, seen or {1}, **{key: {"u": A, "v": B}[key] for key in parts})

    for executable in in_every_form(source, (torch.zeros(2, 2), A, B, Pair(A, B), {1}), {"u": A, "v": B}, tmp_path):
        for _ in range(3):  # a repeated call may take a shorter way
            assert_same(call(executable, seen=(seen := {1})), call(source))
            assert seen == {1, 2}
        assert_same(call(executable, pair=Twin(A, B)), call(source))
        assert_same(call(executable, pair=(A, B)), call(source))
        for change, message in [
            ({"x": torch.zeros(2, 2).t()}, r"'x': expected strides \[2, 1\], got \[1, 2\]; .* contiguous at .*\.py:"),
            ({"q": A}, "'p', 'q': expected different objects, got the same object"),
            ({"pair": Swapped(A, B)}, r"'pair': expected a named tuple with the fields \['a', 'b'\], got a Swapped"),
            ({"seen": {1, 2}}, r"'seen' was fixed as \{1\}"),
            ({"parts": "vu"}, r"'\*\*kwargs': expected the order \['u', 'v'\], got \['v', 'u'\]"),
        ]:
            with pytest.raises(confluir.InputError, match=message):
                call(executable, **change)


def accumulate(d):
    total = 0
    for value in d.values():
        total += value
    return total


IN_ANY_ORDER = {
    "by name": lambda d: d["a"] - d["b"] * d["c"],
    "sorted": lambda d: torch.cat([d[key] for key in sorted(d)]),
    "sum": lambda d: sum(x.sin() for x in d.values()),
    "sum in place": accumulate,
    "mean of a stack": lambda d: torch.stack(list(d.values())).mean(0),
    "mapped": lambda d: {key: x * 2 for key, x in d.items()},
    "extended": lambda d: [OrderedDict(first=d["a"] + 1, **d, last=d["b"] + 1)],
    "edited": lambda d: d.update({key: x + 1 for key, x in d.items()}, new=d["a"] * 2),
}
IN_ONE_ORDER = {
    "cat": lambda d: torch.cat(list(d.values())),
    "middle": lambda d: list(d.values())[1] + 0,
    "two of three": lambda d: torch.cat([x for key, x in d.items() if key != "c"]),
    "keys": lambda d: (d["a"] + 0, "".join(d)),
    "other axis": lambda d: torch.stack(list(d.values())).sum(1),
    "popped": lambda d: d.popitem()[1] + 0,
    "moved": lambda d: d.update(a=d.pop("a")),
}


@pytest.mark.parametrize("name", [*IN_ANY_ORDER, *IN_ONE_ORDER])
def test_the_order_of_a_dict(name):
    source, given = (IN_ANY_ORDER | IN_ONE_ORDER)[name], {"a": A, "b": B, "c": C}
    executable = confluir.compile(source, (given,))
    for keys in itertools.permutations(given):
        ours, theirs = ({key: given[key].clone() for key in keys} for _ in range(2))
        if name in IN_ONE_ORDER and list(keys) != list(given):
            with pytest.raises(confluir.InputError, match="'d': expected the order"):
                executable(ours)
        else:
            assert_same((executable(ours), ours), (source(theirs), theirs))


def test_only_the_mapping_whose_order_counts_is_held_to_it():
    def source(fixed, *, scale, free, **rest):
        return (
            torch.cat(list(vars(fixed).values())) * scale,
            {key: -x for key, x in rest.items()},
            free["a"] - free["b"],
        )

    fixed = types.SimpleNamespace(a=A, b=B)
    executable = confluir.compile(source, (fixed,), {"scale": 2, "free": {"a": A, "b": B}, "u": A, "v": B})
    reordered = {"v": C, "free": {"b": A, "a": C}, "u": B, "scale": 2}
    assert_same(executable(fixed, **reordered), source(fixed, **reordered))
    with pytest.raises(confluir.InputError, match="'fixed': expected the order"):
        executable(types.SimpleNamespace(b=B, a=A), **reordered)


BY_IDENTITY = {
    "is": lambda p, q, r: p + 1 if p is q else q - 1,
    "id": lambda p, q, r: r * len({id(p), id(q)}),
    "as a key": lambda p, q, r: r * {p: 2}.get(q, 3),
    "chooses another": lambda p, q, r: r + 0 if p is q else p + 0,
    "all three": lambda p, q, r: p + 1 if p is q is r else q - r,
}


@pytest.mark.parametrize("example", [(A, B, C), (A, A, A)], ids=["distinct", "same"])
@pytest.mark.parametrize("name", BY_IDENTITY)
def test_identity_in_both_directions(name, example):
    source = BY_IDENTITY[name]
    executable = (
        assert_matches_eager(source, *example) if example[0] is not example[1] else confluir.compile(source, example)
    )
    for given in itertools.product([B, C], repeat=3):
        deciding = 3 if name == "all three" else 2
        if (len(set(map(id, given[:deciding]))) == 1) == (example[0] is example[1]):
            assert_same(executable(*given), source(*given))
        else:
            with pytest.raises(confluir.InputError, match="the result depends on which are the same"):
                executable(*given)


def test_identity_with_dynamic_sizes_and_of_containers():
    shapes = [{0: "n"}, {0: "m"}]
    free = confluir.compile(lambda p, q: p.sum() * q.view(q.shape[0], 1), (A, torch.ones(5)), dynamic_shapes=shapes)
    assert_same(free(B, B), B.sum() * B.view(3, 1))
    bound = confluir.compile(lambda p, q: q * (p is q), (A, torch.ones(5)), dynamic_shapes=shapes)
    with pytest.raises(confluir.InputError, match="different objects"):
        bound(B, B)

    for source in (lambda a, b: a[0] * (a is b), lambda a, b: (a.append(None), b[0] * len(b))):
        executable, same = confluir.compile(source, ([A], [B])), [A]
        assert_same(executable([A], [A]), source([A], [A]))
        with pytest.raises(confluir.InputError, match="'a', 'b': expected different objects"):
            executable(same, same)
        assert len(same) == 1


@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_takes_one_tensor_or_three(batch_first):
    attention, x = nn.MultiheadAttention(4, 2, batch_first=batch_first).eval(), torch.randn(2, 3, 4)
    assert assumptions_of(attention, x, x, x) is None


def test_a_branch_takes_one_tensor_twice():
    assert assumptions_of(lambda p, q: torch.cond(p.sum() > 0, lambda: p + q, lambda: p - q), A, B) is None


@dataclasses.dataclass
class Doubler:
    x: torch.Tensor

    def apply(self):
        return self.x * 2


class Halver(Doubler):
    def apply(self):
        return self.x / 2


def test_the_class_of_a_container_counts_where_the_source_uses_it():
    with pytest.raises(confluir.InputError, match="expected a Doubler, got a Halver"):
        confluir.compile(lambda op: op.apply(), (Doubler(A),))(Halver(A))
    with pytest.raises(confluir.InputError, match="expected a list, got a tuple"):
        confluir.compile(lambda xs: xs[0] * isinstance(xs, list), ([A],))((A,))
    with pytest.raises(confluir.InputError, match="expected a list, got a tuple"):
        confluir.compile(lambda xs: xs.append(xs[0] + 1), ([A],))((A,))
    with pytest.raises(confluir.InputError, match="expected a Pair"):
        confluir.compile(lambda p: p[0] * isinstance(p, Pair), (Pair(A, B),))(Twin(A, B))
    assert assumptions_of(lambda op, pair, xs: op.x + pair[0] - torch.cat(xs), Doubler(A), Pair(A, B), [C]) is None


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (set, lambda c: c.add("seen")),
        (lambda: {1, 2}, lambda c: c.discard(1)),
        (lambda: deque([1, 2], maxlen=2), lambda c: c.append(3)),
        (lambda: bytearray(b"a"), lambda c: c.append(98)),
        (lambda: defaultdict(list), lambda c: c["new"].append(1)),
        (lambda: OrderedDict(a=1, b=2), lambda c: c.move_to_end("a")),
    ],
)
def test_changes_to_any_container_are_repeated(make, change):
    def source(x, container):
        change(container)
        return x * len(container)

    example, ours, theirs = make(), make(), make()
    assert_same(confluir.compile(source, (A, example))(A, ours), source(A, theirs))
    assert (example, ours) == (make(), theirs)


def test_an_iterator_is_refused():
    with pytest.raises(confluir.UnsupportedError, match="'scales': a list_iterator is used up"):
        confluir.capture(lambda x, scales: x * next(scales), (A, iter([1, 2])))


def test_a_saved_program_knows_a_module_or_a_function_by_its_contents(tmp_path):
    def layer(seed):
        torch.manual_seed(seed)
        return nn.Linear(3, 3).requires_grad_(False)

    def scaling(factor):
        return lambda x: x * factor

    for executable in in_every_form(lambda x, m, f: f(m(x)), (A, layer(0), scaling(2)), {}, tmp_path):
        assert_same(executable(B, layer(0), scaling(2)), layer(0)(B) * 2)
        with pytest.raises(confluir.InputError, match=r"'m' was fixed as .* got another Linear"):
            executable(B, layer(1), scaling(2))
        with pytest.raises(confluir.InputError, match=r"'f' was fixed as .* got another function"):
            executable(B, layer(0), scaling(3))


def by_type(x, n):
    kinds = [isinstance(x.shape[0], int), isinstance(n, numbers.Integral), isinstance(n / 2, float)]
    return x * sum(2**bit for bit, holds in enumerate([*kinds, isinstance(n > 2, bool), isinstance(n, str)]) if holds)


@pytest.mark.parametrize("frontend", ["export", "pi"])
def test_a_dynamic_size_is_an_int(frontend):
    executable = confluir.compile(by_type, (A.numpy(), 3), dynamic_shapes=[{0: "n"}, "m"], frontend=frontend)
    for size in (1, 5):
        assert_same(executable(torch.ones(size), 4), by_type(torch.ones(size), 4))
    assert "__getattribute__" not in vars(torch.SymInt)


@pytest.mark.parametrize("source", [lambda x: x * (type(x.shape[0]) is int), lambda x: (x + 1, f"{x.shape[0]} rows")])
def test_code_that_tells_a_dynamic_size_from_a_number_is_refused(source):
    with pytest.raises(confluir.UnsupportedError, match="treats a dynamic size unlike"):
        confluir.capture(source, (A,), dynamic_shapes=[{0: "n"}])


GENERATOR, COUNTER = np.random.default_rng(0), itertools.count()
CHANGING = {
    "random": lambda x: torch.sin(x) + random.random(),
    "a branch": lambda x: x + 1 if random.random() < 0.5 else x - 1,
    "numpy": lambda x: x + torch.from_numpy(np.random.rand(3)),
    "a generator": lambda x: x * int(GENERATOR.integers(2)),
    "a result": lambda x: (x + 1, random.random()),
    "time": lambda x: x + time.time() % 1,
    "seconds": lambda x: x + int(time.monotonic()) // 60,
    "a counter": lambda x: x * next(COUNTER),
}


@pytest.mark.parametrize(
    ("name", "frontend"), [*((name, "export") for name in CHANGING), ("numpy", "lazy"), ("a branch", "pi")]
)
def test_a_value_that_changes_from_call_to_call_is_not_frozen(name, frontend):
    with pytest.raises(confluir.UnsupportedError, match="computes something else each time"):
        confluir.capture(CHANGING[name], (A.numpy(),), frontend=frontend)


def test_chance_that_does_not_reach_the_result_is_harmless():
    table, clock, elsewhere = {}, time.time, []

    def source(x):
        started, skip = time.time(), random.random() < 0.5 and False
        (thread := threading.Thread(target=lambda: elsewhere.append(time.time() - clock()))).start()
        thread.join()
        table["elapsed"] = time.time() - started
        return x if skip else x + torch.from_numpy(np.random.RandomState(0).rand(3))

    assert_matches_eager(source, A)
    assert time.time is clock and max(elsewhere) < 86_400


def remembering(step, base=nn.Module):
    module = type("Remembering", (base,), {"forward": step})()
    module.count, module.seen, module.last = 0, set(), None
    return module


def counting(self, x):
    self.count += 1
    return x * self.count


def once(self, x):
    is_new = "x" not in self.seen
    self.seen.add("x")
    return x * is_new


def difference(self, x):
    change, self.last = x - (x if self.last is None else self.last), x * 1
    return change


def caching(self, x):
    self.count += 1
    if self.last is None:
        self.last = torch.arange(3).type_as(x)
    return (x + self.last)[x > 1]


def test_python_state_that_reaches_the_result_is_refused():
    outside = types.SimpleNamespace(seen=set())
    for source, frontend in [
        (remembering(counting), "export"),
        (remembering(counting), "lazy"),
        (remembering(counting, pi.nn.Module), "pi"),
        (remembering(once), "export"),
        (lambda x: once(outside, x), "export"),
    ]:
        with pytest.raises(confluir.UnsupportedError, match="computes something else each time"):
            confluir.capture(source, (A.numpy(),), frontend=frontend)
    with pytest.raises(confluir.UnsupportedError, match="'last' keeps a tensor for the next call"):
        confluir.capture(remembering(difference), (A,))
    assert_matches_eager(remembering(caching), A, also=[(B,)])


@pytest.mark.parametrize("frontend", ["lazy", "pi", "torchscript"])
def test_the_other_frontends(frontend):
    def in_order(d: dict[str, torch.Tensor]):
        values = list(d.values())
        return values[0] - values[1]

    def in_any_order(d: dict[str, torch.Tensor]):
        total = d["a"] * 0
        for value in d.values():
            total = total + value
        return total

    def by_identity(p, q):
        return p + 1 if p is q else q - 1

    a, b = (pi.tensor(x.numpy()) if frontend == "pi" else x for x in (A, B))
    assert [each.keys for each in assumptions_of(in_order, {"a": a, "b": b}, frontend=frontend).key_orders] == [
        ("a", "b")
    ]
    assert assumptions_of(in_any_order, {"a": a, "b": b}, frontend=frontend) is None
    for example, relation in [((a, b), "different objects"), ((a, a), "one object")]:
        assert [each.relation for each in assumptions_of(by_identity, *example, frontend=frontend).identities] == [
            relation
        ]


def test_the_runs_of_a_source_do_not_grow_with_its_layers(monkeypatch):
    def source(*layers):
        total = 0
        for x in layers:
            total = total + x.contiguous().sum()
        return total

    def runs(count):
        rehearse = Mock(wraps=Tracer.rehearse)
        with monkeypatch.context() as patch:
            patch.setattr(Tracer, "rehearse", lambda *args: rehearse(*args))
            confluir.capture(source, tuple(torch.randn(2, 2 + layer) for layer in range(count)))
        return rehearse.call_count

    assert 0 < runs(12) <= runs(4)
