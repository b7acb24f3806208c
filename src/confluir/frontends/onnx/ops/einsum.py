"""Einsum, as a chain of batched matrix products."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from confluir.formula import Size, product
from confluir.frontends.onnx.registry import converts
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, emit

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a label for each dimension. Those under an ellipsis are numbered from its end."""

    x: Tensor
    labels: list[str]

    def size(self, label: str) -> Size:
        return self.x.shape[self.labels.index(label)]

    def ordered(self, labels: Sequence[str]) -> Tensor:
        return self.x.permute([self.labels.index(label) for label in labels])

    def summed_to(self, needed: Collection[str]) -> "_Term":
        dims = [dim for dim, label in enumerate(self.labels) if label not in needed]
        return _Term(self.x.sum(dims).to(self.x.dtype), [n for n in self.labels if n in needed]) if dims else self


def _labels(text: str, rank: int | None, spare: int = 0) -> list[str]:
    """The ellipsis covers what is left of `rank`, or else `spare` dimensions."""
    if not (match := _TERM.fullmatch(text)):
        raise ValueError(f"{text!r} is not a term")
    front, ellipsis, back = match.groups()
    covered = 0 if not ellipsis else spare if rank is None else rank - len(front) - len(back)
    labels = [*front, *map(str, range(covered, 0, -1)), *back]
    if rank is not None and len(labels) != rank:
        raise ValueError(f"the term {text!r} does not suit a tensor of rank {rank}")
    return labels


def _without_repeats(x: Tensor, labels: list[str]) -> _Term:
    for label in sorted(set(labels)):
        while len(dims := [dim for dim, other in enumerate(labels) if other == label][:2]) == 2:
            shapes.same_size(*(x.shape[dim] for dim in dims))
            x, labels = emit("diagonal", x, 0, *dims), [*(n for dim, n in enumerate(labels) if dim not in dims), label]
    return _Term(x, labels)


def _contract(a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    # A dimension of 1 that is broadcast is as good as absent.
    a = a.summed_to([n for n in a.labels if n not in b.labels or a.size(n) != 1 or b.size(n) == 1])
    b = b.summed_to([n for n in b.labels if n not in a.labels or b.size(n) != 1 or a.size(n) == 1])
    a, b = a.summed_to([*needed, *b.labels]), b.summed_to([*needed, *a.labels])
    sizes = {n: shapes.same_size(a.size(n), b.size(n)) for n in a.labels if n in b.labels}
    batch, inner = [n for n in sizes if n in needed], [n for n in sizes if n not in needed]
    rows, columns = ([n for n in term.labels if n not in sizes] for term in (a, b))
    sizes |= {n: a.size(n) for n in rows} | {n: b.size(n) for n in columns}

    def matrix(term: _Term, *groups: list[str]) -> Tensor:
        flat = [*(sizes[n] for n in batch), *(product(sizes[n] for n in group) for group in groups)]
        return term.ordered([*batch, *groups[0], *groups[1]]).reshape(flat)

    left, right, labels = matrix(a, rows, inner), matrix(b, inner, columns), [*batch, *rows, *columns]
    return _Term((left @ right if inner else left * right).reshape([sizes[n] for n in labels]), labels)


@converts("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    pairs = zip(operands, inputs.split(","), strict=True)
    terms = [_without_repeats(ops.widen(x), _labels(text, x.rank)) for x, text in pairs]
    used = {label for term in terms for label in term.labels}
    if not arrow:
        output = "..." + "".join(sorted(label for label in used if inputs.count(label) == 1))
    wanted = _labels(output, None, sum(label.isdigit() for label in used))
    if len(set(wanted)) != len(wanted) or not used.issuperset(wanted):
        raise ValueError(f"the output {output!r} repeats a label, or has one that no input has")
    while len(terms) > 1:
        first = terms.pop(0)
        # Taking a term that shares the most labels next avoids needless outer products.
        other = terms.pop(max(range(len(terms)), key=lambda n: len({*terms[n].labels} & {*first.labels} - {*wanted})))
        terms.insert(0, _contract(first, other, [*wanted, *(label for term in terms for label in term.labels)]))
    return terms[0].summed_to(wanted).ordered(wanted).to(operands[0].dtype)
