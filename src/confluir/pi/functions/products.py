"""Products of tensors. Each contraction becomes one matrix product."""

import string
from typing import Any

from confluir.pi.core.arguments import require_rank, require_tensor
from confluir.pi.core.errors import require
from confluir.pi.core.ops import aten
from confluir.pi.core.sizes import Size, demand_equal
from confluir.pi.core.symbolic import is_integer, unwrap
from confluir.pi.core.tensor import Tensor

# A dimension's label is a letter, or for those under an ellipsis its distance from the last of them.
Labelled = tuple[Tensor, list[Any]]


def _labels(term: str, rank: int | None, hidden: int = 0) -> list[Any]:
    before, dots, after = term.partition("...")
    require(set(before + after) <= set(string.ascii_letters), f"einsum: {term!r} is not letters and one ellipsis")
    hidden = hidden if rank is None else rank - len(before + after)
    require(hidden >= 0 if dots else rank is None or not hidden, f"einsum: {term!r} does not fit a rank of {rank}")
    return [*before, *(range(-hidden, 0) if dots else ()), *after]


def _simplified(x: Tensor, labels: list[Any], needed: set[Any]) -> Labelled:
    """Takes the diagonal where a label repeats, and sums over the labels that nothing else needs."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        demand_equal(x.shape[second], x.shape[first], f"einsum: the second size of {repeated[0]!r}")
        x = x.diagonal(0, first, second)
        labels = [label for dim, label in enumerate(labels) if dim not in (first, second)] + repeated[:1]
    if summed := [dim for dim, label in enumerate(labels) if label not in needed]:
        x = x.sum(summed)
    return x, [label for label in labels if label in needed]


def _contracted(left: Labelled, right: Labelled, needed: set[Any]) -> Labelled:
    (a, first), (b, second) = _simplified(*left, needed | set(right[1])), _simplified(*right, needed | set(left[1]))
    batch = [label for label in first if label in second and label in needed]
    inner = [label for label in first if label in second and label not in needed]
    rows, columns = [x for x in first if x not in second], [x for x in second if x not in first]
    sizes = dict(zip(first, a.shape, strict=True))
    for label, size in zip(second, b.shape, strict=True):
        if unwrap(sizes.setdefault(label, size)) == 1:
            sizes[label] = size
        elif unwrap(size) != 1:
            demand_equal(size, sizes[label], f"einsum: the size of {label!r}")

    def grouped(x: Tensor, labels: list[Any], *groups: list[Any]) -> Tensor:
        x = x.permute([labels.index(label) for group in (batch, *groups) for label in group])
        x = x.expand([*x.shape[: len(batch)], *(sizes[label] for group in groups for label in group)])
        return x.reshape([*x.shape[: len(batch)], *(Size(sizes[label] for label in group).numel() for group in groups)])

    a, b = grouped(a, first, rows, inner), grouped(b, second, inner, columns)
    labels = batch + rows + columns
    return (a @ b if inner else a * b).reshape([sizes[label] for label in labels]), labels


def einsum(equation: str, *operands: Any) -> Tensor:
    require(isinstance(equation, str), "einsum: expected an equation such as 'ij,jk->ik'")
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    require(len(terms) == len(tensors), f"einsum: {equation!r} takes {len(terms)} tensors, got {len(tensors)}")
    parts = [(x, _labels(term, require_tensor(x, "einsum").ndim)) for x, term in zip(tensors, terms, strict=True)]
    every = [label for _, labels in parts for label in labels]
    hidden = len({label for label in every if isinstance(label, int)})
    output = (
        output if arrow else "..." + "".join(sorted(x for x in every if isinstance(x, str) and every.count(x) == 1))
    )
    wanted = _labels(output, None, hidden)
    require(set(wanted) <= set(every) and len(set(wanted)) == len(wanted), f"einsum: {output!r} cannot be the result")
    while len(parts) > 1:
        parts[:2] = [_contracted(parts[0], parts[1], {*wanted, *(x for _, labels in parts[2:] for x in labels)})]
    result, labels = _simplified(*parts[0], set(wanted))
    return result.permute([labels.index(label) for label in wanted])


def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    ours, theirs = (range(a.ndim - dims, a.ndim), range(dims)) if is_integer(dims) else dims
    shared = {b._axis(second): a._axis(first) for first, second in zip(ours, theirs, strict=True)}
    left, right = list(range(a.ndim)), [shared.get(dim, a.ndim + dim) for dim in range(b.ndim)]
    return _contracted((a, left), (b, right), set(left) ^ set(right))[0]


def inner(input: Tensor, other: Tensor) -> Tensor:
    return tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else input * other


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    for x in (input, vec2):
        require_rank(x, [1], "outer")
    return input.unsqueeze(1) * vec2


def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    first, second = ([1] * (rank - x.ndim) + list(x.shape) for x in (input, other))
    a = input.reshape([size for own in first for size in (own, 1)])
    b = other.reshape([size for own in second for size in (1, own)])
    return (a * b).reshape([m * n for m, n in zip(first, second, strict=True)])


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        dim = next((axis for axis, size in enumerate(input.shape) if size == 3), -1)
    for x in (input, other):
        demand_equal(x.size(dim), 3, f"cross: the size of dimension {dim}")
    return input.roll(-1, dim) * other.roll(1, dim) - input.roll(1, dim) * other.roll(-1, dim)


def matrix_power(input: Tensor, n: int) -> Tensor:
    require(n >= 0, "matrix_power: negative powers need an inverse, which is not supported")
    if n == 0:
        return aten.ones(input.shape[:-1], dtype=input.dtype).diag_embed()
    half = matrix_power(input @ input, n // 2) if n > 1 else None
    return input.clone() if half is None else half @ input if n % 2 else half
