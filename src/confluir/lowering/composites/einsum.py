"""Einsum, as a chain of batched matrix products. An equation that does not fit its operands raises ValueError."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from confluir.formula import Size, product

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class TensorKind(NamedTuple):
    """What differs between the frontends' tensors."""

    shape: Callable[[Any], Sequence[Size]]
    reshape: Callable[[Any, list[Size]], Any]
    diagonal: Callable[[Any, int, int], Any]
    same_size: Callable[[Size, Size], Size]


@dataclass(frozen=True)
class Term:
    """A tensor with a label for each dimension. Those under an ellipsis are numbered from its end."""

    kind: TensorKind
    x: Any
    labels: list[str]

    def size(self, label: str) -> Size:
        return self.kind.shape(self.x)[self.labels.index(label)]

    def ordered(self, labels: Sequence[str]) -> Any:
        return self.x.permute([self.labels.index(label) for label in labels])

    def summed_to(self, needed: Collection[str]) -> "Term":
        dims = [dim for dim, label in enumerate(self.labels) if label not in needed]
        return replace(self, x=self.x.sum(dims), labels=[n for n in self.labels if n in needed]) if dims else self

    def without_repeats(self) -> "Term":
        """The diagonal, wherever two dimensions have one label."""
        for second, label in enumerate(self.labels):
            if (first := self.labels.index(label)) != second:
                self.kind.same_size(self.size(label), self.kind.shape(self.x)[second])
                others = [other for dim, other in enumerate(self.labels) if dim not in (first, second)]
                return Term(self.kind, self.kind.diagonal(self.x, first, second), [*others, label]).without_repeats()
        return self


def einsum(kind: TensorKind, equation: str, operands: Sequence[Any]) -> Any:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands):
        raise ValueError(f"{equation!r} takes {len(texts)} tensors, got {len(operands)}")
    terms = [Term(kind, x, _labels(text, len(x.shape))) for x, text in zip(operands, texts, strict=True)]
    used = {label for term in terms for label in term.labels}
    if not arrow:
        output = "..." + "".join(sorted(label for label in used if inputs.count(label) == 1))
    wanted = _labels(output, None, sum(label.isdigit() for label in used))
    if len(set(wanted)) != len(wanted) or not used.issuperset(wanted):
        raise ValueError(f"the output {output!r} repeats a label, or has one that no input has")
    return sum_of_products(terms, wanted)


def sum_of_products(terms: Sequence[Term], wanted: Sequence[str]) -> Any:
    """Over all labels but the `wanted` ones, which are the result's dimensions."""
    total, *rest = (term.without_repeats() for term in terms)
    while rest:
        # Taking a term that shares the most labels next avoids needless outer products.
        overlaps = [len({*term.labels} & {*total.labels} - {*wanted}) for term in rest]
        other = rest.pop(overlaps.index(max(overlaps)))
        total = _contract(total, other, [*wanted, *(label for term in rest for label in term.labels)])
    return total.summed_to(wanted).ordered(wanted)


def _labels(text: str, rank: int | None, spare: int = 0) -> list[str]:
    """The ellipsis covers what is left of `rank`, or else `spare` dimensions."""
    if not (match := _TERM.fullmatch(text)):
        raise ValueError(f"{text!r} is not letters and one ellipsis")
    front, ellipsis, back = match.groups()
    covered = 0 if not ellipsis else spare if rank is None else rank - len(front) - len(back)
    labels = [*front, *map(str, range(covered, 0, -1)), *back]
    if rank is not None and len(labels) != rank:
        raise ValueError(f"the term {text!r} does not suit a tensor of rank {rank}")
    return labels


def _for_product(term: Term, other: Term, needed: Collection[str]) -> Term:
    """Without the dimensions that are broadcast, and summed over those that nothing else has."""
    kept = [n for n in term.labels if (term.size(n) != 1 or other.size(n) == 1 if n in other.labels else n in needed)]
    reduced = term.summed_to(kept)
    return replace(reduced, x=reduced.x.to(term.x.dtype))  # a sum widens integers


def _contract(a: Term, b: Term, needed: Collection[str]) -> Term:
    a = _for_product(a, b, needed)
    b = _for_product(b, a, needed)
    a = _for_product(a, b, needed)  # b may have dropped a label that only it shared
    kind = a.kind
    sizes = {n: kind.same_size(a.size(n), b.size(n)) for n in a.labels if n in b.labels}
    batch, inner = [n for n in sizes if n in needed], [n for n in sizes if n not in needed]
    rows, columns = ([n for n in term.labels if n not in sizes] for term in (a, b))
    sizes |= {n: a.size(n) for n in rows} | {n: b.size(n) for n in columns}

    def matrix(term: Term, *groups: list[str]) -> Any:
        flat = [*(sizes[n] for n in batch), *(product(sizes[n] for n in group) for group in groups)]
        return kind.reshape(term.ordered([*batch, *groups[0], *groups[1]]), flat)

    left, right, labels = matrix(a, rows, inner), matrix(b, inner, columns), [*batch, *rows, *columns]
    return Term(kind, kind.reshape(left @ right if inner else left * right, [sizes[n] for n in labels]), labels)
