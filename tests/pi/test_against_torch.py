"""The same code under torch and under pi."""

import inspect
import re

import pytest

from confluir import pi
from tests.pi import layer_cases, tensor_cases
from tests.pi.twins import assert_same_at_once, assert_same_compiled, groups

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

CASES = tensor_cases.ALL + layer_cases.ALL


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case)[:70])
def test_computed_at_once(case):
    assert_same_at_once(case)


@pytest.mark.slow
@pytest.mark.parametrize("group", groups(CASES, 10), ids=lambda group: str(group[0])[:40])
def test_compiled(group):
    assert_same_compiled(group)


def test_a_sample_compiled():
    assert_same_compiled(tensor_cases.IN_PLACE[:5] + tensor_cases.INDEXING[-2:] + layer_cases.ALL[::12])


@pytest.mark.parametrize(("namespace", "prefix"), [(pi.nn, "nn"), (pi.nn.functional, "F")])
def test_no_layer_or_function_goes_untested(namespace, prefix):
    offered = {name for name, item in vars(namespace).items() if name[0] != "_" and not inspect.ismodule(item)}
    tested = set(re.findall(rf"\b{prefix}\.(\w+)", " ".join(map(str, CASES))))
    assert offered - tested <= {"Module", "Buffer", "gumbel_softmax"}  # see test_module.py and test_random.py


def test_local_response_norm_of_nothing_keeps_the_dtype():
    result = pi.nn.functional.local_response_norm(pi.zeros(0, 1, 2, dtype=pi.int64), 1)
    assert (tuple(result.shape), result.dtype) == ((0, 1, 2), pi.int64)
