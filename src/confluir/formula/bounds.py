"""Upper bounds that leave some symbols out, for memory that is set aside before their values are known."""

from collections.abc import Collection

from confluir.formula.algebra import Atom, Operation, Size, Symbol, is_nonnegative, maximum, minimum, terms


def largest(size: Size, unknown: Collection[Symbol]) -> Size | None:
    """At least `size`, whatever the unknown symbols are; None if there is no such bound. Factors count as sizes."""
    total: Size = 0
    for factors, scale in terms(size):
        term: Size = scale
        for atom in factors:
            if atom.free.isdisjoint(unknown):
                term *= atom.formula
            elif scale < 0 and is_nonnegative(atom.formula):
                term = 0
            elif scale > 0 and (bound := _largest_atom(atom, unknown)) is not None:
                term *= maximum(bound, 0)
            else:
                return None
        total += term
    return total


def _largest_atom(atom: Atom, unknown: Collection[Symbol]) -> Size | None:
    if not isinstance(atom, Operation):
        high = atom.extreme(upper=True)
        return None if high is None else largest(high, unknown)
    left, right = largest(atom.left, unknown), largest(atom.right, unknown)
    if atom.name == "min":
        return left if right is None else right if left is None else minimum(left, right)
    if atom.name == "max":
        return None if left is None or right is None else maximum(left, right)
    if atom.name == "%":
        return right
    return left if left is None or right != atom.right else left // atom.right
