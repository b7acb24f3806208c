import math

import pytest
import torch
from torch import Tensor, nn, tensor

import confluir
from tests import scripting
from tests.helpers import assert_matches_eager

slow = pytest.mark.slow
LENGTH = {"x": {0: "length"}}
SIGNS = [tensor([1.0, 2.0, 3.0]), tensor([-1.0, -2.0, 0.5]), tensor([60.0, 70.0, 80.0]), tensor([0.25, -4.0, 9.0])]


def matches(function, examples=SIGNS, **options):
    return assert_matches_eager(scripting.script(function), examples[0], also=[(x,) for x in examples[1:]], **options)


def typed(function, x=SIGNS[0], **options):
    return confluir.capture(scripting.script(function), (x,), **options).mlir("refined-types")


def early_returns(x):
    if x.sum() > 100:
        return x * 2, 1, True
    elif x[0] < 0:
        if x.max() > 0:
            return -x, 2, False
        x = x + 5
    return x - 1, 3, bool(x[1] > 0)


def collatz(x):
    n, steps, peak = int(x.abs().sum()), 0, 0.0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
        peak = max(peak, n / 2)
    return steps, peak, x * steps


def break_and_continue(x):
    total = torch.zeros(3)
    for i in range(100):
        if total.sum() > 500:
            break
        if i % 3 == 1:
            continue
        total = total + x.abs() * i
    return total


def return_from_a_loop(x):
    while bool(x.abs().max() < 50):
        x = x * 3
        if x[1] < -10:
            return x + 0.5
    return x


def updates_in_regions(x):
    y = torch.ones(2, 3)
    row, column = y[1], y[:, 0]
    if x.sum() > 0:
        row.mul_(x)
        x[0] = 7.0
    else:
        y -= 4
    while column.abs().sum() < 100:
        y[:, :2] *= 2
        column += 1
    return y + 0, row + column.sum()


def nested_loops(x):
    out, i = torch.zeros(3, 3), 0
    while i < int(x.abs().min()) % 3 + 1:
        for j in range(i + 1):
            if x[j] > 0:
                out[i, j] += x[j]
        i += 1
    return out


def optional_and_containers(x):
    best: Tensor | None = None
    parts, table = [x, x], {"a": x, "b": x + 1}
    if x.sum() > 0:
        best = x * 2
        parts[1] = x - 1
        table["a"] = -x
    if best is None:
        best = x * x
    return best, torch.cat(parts), table["a"] * table["b"]


def rotation(x):
    a, b, c = x, x + 1, x.abs() + 2
    while c.sum() < 300:
        a, b, c = b, c, a.abs() + c
    return a * 1, b * 1, c * 1


def collects_until_done(x):
    found = [x]
    for _ in range(12):
        x = x * 2
        if x.abs().max() > 40:
            break
        if x[0] > 1:
            found.append(x + found[-1])
    return torch.stack(found, 1), torch.cat(found), len(found)


def sizes_differ(x):
    y = x[:1] if x[0] < 0 else torch.cat([x, x])
    return y * 2, y.sum()


def not_a_number(x):
    value = float(x[0].log())
    return (
        value != value * 1,
        not value < 1.0,
        math.isnan(value),
        x + (0.0 if math.isnan(value) else math.sqrt(abs(value))),
    )


def indexes_by_data(x):
    table, rows = [3, 5, 8], [x, x * 2, x * 3]
    at = int(x.argmin())
    return table[at], rows[at] + x[at], x[: at + 1].sum()


def swaps_elements(x):
    x = x.clone()
    for j in (0, 1, 0):
        if x[j] < x[j + 1]:
            kept = x[j].clone()
            x[j] = x[j + 1]
            x[j + 1] = kept
    return x


def may_update_its_argument(x):
    while x.abs().sum() < 100:
        x = x * 2
    x += 1
    return x


def guards_against_emptiness(x):
    chosen, n = x[x > 5], int(x[0])
    largest = chosen.max() if chosen.numel() > 0 else x.min()
    total = torch.ones(n).sum() if 0 < n < 9 else x.sum()
    return largest, total, 1 if chosen.numel() > 0 else 2, 1 if n < 0 else 2


def collects_numbers(x):
    positions: list[int] = []
    for i in range(3):
        if x[i] > 0:
            positions.append(i)
    return torch.tensor(positions), positions[-1]


@pytest.mark.parametrize(
    "function",
    [
        early_returns,
        collatz,
        updates_in_regions,
        collects_until_done,
        may_update_its_argument,
        *(pytest.param(each, marks=slow) for each in (optional_and_containers, swaps_elements)),
        *(pytest.param(each, marks=slow) for each in (break_and_continue, return_from_a_loop, nested_loops, rotation)),
        *(
            pytest.param(each, marks=slow)
            for each in (sizes_differ, not_a_number, indexes_by_data, collects_numbers, guards_against_emptiness)
        ),
    ],
)
def test_one_executable_takes_every_path(function):
    matches(function)


