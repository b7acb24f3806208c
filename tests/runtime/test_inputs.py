"""What a call accepts, and what it says about the rest."""

import numpy as np
import pytest
import torch

import confluir
from tests.helpers import assert_same

TABLE = torch.arange(30.0).reshape(10, 3)
X, IDS = torch.arange(12.0).reshape(4, 3), torch.tensor([0, 9, 3, 3])


def source(x, ids, options=None, scale=2, verbose=False):
    return (x + torch.nn.functional.embedding(ids, TABLE)) * scale + options["bias"][0]


def call(executable, x=X, ids=IDS, **others):
    return executable(x, ids, **{"options": {"bias": [torch.ones(3)]}, **others})


@pytest.fixture(scope="module")
def executable():
    shapes = {"x": {0: "n"}, "ids": {0: "n"}}
    return confluir.compile(source, (X, IDS), {"options": {"bias": [torch.ones(3)]}, "scale": 2}, dynamic_shapes=shapes)


WRONG = [
    ({"x": torch.ones(4, 5)}, r"input 'x': expected shape \[n, 3\] with n = 4, got \[4, 5\]"),
    ({"x": torch.ones(3)}, r"input 'x': expected shape \[n, 3\], got \[3\]"),
    ({"ids": IDS[:2]}, r"input 'ids': expected shape \[n\] with n = 4, got \[2\]"),
    ({"x": X.double()}, "input 'x': expected dtype float32, got float64"),
    ({"ids": IDS.numpy().astype(np.int32)}, "input 'ids': expected dtype int64, got int32"),
    ({"x": X.numpy().astype(">f4")}, "input 'x': expected dtype float32, got >f4"),
    ({"x": X.to("meta")}, "input 'x': expected device cpu, got meta"),
    ({"x": X.to_sparse()}, "input 'x': expected a dense tensor, got torch.sparse_coo"),
    ({"x": X.tolist()}, r"input 'x': expected a float32 tensor of shape \[n, 3\], got list"),
    ({"x": None}, "input 'x': expected a float32 tensor .* got NoneType"),
    ({"scale": 3}, "input 'scale' was fixed as 2 at compile time, got 3"),
    ({"scale": 2.0}, "input 'scale' was fixed as 2 at compile time, got 2.0"),
    ({"verbose": True}, "input 'verbose' was fixed as False at compile time, got True"),
    ({"scael": 2}, r"unexpected argument 'scael': expected 4 \(x, ids, options, scale\)"),
    ({"options": {"bais": []}}, r"input 'options': expected a mapping with keys \['bias'\], got keys \['bais'\]"),
    ({"options": {"bias": [X, X]}}, r"input \"options\['bias'\]\": expected a list of 1 items, got 2 items"),
    ({"options": {"bias": [X]}}, r"input \"options\['bias'\]\[0\]\": expected shape \[3\], got \[4, 3\]"),
    ({"ids": torch.tensor([0, 10, 3, 3])}, r"input 'ids': .*an index into 10 elements, got 10 \(at .*test_inputs.py"),
    ({"ids": torch.tensor([0, 1, 3, -1])}, "input 'ids': .*an index into 10 elements, got -1"),
    ({"ids": torch.tensor([1 << 62, 1, 3, 1])}, f"input 'ids': .*got {1 << 62}"),
]


@pytest.mark.parametrize(("changes", "message"), WRONG)
def test_a_wrong_input_is_named_and_does_no_harm(executable, changes, message):
    with pytest.raises(confluir.InputError, match=message):
        call(executable, **changes)
    assert_same(call(executable), call(source))


def test_wrong_argument_counts(executable):
    with pytest.raises(confluir.InputError, match=r"missing argument 'ids': expected 4 \(x, ids, .*got 1"):
        executable(X)
    with pytest.raises(confluir.InputError, match=r"too many arguments: expected 4 .* got 6"):
        executable(*[X] * 6)
    with pytest.raises(confluir.InputError, match="'x' was given both by position and by name"):
        executable(X, x=X)


def test_arguments_go_by_position_or_by_name(executable):
    options = {"bias": (torch.ones(3),)}
    assert_same(executable(X, IDS, options, 2, False), call(source))
    assert_same(executable(options=options, ids=IDS, x=X, scale=np.int64(2)), call(source))


def unaligned(x):
    memory = bytearray(b"\0" + x.numpy().tobytes())
    return torch.frombuffer(memory, dtype=x.dtype, offset=1).view(x.shape)


LAYOUTS = {
    "transposed": lambda: X.t().contiguous().t(),
    "strided": lambda: torch.randn(8, 9)[1::2, ::3],
    "offset": lambda: torch.randn(13)[1:].view(4, 3),
    "expanded": lambda: torch.randn(3).expand(4, 3),
    "unaligned": lambda: unaligned(X),
    "requires_grad": lambda: X.clone().requires_grad_() * 2,
    "parameter": lambda: torch.nn.Parameter(X),
    "negated view": lambda: torch.randn(4, 3, dtype=torch.complex64).conj().imag,
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_works(executable, make):
    x = make()
    result = call(executable, x)
    assert_same(result, call(source, x.detach().clone()))
    assert not result.requires_grad


def test_numpy_in_gives_numpy_out(executable):
    backwards = X.numpy()[::-1]
    backwards.flags.writeable = False
    result = executable(backwards, IDS.numpy(), {"bias": [np.ones(3, np.float32)]})
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, call(source, X.flip(0)).numpy())
    assert_same(call(executable, X.numpy()), call(source))


@pytest.mark.parametrize(
    "indexed",
    [
        lambda x, i: x[i],
        lambda x, i: x.gather(0, i),
        lambda x, i: x.scatter(0, i, 1.0),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: x.index_put((i,), x[:2]),
    ],
    ids=["index", "gather", "scatter", "index_add", "index_put"],
)
def test_every_kind_of_index_is_checked(indexed):
    x, good = torch.randn(5), torch.tensor([4, 0])
    executable = confluir.compile(indexed, (x, good))
    for bad in (5, -6):
        with pytest.raises(confluir.InputError, match=f"input 'i': .*5 elements, got {bad}"):
            executable(x, torch.tensor([1, bad]))
    assert_same(executable(x, good), indexed(x, good))
