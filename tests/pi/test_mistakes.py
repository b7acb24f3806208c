"""What PyTorch rejects, pi rejects too: with the same built-in exception, and at the user's line."""
# ruff: noqa: E501

import pytest

import confluir
from confluir import pi
from tests.pi.twins import INPUTS, Case

MISTAKES = """
    x + w; x @ x; x @ w.double(); x.mm(t); t.bmm(t.mT[:1]); v.dot(x); x.view(5, -1); x.view(-1, -1); x.reshape(13); t.t()
    x.sum(2); x.sum((0, 0)); x.transpose(0, 2); x.unsqueeze(4); x.permute(0); x.permute(0, 0); x.expand(4, 4); x.size(2)
    x[3]; x[0, 0, 0]; x[:, ::-1]; x[p]; x[m.T]; x[ids, labels[:2]]; x.narrow(1, 3, 2); x.split([1, 1]); x.repeat(2)
    torch.cat([x, w]); torch.cat([x, v]); torch.cat([]); torch.stack([x, w]); torch.zeros(-1); torch.arange(3, 0)
    i.mean(); i.softmax(0); i.var(); i ** -1; m - m; -m; x & x; ~x; torch.where(x, x, y); x.masked_fill(i, 0); x.clamp()
    i.add_(0.5); i.div_(2); v.add_(x); v.expand(3, 4).add_(1); x.copy_(w); x[:1].mul_(y); i.add(i, alpha=0.5)
    x.gather(0, p); x.gather(0, labels); x.gather(1, ids.repeat(2, 1)); x.index_select(0, ids); x.scatter(1, ids, i)
    x.topk(5); x.item(); x[:0].amax(0); x.div(y, rounding_mode="up"); x.add("a"); x.sum(dims=1); torch.sin(1.0)
    i + 2**70; h.masked_fill(m, -1e9); torch.full((1,), 300, dtype=torch.uint8); i.fill_(math.inf)
    torch.einsum("ij,jk", x, x); torch.einsum("ijk", x); torch.einsum("ij->k", x); x.unflatten(1, (3, -1)); x.flatten(1, 0)
    nn.Linear(5, 2)(x); nn.Linear(4, 2)(i); nn.Conv2d(3, 2, 1)(img); nn.Conv2d(4, 2, 9)(img); nn.Conv2d(4, 2, 1)(x)
    nn.Conv2d(4, 3, 1, groups=2); nn.Conv1d(4, 4, 3, 2, "same"); F.conv2d(img, img, v); F.max_pool2d(img, 2, padding=2)
    nn.BatchNorm2d(4)(line); nn.BatchNorm2d(3).eval()(img); nn.BatchNorm1d(4)(x[:1]); nn.LayerNorm(3)(x); nn.GroupNorm(3, 4)
    nn.LayerNorm(1)(x); nn.Embedding(4, 2)(x); F.gelu(i); F.gelu(x, approximate="fast"); F.dropout(x, 2); F.glu(x, 0)
    F.pad(x, (1,)); F.pad(line, (9, 0), "reflect"); F.interpolate(img); F.interpolate(line, 2, mode="bilinear")
    nn.LSTM(4, 2)(seq); nn.GRU(8, 2)(seq, t); nn.MultiheadAttention(8, 3); nn.MultiheadAttention(8, 2)(seq, memory, memory)
    F.cross_entropy(x, ids); F.mse_loss(x, y, reduction="all"); F.binary_cross_entropy(p, v); F.pixel_shuffle(img, 3)
"""


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("code", [code.strip() for code in MISTAKES.replace("\n", ";").split(";") if code.strip()])
def test_a_mistake(code):
    case = Case(code)
    with pytest.raises(Exception) as theirs:
        case.expected(None, INPUTS)
    kinds = (
        (IndexError,)
        if theirs.type is IndexError and "out of" in str(theirs.value)
        else (RuntimeError, IndexError, TypeError)
    )
    with pytest.raises(kinds) as at_once:
        case.run(pi, None, {name: pi.from_numpy(INPUTS[name]) for name in case.inputs})
    with pytest.raises(confluir.Error) as captured:
        confluir.capture(
            lambda inputs: case.run(pi, None, inputs), [{n: INPUTS[n] for n in case.inputs}], frontend="pi"
        )
    assert f"{code}:1" in str(at_once.value)
    assert f"{code}:1" in str(captured.value)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("a = x.t() + 1; b = a.reshape(-1); b.zero_(); a + 1", "depends, in PyTorch, on whether"),
        ("a = x.t() + 1; b = a.contiguous(); a.zero_(); b + 1", "depends, in PyTorch, on whether"),
        ("(x.t() + 1).stride()", "not known"),
        ("x[1:].as_strided((2,), (1,))", "where the tensor lies"),
        ("x.cuda()", "only the device 'cpu'"),
        ("x.sum().backward()", "no gradients"),
        ("torch.tensor(1j)", "complex"),
        ("torch.set_default_dtype(torch.float64)", "always float32"),
    ],
)
def test_what_would_differ_silently_is_refused(code, message):
    with pytest.raises(confluir.UnsupportedError, match=message):
        Case(code).run(pi, None, {"x": pi.from_numpy(INPUTS["x"])})
