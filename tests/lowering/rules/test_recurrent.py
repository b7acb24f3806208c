import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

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


@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {"proj_size": 2}), (nn.GRU, {}), (nn.RNN, {"bias": False, "batch_first": True})]
)
def test_both_directions_share_a_loop(kind, options):
    hidden = sample(2, 6, options.get("proj_size", 5))
    states = (hidden, sample(2, 6, 5)) if kind is nn.LSTM else hidden
    executable = assert_matches_eager(kind(3, 5, bidirectional=True, **options), sample(6, 6, 3), states)
    assert [kernel.kind for kernel in executable.report.kernels].count("for") == 1


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_program_that_was_exported_elsewhere():
    layer, x = torch.nn.LSTM(3, 5), sample(3, 2, 3)
    with torch.no_grad():
        torch.testing.assert_close(confluir.compile(torch.export.export(layer, (x,)))(x), layer(x))


@pytest.mark.slow
def test_packed_sequences_with_dynamic_sizes():
    lstm = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True)

    def encode(x, lengths):
        output, states = lstm(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return output.data, output.batch_sizes, rnn.pad_packed_sequence(output, True, padding_value=-1), states

    batch, steps = (torch.export.Dim(name, min=2) for name in ("batch", "steps"))
    other = torch.randn(4, 7, 3), torch.tensor([1, 5, 5, 2])
    other[0][0, 1:] = torch.nan  # padding is never read
    example, shapes = (torch.randn(3, 5, 3), torch.tensor([2, 5, 3])), [{0: batch, 1: steps}, {0: batch}]
    executable = assert_matches_eager(encode, *example, dynamic_shapes=shapes, also=[other])
    for lengths in ([2, 0, 3], [2, 6, 3]):
        with pytest.raises(confluir.InputError, match="lengths must be"):
            executable(example[0], torch.tensor(lengths))


@pytest.mark.slow
def test_packed_sequences_with_a_first_state_and_a_total_length():
    gru = nn.GRU(3, 4)

    def encode(x, state):
        output, state = gru(rnn.pack_padded_sequence(x, [4, 2, 1]), state)
        return rnn.pad_packed_sequence(output, total_length=6), state

    assert_matches_eager(encode, torch.randn(5, 3, 3), torch.randn(1, 3, 4))


@pytest.mark.slow
def test_a_total_length_beside_lengths_that_are_data():
    def pad_again(x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return [rnn.pad_packed_sequence(packed, True, total_length=total) for total in (x.shape[1], 5)]

    x, shapes = torch.randn(2, 7, 3), [{1: torch.export.Dim("steps", min=2)}, None]
    others = [(x[:, :3], torch.tensor([1, 2])), (x, torch.tensor([5, 1]))]
    executable = assert_matches_eager(pad_again, x, torch.tensor([2, 4]), dynamic_shapes=shapes, also=others)
    with pytest.raises(confluir.InputError, match="total_length must be"):
        executable(x, torch.tensor([6, 1]))


def test_a_packed_sequence_as_an_argument():
    packed = rnn.pack_sequence([torch.randn(length, 3) for length in (2, 4, 1)], enforce_sorted=False)
    assert_matches_eager(nn.RNN(3, 4, bidirectional=True), packed)
