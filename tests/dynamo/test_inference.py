import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import confluir
from confluir.dynamo import segment
from tests.dynamo.comparison import compiled
from tests.helpers import assert_same, kernel_kinds


@torch.library.custom_op("confluir_tests::reversed_rows", mutates_args=())
def reversed_rows(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


reversed_rows.register_fake(torch.empty_like)


def with_unsupported_ops(x):
    y = reversed_rows(x.sin() + 1).mT
    return torch.linalg.eigvals(y @ y.mT).real.sort().values + y[:, :1].cos()


def test_graph_breaks(built):
    def function(x):
        y = x.sin() * 2
        return y + 1 if y.sum().item() > 0 else y.cos()

    ours = compiled(function)
    for x in (torch.ones(5), -torch.ones(5)):
        assert_same(ours(x), function(x))
    assert len(built) == 3


def test_sizes_and_numbers_become_dynamic(built):
    def function(x, start, shift, scale):
        return (x[start:].flatten() + shift) * scale / x.shape[0], x.shape[0] + 1

    ours = compiled(function)
    for rows, *numbers in [(4, 1, 2, 0.5), (6, 2, -3, 1.5), (9, 3, 7, 2.5), (17, 5, -1, -1.0)]:
        x = torch.randn(rows, 3)
        assert_same(ours(x, *numbers), function(x, *numbers))
    assert len(built) == 2


@pytest.mark.slow
def test_negative_ints():
    def function(x, index):
        return x[index] * 2, x[:, :index] + 1

    ours, x = compiled(function, dynamic=True), torch.randn(5, 6)
    for index in (-2, -3):
        assert_same(ours(x, index), function(x, index))


def test_updates_aliases_and_strides_are_as_in_eager():
    def function(x, image):
        x[1].mul_(2)
        y = x.exp()
        return x.t(), y, y[1:, ::2], y.clone(), image + 1, x.expand(2, 3, 4) * 2

    def sharing(tensors):
        return [[a.untyped_storage() is b.untyped_storage() for a in tensors] for b in tensors]

    wide, image = torch.randn(3, 8), torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    ours, theirs = wide.clone(), wide.clone()
    actual, expected = [ours, *compiled(function)(ours[:, ::2], image)], [theirs, *function(theirs[:, ::2], image)]
    assert_same(actual, expected)
    assert sharing(actual) == sharing(expected)
    assert [(x.stride(), x.storage_offset()) for x in actual] == [(x.stride(), x.storage_offset()) for x in expected]


@pytest.mark.slow
def test_inputs_that_share_memory():
    def function(a, b):
        a.add_(1)
        return b * 2

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_same((compiled(function)(ours[:4], ours[2:]), ours), (function(theirs[:4], theirs[2:]), theirs))


def test_unsupported_ops_run_in_eager_with_one_warning(built):
    ours = torch.compile(with_unsupported_ops, backend="confluir")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (4, 4, 6):
            x = torch.randn(rows, 3)
            assert_same(ours(x), with_unsupported_ops(x))
    (message,) = [str(warning.message) for warning in caught if "Confluir" in str(warning.message)]
    assert f"confluir_tests.reversed_rows at {__file__}:" in message
    assert "linalg_eig" in message
    assert "aten.sin" not in message
    assert built


def test_without_fallback_they_are_an_error():
    with pytest.raises(confluir.UnsupportedError, match=r"(?s)reversed_rows.*linalg_eig"):
        compiled(with_unsupported_ops)(torch.randn(4, 3))


@pytest.mark.parametrize("bug", [KeyError("bug"), confluir.CompileError("bug")])
def test_a_bug_is_not_hidden_by_falling_back(monkeypatch, bug):
    def build(*args, **kwargs):
        raise bug

    monkeypatch.setattr(segment, "build", build)
    with pytest.raises(type(bug), match="bug"):
        torch.compile(lambda x: x.sin(), backend="confluir")(torch.ones(2))


def test_bernoulli_of_a_tensor_stays_in_native_code():
    chances = torch.tensor([-200.0, 200.0])
    assert_same(compiled(lambda x: torch.bernoulli(x.sigmoid()))(chances), chances.sigmoid())


def test_random_numbers_are_those_of_eager():
    def function(x):
        return torch.randn_like(x.exp()) * x + torch.rand(3)

    results = []
    for runnable in (compiled(function), function):
        torch.manual_seed(3)
        results.append(runnable(torch.ones(2, 3)))
    assert_same(*results)


@pytest.mark.slow
def test_control_flow_and_sizes_from_data():
    def function(x):
        chosen = x[x > 0]
        return torch.cond(chosen.sum() > 2, lambda x: x.sin(), lambda x: x.cos(), (x,)), chosen * 2

    ours = compiled(function, fullgraph=True)
    for x in (torch.tensor([1.0, -1, 3]), torch.tensor([-1.0, -1, 1])):
        assert_same(ours(x), function(x))


@pytest.mark.slow
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_factorizations_in_and_beside_a_branch_check_their_matrices(needs_gradients):
    def function(a, b):
        return torch.cond(a.sum() >= 0, lambda a: a.inverse() @ a, lambda a: a + 1, (a,)) + torch.linalg.cholesky(b)

    ours = compiled(function, fullgraph=True)
    good, other, singular = (torch.eye(3).mul(scale).requires_grad_(needs_gradients) for scale in (2, 3, 0))
    assert_same(ours(good, other), function(good, other))
    for given in ((singular, good), (good, singular)):
        with pytest.raises(torch.linalg.LinAlgError):
            ours(*given)


@pytest.mark.slow
def test_a_factorization_in_a_checkpoint_checks_its_matrix():
    ours = compiled(lambda a: checkpoint(lambda a: a.inverse().sin(), a, use_reentrant=False), fullgraph=True)
    with pytest.raises(torch.linalg.LinAlgError):
        ours(torch.zeros(3, 3, requires_grad=True))


@pytest.mark.slow
def test_a_factorization_in_a_branch_beside_a_checkpoint_runs_in_eager():
    def function(a):
        b = checkpoint(torch.sin, a, use_reentrant=False)
        return torch.cond(b.sum() >= 0, lambda b: torch.linalg.inv(b) @ b, lambda b: b + 1, (b,))

    ours, good = torch.compile(function, backend="confluir", fullgraph=True), torch.eye(3, requires_grad=True)
    with pytest.warns(UserWarning, match="has a checkpoint"):
        assert_same(ours(good), function(good))
    with pytest.raises(torch.linalg.LinAlgError):
        ours(torch.zeros(3, 3, requires_grad=True))


@torch.no_grad()
@pytest.mark.slow
def test_offload_follows_a_change_of_weights(built):
    model, x = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU()), torch.randn(1, 8, 9, 9)
    ours = compiled(model, options={"offload": "onednn"})
    for _ in range(2):
        assert_same(ours(x), model(x))
        model[0].weight.neg_()
    assert [len(executable.report.offloaded) for executable in built] == [1]


def test_bad_index_is_an_index_error():
    ours = compiled(nn.Embedding(4, 2).requires_grad_(False))
    with pytest.raises(IndexError, match="got 4") as caught:
        ours(torch.tensor([4]))
    assert isinstance(caught.value, confluir.InputError)


@pytest.mark.parametrize(
    "options", [{"fall_back": False}, {"fallback": "no"}, {"threads": 0}, {"target": "arm"}, {"offload": "none"}]
)
def test_bad_options(options):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=next(iter(options))):
        torch.compile(torch.nn.ReLU(), backend="confluir", options=options)(torch.ones(2))


@torch.no_grad()
def test_kernels_are_those_of_compile(built):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.norm, self.heads = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Linear(16, 48)

        def forward(self, x):
            tokens = self.norm(self.convolution(x)).relu().flatten(2).mT
            parts = self.heads(tokens).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            return nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)

    model, x = Block().eval(), torch.randn(2, 3, 6, 6)
    assert_same(compiled(model)(x), model(x))
    assert len(kernel_kinds(built[0])) <= len(kernel_kinds(confluir.compile(model, (x,))))
    assert built[0].report.prepared_bytes > 0
