import pytest

from confluir.ir import schemas
from tools import generate_schemas


def test_the_table_is_what_the_tool_renders():
    assert generate_schemas.TABLE.read_text() == generate_schemas.render()


def test_bind_fills_in_defaults():
    assert schemas.bind("aten.slice.Tensor", ["x"], {"end": 3}) == ["x", 0, None, 3, 1]


@pytest.mark.parametrize(("args", "kwargs"), [([], {}), (["x", "y"], {}), (["x"], {"other": 1})])
def test_bind_names_the_operands_when_they_do_not_fit(args, kwargs):
    with pytest.raises(TypeError, match=r"aten.relu takes \(self\)"):
        schemas.bind("aten.relu", args, kwargs)