def test_regions_are_made_only_where_needed():
    def function(x):
        for i in range(3):
            x = x + i if x.dim() == 1 else x.t()
        for _ in range(1000):
            x = x.sin()
        return x if x.sum() > 0 else -x

    text = typed(function)
    assert [text.count(op) for op in ("torch.prim.Loop ", "torch.prim.If ", "aten.add", "aten.sin ")] == [1, 1, 3, 1]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 5)

    def forward(self, x):
        state = (torch.zeros(x.size(1), 5), torch.zeros(x.size(1), 5))
        outputs: list[Tensor] = []
        for row in x.unbind(0):
            state = self.cell(row, state)
            outputs += [state[0]]
        return torch.stack(outputs), state[1]


def test_a_loop_over_a_dynamic_length_collects_its_outputs():
    matches(Recurrent(), [torch.randn(n, 2, 4) for n in (5, 1, 2, 40)], dynamic_shapes=LENGTH)


@slow
def test_a_long_loop_collects_its_outputs():
    matches(Recurrent(), [torch.randn(50, 2, 4)])


@slow
def test_loops_and_branches_on_sizes():
    def function(x):
        out, total = torch.zeros_like(x), 0
        for i in range(1, x.size(0), 2):
            out[i] = x[i - 1] + x[i]
            total += i
        if x.size(0) > 4:
            out = out * 2
        return out, total, x.size(0) % 2 == 0

    matches(function, [torch.randn(n, 2) for n in (6, 2, 3, 4, 11)], dynamic_shapes=LENGTH)


@slow
def test_a_branch_on_a_size_may_change_the_size():
    def function(x):
        if x.size(0) > 4:
            x = x[:4]
        return x.softmax(0)

    matches(function, [torch.randn(n, 2) for n in (6, 2, 4, 11)], dynamic_shapes=LENGTH)


@slow
def test_a_branch_on_a_size_that_changes_the_rank_follows_the_example():
    def function(x):
        return x.sum(0) if x.size(0) > 4 else x

    executable = matches(function, [torch.randn(n, 2) for n in (6, 9)], dynamic_shapes=LENGTH)
    with pytest.raises(confluir.InputError):
        executable(torch.randn(3, 2))


@slow
def test_a_loop_that_grows_a_tensor_is_unrolled():
    def function(x):
        for _ in range(40):
            x = torch.cat([x, x[-1:] + 1])
        return x

    matches(function, SIGNS[:1])


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        for _ in range(20):
            states = self.embed(x)
            states = states + self.attention(states, states, states, need_weights=False)[0]
            token = self.head(states[:, -1]).argmax(-1, keepdim=True)
            if int(token) == int(x[0, 0]):
                break
            x = torch.cat([x, token], 1)
        return x


@slow
def test_generation_stops_at_a_token():
    prompts = [tensor([[first, 2, 5]]) for first in range(7)]
    executable = matches(Generator().eval(), prompts)
    assert len({executable(prompt).size(1) for prompt in prompts}) > 1


def test_exceptions_become_input_errors():
    def function(x):
        assert x.size(0) < 5, "too long"
        while x.abs().sum() < 50:
            if x[0] < 0:
                raise ValueError("negative")
            x = x * 2
        return x

    executable = matches(function, [SIGNS[0], SIGNS[2][:2]], dynamic_shapes=LENGTH)
    with pytest.raises(confluir.InputError, match=r"test_control.py:\d+ raises ValueError: negative"):
        executable(SIGNS[1])
    with pytest.raises(confluir.InputError, match="5"):
        executable(torch.ones(5))


def changes_one_of_two(x):
    y = x + 1
    z = y if x.sum() > 0 else y * 2
    z += 1
    return y


def changes_what_a_loop_started_with(x):
    y = x + 1
    z = y
    while z.sum() < 20:
        z += y
        z = z * 2
    return z


def changes_what_may_be_a_copy(x):
    square = x.outer(x + 1)
    y = square.t() if x.sum() > 0 else -square
    y.contiguous().zero_()
    return y


def fixes_a_size(x):
    n = int(x[0])
    return (torch.ones(n) + x if n == 3 else x), n


def changes_its_rank(x):
    return x if x.sum() > 0 else x.sum()


def grows_without_limit(x):
    found = [x]
    while x.sum() < 20:
        x = x * 2
        found.append(x)
    return torch.stack(found)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (changes_one_of_two, "changed in place under another name"),
        (changes_what_a_loop_started_with, "changed in place under another name"),
        (
            changes_its_rank,
            r"the branch at .*test_control.py:\d+: a tensor may be torch.float32\[3\] or torch.float32\[\]",
        ),
        (changes_what_may_be_a_copy, "changed in place under another name"),
        (fixes_a_size, "fixes a size that depends on data"),
        (grows_without_limit, "grows without a limit"),
    ],
)
def test_what_no_region_can_hold_is_refused(function, reason):
    with pytest.raises(confluir.UnsupportedError, match=reason):
        typed(function)
