import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import confluir
import confluir.lazy
from confluir.dynamo import segment
from confluir.frontends.lazy.trace import Trace
from tests.dynamo.writes import ROUTES, large_layer
from tests.helpers import assert_same


def assert_as_in_eager(function, *inputs, **options):
    """Results, inputs and the state of the generator. Returns the block's statistics."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    torch.manual_seed(1)
    expected = function(*theirs), theirs, torch.get_rng_state()
    torch.manual_seed(1)
    with confluir.lazy.tracing(**{"fallback": False, **options}) as statistics:
        result = function(*ours)
    assert_same((result, ours, torch.get_rng_state()), expected)
    return statistics


def test_nothing_runs_until_a_value_is_needed():
    x = torch.arange(4.0)
    with confluir.lazy.tracing() as statistics:
        y = (x * 3 + 1).view(2, 2).mT
        assert (y.shape, y.stride(), type(y), statistics.runs) == ((2, 2), (1, 2), torch.Tensor, 0)
        assert x[1].item() == 1
        assert statistics.runs == 0
        assert y.tolist() == [[1, 7], [4, 10]]
        assert statistics.runs == 1


def test_every_way_of_reading_a_value():
    def saved(x):
        torch.save(x, file := io.BytesIO())
        file.seek(0)
        return torch.load(file)

    readers = [
        *(torch.Tensor.tolist, torch.Tensor.numpy, np.asarray, np.from_dlpack, copy.deepcopy, saved, repr, str),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: (x[0].item(), float(x[1]), f"{x[0]:.1f}"),
        lambda x: "yes" if x[0] else "no",
        lambda x: range(9)[x[0]],
        lambda x: torch.tensor([x[1], x[0]]),
        lambda x: torch.Tensor([x[1], x[0]]),
        lambda x: torch.arange(9)[[x[1], x[0]], ...],
        lambda x: torch.arange(9).tensor_split(x),
        lambda x: torch.equal(x, torch.tensor([3, 5])),
    ]
    start = torch.tensor([2, 4])
    expected = [repr(read(start + 1)) for read in readers]
    with confluir.lazy.tracing(fallback=False):
        assert [repr(read(start + 1)) for read in readers] == expected


def test_views_and_updates():
    def function(x, wide):
        y = x.exp()
        row, odd, diagonal = y[1], y.view(-1)[1::2], y[:3, :3].diagonal()
        before = y + 0
        row.mul_(2)
        diagonal.zero_()
        y.mT[2:].add_(odd.sum())
        wide[:, ::2].sub_(y)
        x.t_().clamp_(min=0)
        torch.add(before, 1, out=before)
        return y, row, odd, before, y.unfold(1, 2, 1) * 1, y[0].expand(2, 5) + 1, y[:0].sum(), wide.sum()

    assert_as_in_eager(function, torch.randn(3, 5), torch.randn(3, 10))


@pytest.mark.slow
def test_complex_views():
    def function(x):
        z = torch.fft.fft(torch.view_as_complex(x + 1))
        z.imag.mul_(2)
        return z.real + 1, torch.view_as_real(z * z.conj())

    assert_as_in_eager(function, torch.randn(4, 2))


@pytest.mark.slow
def test_offload(monkeypatch):
    built, build = [], segment.build
    monkeypatch.setattr(segment, "build", lambda *args, **kw: built.append(build(*args, **kw)) or built[-1])
    assert_as_in_eager(F.conv2d, torch.randn(1, 8, 9, 9), torch.randn(16, 8, 3, 3), offload="onednn")
    assert [len(executable.report.offloaded) for executable in built] == [1]


@pytest.mark.slow
def test_compiling_inside_the_block():
    assert_as_in_eager(lambda x: confluir.compile(nn.Linear(3, 3), (x,))(x + 1).relu(), torch.randn(3))


def test_memory_that_numpy_shares():
    buffer, results = np.zeros(3, "f"), []
    shared = torch.from_numpy(buffer)
    with confluir.lazy.tracing():
        for value in (1, 2):
            buffer[:] = value
            results.append(shared * 10)
        shared.add_(5)
        assert buffer.tolist() == [7] * 3
    assert [x.tolist() for x in results] == [[10] * 3, [20] * 3]


@pytest.mark.parametrize("route", ROUTES)
@torch.no_grad()
def test_a_weight_that_is_written_before_the_trace_runs(route, tmp_path):
    model, x = large_layer(), torch.ones(2, 100)
    elements = route(model.weight, tmp_path)

    def function():
        results = []
        for value in (1, 2, 2):
            elements[7] = value
            results.append(model(x))
        elements[7] = 3
        return results

    assert_as_in_eager(function)


def test_an_update_of_memory_that_others_hold_is_made_at_once():
    owned, array = torch.zeros(2), np.zeros(2, "f")
    with confluir.lazy.tracing():
        nn.Parameter(torch.from_numpy(array), requires_grad=False).add_(1)
        assert array.tolist() == [1, 1]
        exported = np.from_dlpack(owned)
        owned.add_(1)
        assert exported.tolist() == [1, 1]


def test_a_large_table_is_read_at_once():
    table = np.ones((2000, 1000), "f")
    with confluir.lazy.tracing(fallback=False) as statistics:
        rows = torch.from_numpy(table)[torch.tensor([1, 5])]
        assert statistics.runs == 1
        table[:] = 0
    assert rows.sum() == 2000


def test_a_bug_is_not_hidden_by_falling_back(monkeypatch):
    monkeypatch.setattr(Trace, "_blanks", None)
    with pytest.raises(TypeError, match="not callable"), confluir.lazy.tracing():
        torch.ones(11, 13).sinh().tolist()


def test_a_training_loop_with_adam_stops_compiling():
    def train(model, x, labels):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(8):
            part = slice(step * 4, step * 4 + 4)
            optimizer.zero_grad()
            F.cross_entropy(model(x[part]), labels[part]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            yield

    layers = (
        nn.Conv1d(2, 4, 3, bias=False),
        nn.BatchNorm1d(4),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    model, data = nn.Sequential(*layers), (torch.randn(32, 2, 6), torch.randint(3, [32]))
    reference = copy.deepcopy(model)
    torch.manual_seed(1)
    list(train(reference, *data))
    torch.manual_seed(1)
    with confluir.lazy.tracing(fallback=False) as statistics:
        counts = [(statistics.compiles, statistics.runs) for _ in train(model, *data)]
    assert_same(model.state_dict(), reference.state_dict())
    assert counts[2][0] == counts[-1][0] > 0
    assert counts[-1][1] - counts[-2][1] == 2


def test_a_number_that_changes_becomes_an_input_across_blocks():
    x, compiles = torch.arange(7), []
    for step in range(5):
        with confluir.lazy.tracing(fallback=False) as statistics:
            y = (x + step) * (0.5 - step)
        assert_same(y, (x + step) * (0.5 - step))
        compiles.append(statistics.compiles)
    assert compiles == [1, 1, 0, 0, 0]


def test_values_are_ready_inside_the_backward_pass():
    seen, x = [], torch.ones(2, requires_grad=True)
    with confluir.lazy.tracing():
        y = x * 2
        y.register_hook(lambda gradient: seen.append(gradient.tolist()))
        (y * y).sum().backward()
    assert seen == [[4, 4]]


def test_inference_mode_and_nested_blocks():
    layer = nn.Linear(3, 3)

    def function(x):
        with torch.inference_mode():
            y = layer(x).reshape(-1).softmax(0)
        with confluir.lazy.tracing():
            return y * 2

    assert assert_as_in_eager(function, torch.randn(2, 3)).runs == 1


def test_unsupported_ops_run_in_eager_with_one_warning():
    def function(x):
        return [torch.multinomial(torch.linalg.eigvals(x + 1).real.tanh(), 1) * 2 for _ in range(2)]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_as_in_eager(function, torch.eye(2) * 3, fallback=True)
    (message,) = [str(warning.message) for warning in caught]
    assert f"aten.linalg_eig at {__file__}:" in message
    assert "multinomial" in message
    with pytest.raises(confluir.UnsupportedError, match="linalg_eig"):
        assert_as_in_eager(function, torch.eye(2) * 3)


def test_errors_lose_nothing_else():
    x, index = torch.arange(3.0), torch.tensor([7])
    with confluir.lazy.tracing():
        with pytest.raises(RuntimeError, match="must match the size"):
            x + torch.ones(4)
        x.add_(1)
        good, bad = x * 2, x[index]
        with pytest.raises(IndexError, match=f"got 7.*{__file__}"):
            confluir.lazy.flush()
    assert_same((x, good, bad), (torch.tensor([1.0, 2, 3]), torch.tensor([2.0, 4, 6]), torch.tensor([torch.nan])))
    with pytest.raises(ZeroDivisionError), confluir.lazy.tracing():
        x.add_(1)
        raise ZeroDivisionError
    assert x.tolist() == [2, 3, 4]


def test_workers_of_a_data_loader_run_eagerly():
    with confluir.lazy.tracing():
        data = torch.utils.data.TensorDataset(torch.arange(4.0) * 2)
        batches = [x for (x,) in torch.utils.data.DataLoader(data, 2, num_workers=1)]
    assert torch.cat(batches).tolist() == [0, 2, 4, 6]


def test_quantized_results_are_left_to_eager():
    def source(x):
        return torch.quantize_per_tensor(x * 2, 0.1, 0, torch.qint8).dequantize()

    x = torch.randn(5)
    with pytest.warns(UserWarning, match="quantize_per_tensor"), confluir.lazy.tracing():
        result = source(x)
    assert_same(result, source(x))
