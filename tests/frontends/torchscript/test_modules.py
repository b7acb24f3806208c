import copy
import enum
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, jit, nn
from torch.nn import functional

import confluir
from tests import scripting
from tests.helpers import assert_matches_eager, assert_same

slow = pytest.mark.slow


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.act(y)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.drop, self.head = nn.ModuleList([Block(), Block()]), nn.Dropout(), nn.Linear(48, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        x = functional.max_pool2d(x, 2)
        return self.head(self.drop(x.view(x.size(0), x.size(1) * (x.size(2) // 2) * 8))) * 0.5


@pytest.mark.parametrize(
    "way", ["traced file", *(pytest.param(x, marks=slow) for x in ("scripted", "traced", "frozen"))]
)
def test_a_network_with_a_dynamic_batch(way, tmp_path):
    model, x = Network().eval(), torch.randn(2, 3, 8, 8)
    source = scripting.trace(model, x) if "traced" in way else scripting.script(model)
    source = scripting.freeze(source) if way == "frozen" else source
    if "file" in way:
        source.save(path := tmp_path / "network.pt")
        source = path
    executable = confluir.compile(source, (x,), dynamic_shapes={"x": {0: "batch"}})
    for batch in (1, 2, 5):
        x = torch.randn(batch, 3, 8, 8)
        assert_same(executable(x=x), model(x).detach())


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(9, 8), nn.GRU(8, 8, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.encoder(self.gru(self.embed(x))[0])


@slow
def test_torchs_own_layers_with_a_dynamic_length():
    examples = [(torch.randint(9, (2, n)),) for n in (5, 3, 12)]
    assert_matches_eager(
        scripting.script(Layers().eval()), *examples[0], also=examples[1:], dynamic_shapes={"x": {1: "n"}}
    )


@slow
def test_a_recurrent_layer_on_its_own():
    layer, x = nn.LSTM(3, 4, 2, bidirectional=True), torch.randn(5, 2, 3)
    with torch.no_grad():
        assert_same(confluir.compile(layer, (x,), frontend="torchscript")(x), layer(x))


class Mode(enum.Enum):
    ADD = 1
    SCALE = 2


class Result(NamedTuple):
    value: Tensor
    sizes: tuple[int, list[int]]


@scripting.script
class Counter:
    def __init__(self, count: int):
        self.count = count

    def next(self):
        self.count += 1
        return self.count


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.mode, self.scales, self.extras = Mode.SCALE, {"a": 2.0, "b": -3.0}, [torch.randn(3), torch.randn(3)]
        self.first = self.second = nn.Linear(3, 3)

    def forward(self, inputs: dict[str, Tensor], pair: tuple[Tensor, int], mask: Tensor | None = None, gain: float = 2):
        counter, parts = Counter(pair[1]), [pair[0]]
        with torch.no_grad():
            for name, x in inputs.items():
                parts.append(x * self.scales[name] if self.mode == Mode.SCALE else x + 1)
        parts += [extra * counter.next() for extra in self.extras]
        future = scripting.fork(self.first, torch.cat(parts).view(-1, 3))
        y = self.second(scripting.wait(future))
        if mask is not None:
            y = y.masked_fill(mask, 0.0)
        return {"result": Result(y * gain, (-7 % 3 + -pair[1] // 2, list(y.shape[::-1])))}


def test_the_language():
    scripted = scripting.script(Language())
    arguments = ({"b": torch.randn(3), "a": torch.randn(3)}, (torch.randn(3), 5), torch.tensor([True, False, False]))
    result, expected = confluir.compile(scripted, arguments)(*arguments)["result"], scripted(*arguments)["result"]
    assert_same((result.value, result.sizes), (expected.value.detach(), expected.sizes))


def test_updates_in_place_reach_every_alias():
    def function(x, y):
        z = x * 2
        left, right = z.chunk(2, 1)
        alone, kept = torch.cat([z]), z.clone()
        left.add_(y)
        z.t()[3].zero_()
        alone -= 1
        y[0] = right[0]
        x.mul_(3).unsqueeze(0)[0, 1] += 1
        count = torch.tensor(2)
        count += 3
        half = torch.ones(2, dtype=torch.float16)
        half += y[1]
        return z + 0, right * 1, alone, kept, count, half, torch.any(z > 0, [0, 1])

    assert_matches_eager(scripting.script(function), torch.randn(2, 4), torch.randn(2, 2))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.last, self.calls, self.rate, self.seen_negative = torch.ones(3), 0, 1.0, False

    def forward(self, x):
        previous = self.last
        self.calls += 1
        self.last = x + previous
        if x.sum() < 0:
            self.seen_negative = True
            self.rate *= 0.5
        if self.calls % 2 == 0:
            self.total += x * self.rate
        return previous, self.total * 1, self.calls, self.seen_negative


def test_attributes_last_between_calls():
    scripted = scripting.script(nn.Sequential(Stateful()))
    executable, reference = confluir.compile(scripted, (torch.ones(3),)), copy.deepcopy(scripted)
    for sign in (1, 1, -1, 1, -1, -1):
        x = torch.rand(3) * sign
        assert_same(executable(x), reference(x))
    assert getattr(scripted, "0").calls == 0


class Normalizes(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        return (self.norm(x) if x.sum() > 0 else x * 1), self.norm.running_mean + self.norm.running_var


@slow
def test_running_statistics_are_updated_only_where_the_norm_runs():
    scripted = scripting.script(Normalizes())
    executable = confluir.compile(scripted, (torch.ones(4, 3),))
    for sign in (1, -1, 1):
        x = torch.rand(4, 3) * sign
        assert_same(executable(x), scripted(x))


class Shares(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.zeros(3), torch.zeros(3)

    def forward(self, x):
        self.a += x
        result, self.b = self.b * 1, self.a
        return result


def test_attributes_that_come_to_share_memory_are_refused():
    with pytest.raises(confluir.UnsupportedError, match="may share its memory"):
        confluir.capture(scripting.script(Shares()), (torch.ones(3),))


class Remembers(nn.Module):
    history: list[Tensor]

    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, x):
        self.history.append(x)
        return torch.stack(self.history).sum(0)

    @jit.export
    def doubled(self, x):
        return x * 2

    @jit.ignore
    def in_python(self, x: Tensor) -> Tensor:
        return x

    @jit.export
    def leaves_torchscript(self, x):
        return self.in_python(x)


def test_other_methods_and_what_is_refused():
    scripted, x = scripting.script(Remembers()), torch.randn(3)
    assert_matches_eager(scripted.doubled, x)
    with pytest.raises(confluir.UnsupportedError, match="'history' is read and then changed"):
        confluir.capture(scripted, (x,))
    with pytest.raises(confluir.UnsupportedError, match=r"test_modules.py:\d+: .* Python function in_python"):
        confluir.capture(scripted.leaves_torchscript, (x,))


def test_mistakes_are_named(tmp_path):
    linear = nn.Linear(3, 2)
    torch.save(linear.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(confluir.CompileError, match=r"not a module saved by torch\.jit\.save"):
        confluir.capture(tmp_path / "weights.pt", (torch.ones(3),))
    with pytest.raises(confluir.InputError, match="missing a required argument: 'input'"):
        confluir.capture(scripting.script(linear))
    with pytest.raises(confluir.InputError, match="input 'input': expected Tensor, got int"):
        confluir.capture(scripting.script(linear), (1,))
    with pytest.raises(confluir.CompileError, match=r"aten\.linear at .* failed"):
        confluir.capture(linear, (torch.ones(2, 4),), frontend="torchscript")
    with pytest.raises(confluir.CompileError, match=r"torch\.jit\.script failed"):
        confluir.capture(lambda *x: x, (torch.ones(3),), frontend="torchscript")
    with pytest.raises(confluir.InputError, match="torchscript"):
        confluir.capture(scripting.script(linear), (torch.ones(3),), frontend="export")
