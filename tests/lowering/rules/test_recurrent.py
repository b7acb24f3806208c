import pytest
import torch

import confluir
from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample

LAYERS = {
    "lstm": lambda: torch.nn.LSTM(3, 5, num_layers=2, bidirectional=True, batch_first=True),
    "projecting lstm": lambda: torch.nn.LSTM(3, 5, proj_size=2, bias=False),
    "gru": lambda: torch.nn.GRU(3, 5),
    "rnn": lambda: torch.nn.RNN(3, 5, nonlinearity="relu"),
}

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize("name", LAYERS)
def test_dynamic_batch_and_length(name):
    others = [(sample(7, 2, 3),), (sample(1, 1, 3),)]
    assert_matches_eager(LAYERS[name](), sample(2, 4, 3), dynamic_shapes=({0: "first", 1: "second"},), also=others)


def test_static_length_with_a_given_state():
    assert_matches_eager(torch.nn.GRU(3, 5, bidirectional=True), sample(3, 2, 3), sample(2, 2, 5))


def test_a_long_sequence_is_not_unrolled():
    executable = assert_matches_eager(torch.nn.RNN(3, 5), sample(300, 3))
    assert len(executable.report.kernels) < 10


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_program_that_was_exported_elsewhere():
    layer, x = torch.nn.LSTM(3, 5), sample(3, 2, 3)
    with torch.no_grad():
        torch.testing.assert_close(confluir.compile(torch.export.export(layer, (x,)))(x), layer(x))
