import pytest
import torch

import confluir
from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


@pytest.fixture
def scale(request):
    """A custom op of its own for each test, since a rule stays registered."""
    name = "".join(filter(str.isalnum, request.node.name))

    @torch.library.custom_op(f"mylib::{name}", mutates_args=())
    def op(x: torch.Tensor, factor: float) -> torch.Tensor:
        return x.relu() * factor

    op.register_fake(lambda x, factor: torch.empty_like(x))
    return getattr(torch.ops.mylib, name).default


def test_a_custom_op_is_lowered_by_its_rule(scale):
    confluir.rule(scale)(lambda x, factor: x.relu() * factor)
    assert_matches_eager(lambda x: scale(x, 1.5) + 1, sample(4), dynamic_shapes={"x": {0: "n"}}, also=[(sample(9),)])


def test_a_custom_op_without_a_rule_is_named(scale):
    with pytest.raises(confluir.UnsupportedError, match=r"mylib\.test\w+ at .*test_registry\.py:\d+"):
        confluir.compile(lambda x: scale(x, 1.5), (sample(4),))


WRONG_RULES = {
    "dtype": (lambda x, factor: x > factor, r"returned Tensor\(\[4\], bool\), but the op at .*test_registry\.py"),
    "shape": (lambda x, factor: x.narrow(0, 0, 2), r"returned Tensor\(\[2\], float32\)"),
    "number": (lambda x, factor: factor, r"returned 1\.5"),
    "nothing": (lambda x, factor: None, "returned None"),
    "count": (lambda x, factor: (x, x), "returned 2 results, not 1"),
    "raises": (lambda x, factor: 1 / 0, r"failed on the op at .*test_registry\.py:\d+: ZeroDivisionError"),
    "branches": (lambda x, factor: x if x > 0 else -x, "no value at compile time"),
}


@pytest.mark.parametrize("fault", WRONG_RULES)
def test_a_faulty_rule_is_a_compile_error(scale, fault):
    function, message = WRONG_RULES[fault]
    confluir.rule(scale)(function)
    with pytest.raises(confluir.CompileError, match=message):
        confluir.compile(lambda x: scale(x, 1.5), (sample(4),))


def test_rule_wants_op_names():
    with pytest.raises(TypeError, match="takes op names"):
        confluir.rule(lambda x: x)


def test_a_rule_reads_as_pytorch_does():
    def written_once(x, factor):
        rows = x.shape[0]
        on_the_left = 2**x + 7 // x + 7 % x + (6 & x) + (8 | x) + (5 ^ x) + (1 << x) + (64 >> x) + rows // x + rows % x
        return (on_the_left + x.narrow(1, -1, 1)).to(torch.float64) * factor

    op = torch.library.custom_op("both::ways", written_once, mutates_args=(), schema="(Tensor x, float f) -> Tensor")
    op.register_fake(lambda x, _: x.double())
    confluir.rule("both.ways")(written_once)
    x = torch.arange(1, 13).view(4, 3)
    assert_matches_eager(lambda x: op(x, 0.5), x, dynamic_shapes=[{0: "rows"}], also=[(x[:3],)])


def test_a_fault_in_a_rule_is_not_blamed_on_a_number_from_data():
    def source(x):
        return torch.ops.mylib.repeated(x, x.argmax().item())

    op = torch.library.custom_op("mylib::repeated", torch.mul, mutates_args=(), schema="(Tensor x, SymInt n) -> Tensor")
    op.register_fake(lambda x, _: torch.empty_like(x))
    confluir.rule("mylib.repeated")(lambda x, n: sum(x for _ in range(n)))
    with pytest.raises(confluir.UnsupportedError, match="must be a constant depends on data"):
        confluir.compile(source, (sample(4),))
    confluir.rule("mylib.repeated")(lambda x, n: {}["misspelt"])
    with pytest.raises(confluir.CompileError, match="KeyError"):
        confluir.compile(source, (sample(4),))
