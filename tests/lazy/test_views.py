import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from confluir.frontends.lazy import views
from confluir.frontends.lazy.views import View

DIMENSIONS = st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, 2, 3, 4, 6, 12, 20])), max_size=3)


@given(st.permutations([0, 1, 2]), DIMENSIONS, st.integers(0, 25))
def test_any_view_is_read_and_written_as_its_strides_say(order, dimensions, offset):
    whole = torch.arange(60.0).view(5, 3, 4).permute(order)
    part = View(tuple(size for size, _ in dimensions), tuple(stride for _, stride in dimensions), offset, whole.dtype)
    assume(View.of(whole).holds(part))
    real, value = part.onto(whole.untyped_storage()), whole.contiguous().clone()
    assert torch.equal(views.read(View.of(whole), part, value), real)
    if not part.may_overlap:
        real.neg_()
        assert torch.equal(views.write(View.of(whole), part, value, real), whole)
