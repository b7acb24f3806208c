import pytest
import torch
from torch import nn
from torch.export import AdditionalInputs, Dim, ShapesCollection

import confluir
from tests.helpers import assert_matches_eager, assert_same


def scaled(x, y):
    return x.sum(1) * y


def rows(count):
    return torch.randn(count, 3), torch.randn(count)


FORMS = {
    "names": {"x": {0: "n"}, "y": {0: "n"}},
    "two names for one size": {"x": {0: "a"}, "y": {0: "b"}},
    "Dim": {"x": {0: Dim("n"), 1: None}, "y": {-1: Dim("n", max=100)}},
    "tuples": ((Dim("n"), Dim.STATIC), (Dim("n"),)),
    "AUTO": [[Dim.AUTO, None], [Dim.AUTO]],
    "DYNAMIC": [{0: Dim.DYNAMIC}, {0: Dim.DYNAMIC(max=100)}],
}


@pytest.mark.parametrize("shapes", FORMS.values(), ids=FORMS)
def test_forms_from_a_batch_of_one(shapes):
    assert_matches_eager(scaled, *rows(1), dynamic_shapes=shapes, also=[rows(0), rows(2), rows(17)])


def test_shapes_collection():
    (x, y), shapes = rows(4), ShapesCollection()
    shapes[x] = shapes[y] = {0: Dim("n")}
    assert_matches_eager(scaled, x, y, dynamic_shapes=shapes, also=[rows(1), rows(9)])


def test_additional_inputs():
    shapes = AdditionalInputs()
    shapes.add(rows(6))
    assert_matches_eager(scaled, *rows(4), dynamic_shapes=shapes, also=[rows(9)])


def test_nested_and_partial():
    def source(batch, bias):
        return batch["pair"][1] + batch["row"] + bias

    def arguments(count):
        return {"row": torch.randn(3), "pair": [torch.randn(2), torch.randn(count, 3)]}, torch.randn(3)

    shapes = {"batch": {"pair": [None, {0: "n"}]}}
    assert_matches_eager(source, *arguments(4), dynamic_shapes=shapes, also=[arguments(1)])


def test_auto_leaves_a_size_of_one_to_broadcast():
    shapes = [{0: Dim.AUTO}, {0: Dim.AUTO, 1: Dim.AUTO}]
    also = [(torch.randn(9, 3), torch.randn(9, 1))]
    assert_matches_eager(torch.add, torch.randn(4, 3), torch.randn(4, 1), dynamic_shapes=shapes, also=also)


def test_derived_sizes():
    def arguments(n):
        return torch.randn(2 * n + 1), torch.randn(n)

    n = Dim("n")
    executable = assert_matches_eager(
        lambda x, y: x[1:].view(-1, 2).sum(1) + y,
        *arguments(3),
        dynamic_shapes=[{0: 2 * n + 1}, {0: n}],
        also=[arguments(1), arguments(8)],
    )
    with pytest.raises(confluir.InputError, match=r"'x': expected shape \[2\*n \+ 1\]"):
        executable(torch.randn(8), torch.randn(3))


def test_limits_are_enforced():
    executable = confluir.compile(torch.neg, (torch.ones(4),), dynamic_shapes=[{0: Dim("n", min=3, max=8)}])
    assert_same(executable(torch.ones(8)), -torch.ones(8))
    for size in (1, 2, 9):
        with pytest.raises(confluir.InputError, match=f"expected n to be from 3 to 8, got {size}"):
            executable(torch.ones(size))


def test_a_limit_that_the_model_sets_is_found():
    table = torch.randn(20)
    executable = assert_matches_eager(
        lambda x: x + table[: x.shape[0]],
        torch.randn(4),
        dynamic_shapes=[{0: Dim("seq")}],
        also=[(torch.randn(1),), (torch.randn(20),)],
    )
    with pytest.raises(confluir.InputError, match=r"seq.*20.*21"):
        executable(torch.randn(21))


def test_sizes_of_one_name_must_agree_even_if_nothing_relates_them():
    executable = confluir.compile(lambda x, y: (x + 1, y + 1), rows(4), dynamic_shapes=FORMS["names"])
    with pytest.raises(confluir.InputError, match=r"'y': expected shape \[n\] with n = 4, got \[5\]"):
        executable(torch.randn(4, 3), torch.randn(5))


def test_a_dynamic_integer():
    x = torch.randn(3)
    also = [(x, 0), (x, 1), (x, 9)]
    shapes = {"count": "count"}
    executable = assert_matches_eager(lambda x, count: x.repeat(count) * count, x, 2, dynamic_shapes=shapes, also=also)
    with pytest.raises(confluir.InputError, match="'count': expected an int, got float"):
        executable(x, 2.0)
    for count in (-1, 1 << 70):
        with pytest.raises(confluir.InputError, match=f"'count'.*got {count}"):
            executable(x, count)


def test_dynamic_image_sizes():
    model = nn.Sequential(nn.Conv2d(2, 3, 3, stride=2, padding=1), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(2))
    also = [(torch.randn(2, 2, 13, 6),), (torch.randn(1, 2, 2, 3),)]
    assert_matches_eager(model, torch.randn(1, 2, 8, 8), dynamic_shapes=[{0: "b", 2: "h", 3: "w"}], also=also)


def test_sizes_that_a_slice_brings_down_to_one():
    also = [(torch.randn(n),) for n in (1, 2, 3)]
    assert_matches_eager(lambda x: x[1:] - x[:-1], torch.randn(6), dynamic_shapes=[{0: "n"}], also=also)


BRANCHES = {
    "threshold": lambda x: x * 2 if x.shape[0] > 3 else x * 3,
    "parity": lambda x: x * 2 if x.shape[0] % 2 else x * 3,
    "one": lambda x: x * 3 if x.shape[0] == 1 else x * 2,
    "zero": lambda x: x.sum() if x.shape[0] else x.sum() - 1,
    "unseen in the example's values": lambda x: x.clamp(max=50) if x.shape[0] > 1 else x,
    "both one": lambda x: x * 3 if x.numel() == 1 else x * 2,
    "one and then a threshold": lambda x: x * 3 if x.shape[0] == 1 and x.shape[1] > 5 else x * 2,
    "min": lambda x: x * min(x.shape[0], 2),
    "clamped slice": lambda x: x[:2] + 1,
    "squeeze": lambda x: x.squeeze(),
    "result": lambda x: (x + 1, "many" if x.shape[0] > 1 else "one"),
}


@pytest.mark.parametrize("source", BRANCHES.values(), ids=BRANCHES)
def test_a_branch_on_sizes_is_right_or_refused(source):
    executable = confluir.compile(source, (torch.ones(5, 4),), dynamic_shapes=[{0: "a", 1: "b"}])
    accepted = set()
    for shape in [(a, b) for a in range(8) for b in range(8)]:
        x = torch.randn(shape) * 100
        try:
            result = executable(x)
        except confluir.InputError:
            continue
        assert_same(result, source(x))
        accepted.add(shape)
    assert {(5, 4), (7, 7)} <= accepted


def test_a_branch_that_changes_nothing_refuses_nothing():
    def source(x):
        return x.softmax(0) if x.shape[0] > 1 and x.dim() == 5 else x * 2

    assert_matches_eager(source, torch.randn(1), dynamic_shapes=[{0: "n"}], also=[(torch.randn(0),), (torch.randn(5),)])


def test_an_example_on_the_small_side_of_a_branch_is_explained():
    with pytest.raises(confluir.CompileError, match="give an example whose dynamic sizes are at least 2"):
        confluir.capture(BRANCHES["one"], (torch.ones(1, 4),), dynamic_shapes=[{0: "n"}])


@pytest.mark.parametrize("source", [lambda x: x + torch.ones(4), lambda x: sum(x[i] for i in range(len(x)))])
def test_a_size_that_the_code_fixes_is_named_with_the_line(source):
    with pytest.raises(
        confluir.CompileError, match=r"dimension 0 of 'x' cannot be dynamic.*test_dynamic_shapes.py:\d+"
    ):
        confluir.capture(source, (torch.ones(4),), dynamic_shapes={"x": {0: "n"}})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": {0: "n"}}, r"names \['z'\], but the arguments are \['x', 'y'\]"),
        ({"x": {2: "n"}}, "rank 2 has no dimension 2"),
        ({"x": "n"}, "expected a mapping such as"),
        ({"x": {0: 1.5}}, "expected a name, a Dim or None"),
        ({"x": {0: "n", 1: "n"}}, "dimension 1 of the example is 3, but n = 4"),
        ({"x": {0: Dim("n", min=5)}}, "is 4, but n must be at least 5"),
        ([None] * 3, "expected an entry for each of"),
    ],
)
def test_wrong_requests(shapes, message):
    with pytest.raises(confluir.InputError, match=message):
        confluir.capture(scaled, rows(4), dynamic_shapes=shapes)


def test_distances_between_few_rows_and_many():
    others = [(torch.randn(n, 4), torch.randn(3, 4)) for n in (1, 25, 40)]
    shapes = [{0: "n"}, None]
    assert_matches_eager(lambda x, y: torch.cdist(x, y), *others[1], dynamic_shapes=shapes, also=others)


def test_an_example_whose_size_overflows_is_not_called_too_small():
    with pytest.raises(confluir.CompileError, match=r"^the example is beyond .* fit 64 bits"):
        confluir.compile(
            lambda x: x + x.shape[0] * 6364136223846793005 % 1000, (torch.ones(4),), dynamic_shapes=[{0: "n"}]
        )


def test_a_first_row_is_broadcast_at_every_size():
    others = [(torch.randn(rows, 3),) for rows in (1, 5)]
    assert_matches_eager(lambda x: x[:1].expand_as(x), torch.randn(2, 3), dynamic_shapes=[{0: "n"}], also=others)
