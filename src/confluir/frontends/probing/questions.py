"""The variations of a call that are tried, and the assumption that is recorded for each that makes a difference."""

import itertools
from collections import UserDict, namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from confluir.frontends.call import Variation
from confluir.frontends.dynamic import Requests
from confluir.frontends.probing.rehearsals import Rehearsals, Verdict
from confluir.runtime.adapters import as_it_is
from confluir.runtime.assumptions import ContainerClass, Identity, KeyOrder, NotAWeight, fields_of
from confluir.runtime.digests import digest_of
from confluir.runtime.tree import Parts, Path, Tree

Group = tuple[Path, ...]

_OTHER_CLASS: dict[type, Callable[[Any], Any]] = {tuple: list, list: tuple, dict: UserDict}
_SMALL_PROGRAM, _MAX_PAIRS = 60, 10  # in steps; and how many pairs of its arguments are tried regardless


def key_orders(rehearsals: Rehearsals, held_to_class: Sequence[ContainerClass]) -> tuple[KeyOrder, ...]:
    call = rehearsals.call
    keys, parts = call.key_orders, Parts(call.trees, call.arguments)

    def matter(paths: Sequence[Path]) -> bool:
        # Reversing changes the order of every pair, but leaves the key in the middle where it is.
        variations = [{path: keys[path][::-1] for path in paths}]
        if rotated := {path: (*keys[path][1:], keys[path][0]) for path in paths if len(keys[path]) > 2}:
            variations.append(rotated)
        return any(rehearsals.judge(Variation(orders=orders)) is not Verdict.SAME for orders in variations)

    # An object of a given class has its attributes in the order in which that sets them.
    settled = {each.path for each in held_to_class if not isinstance(parts[each.path], Mapping | SimpleNamespace)}
    candidates = [path for path in keys if len(keys[path]) > 1 and path not in settled]
    return tuple(KeyOrder(path, keys[path]) for path in _culprits(rehearsals, candidates, matter))


def classes(rehearsals: Rehearsals) -> tuple[ContainerClass, ...]:
    call, edited = rehearsals.call, dict(rehearsals.reference.outputs.edits)
    parts, trees = Parts(call.trees, call.arguments), dict(call.walk())
    containers = [path for path, tree in trees.items() if tree.kind in ("tuple", "list", "dict")]
    builtin = [path for path in containers if type(parts[path]) in _OTHER_CLASS]
    edited_lists = [path for path in builtin if path in edited and trees[path].kind == "list"]

    def judge(paths: Sequence[Path], stand_in: Callable[[Any], Any]) -> Verdict:
        return rehearsals.judge(Variation(classes=dict.fromkeys(paths, stand_in)))

    def matter(paths: Sequence[Path]) -> bool:
        # Where the source itself fails on the other class, there is no result to get wrong.
        verdict = judge(paths, lambda plain: _OTHER_CLASS[type(plain)](plain))
        return verdict is Verdict.DIFFERS or (verdict is Verdict.FAILS and len(paths) > 1)

    strict = edited_lists + _culprits(rehearsals, [path for path in builtin if path not in edited_lists], matter)
    found = [ContainerClass(path, type(parts[path]).__name__) for path in strict]
    for cls in dict.fromkeys(type(parts[path]) for path in containers if path not in builtin):
        paths, fields = [path for path in containers if type(parts[path]) is cls], fields_of(cls)
        is_object = trees[paths[0]].kind == "dict" and not issubclass(cls, Mapping)
        verdict = judge(paths, _namespace if is_object else as_it_is)
        if verdict is not Verdict.SAME:
            needs_name = not fields or judge(paths, _named_tuple(fields)) is not Verdict.SAME
            name = cls.__name__ if needs_name else None
            found += [ContainerClass(path, name, fields, or_plain=verdict is Verdict.FAILS) for path in paths]
    return tuple(found)


def identities(rehearsals: Rehearsals, requests: Requests) -> tuple[Identity, ...]:
    call, reference = rehearsals.call, rehearsals.reference
    found = [Identity((first, path), "one object") for path, first in call.variation.same.items()]
    found += _apart_from_edited(dict(call.walk()), [path for path, _ in reference.outputs.edits])

    groups = _lookalikes(rehearsals, requests)
    all_agree = not groups or rehearsals.judge(_merging(groups)) is Verdict.SAME
    if all_agree:
        # With all of them the same, `a if b is c else d` gives the same either way.
        pairs = [pair for group in groups for pair in itertools.combinations(group, 2)]
        is_worthwhile = len(pairs) > 1 and len(reference.steps) <= _SMALL_PROGRAM
        tried = pairs[:_MAX_PAIRS] if is_worthwhile else []
        return (*found, *(Identity(pair, "different objects") for pair in tried if _tells_apart(rehearsals, pair)))
    for group in groups:
        if len(groups) == 1 or rehearsals.judge(_merging([group])) is not Verdict.SAME:
            found += _identities_within(rehearsals, group)
    return tuple(found)


def weights(rehearsals: Rehearsals, held: Mapping[str, Any]) -> tuple[NotAWeight, ...]:
    """Passes each of the source's own tensors in the place of each argument that has its dtype and shape."""
    call, updated = rehearsals.call, rehearsals.reference.updates
    names = {id(tensor): name for name, tensor in held.items()}.values()  # a log knows a tied weight by its last name
    pairs = [
        (path, name)
        for position, (path, leaf) in enumerate(zip(call.paths, call.leaves, strict=True))
        if hasattr(leaf, "shape") and position not in updated
        for name in names
        if name not in updated and (held[name].dtype, held[name].shape) == (leaf.dtype, leaf.shape)
    ]
    return tuple(
        NotAWeight(path, name, digest_of(held[name]))
        for path, name in pairs[: rehearsals.affordable_runs]
        if rehearsals.judge(Variation(weights={path: name})) is Verdict.DIFFERS
    )


def _culprits(rehearsals: Rehearsals, paths: list[Path], matter: Callable[[Sequence[Path]], bool]) -> list[Path]:
    """Tries all at once, and then halves. What there are no more runs for is taken to matter."""
    last_run, pending, found = rehearsals.count + 2 * rehearsals.affordable_runs, [paths] if paths else [], []
    for part in pending:
        if rehearsals.count >= last_run:
            found += part
        elif matter(part):
            if len(part) == 1:
                found += part
            else:
                pending += [part[: len(part) // 2], part[len(part) // 2 :]]
    return found


def _named_tuple(fields: Sequence[str]) -> Callable[[Any], Any]:
    other: Any = namedtuple("Other", fields, rename=True)  # type: ignore[misc]
    return other._make


def _namespace(attributes: Mapping[str, Any]) -> SimpleNamespace:
    return SimpleNamespace(**attributes)


def _apart_from_edited(trees: Mapping[Path, Tree], edited: Sequence[Path]) -> Iterator[Identity]:
    """The trace had a container for each path, and a change to one did not show in another."""
    alike: dict[Any, list[Path]] = {}
    for path, tree in trees.items():
        if tree.kind not in ("leaf", "constant"):
            alike.setdefault((tree.kind == "dict", tree.kind == "set", frozenset(tree.keys)), []).append(path)
    for paths in alike.values():
        changed, others = [path for path in paths if path in edited], [[path] for path in paths if path not in edited]
        for other in others or [[]]:
            if changed and len(changed + other) > 1:
                yield Identity((*changed, *other), "different objects")


def _lookalikes(rehearsals: Rehearsals, requests: Requests) -> list[Group]:
    """Groups of tensors, and of containers of them, for which a caller could pass one object."""
    call, reference = rehearsals.call, rehearsals.reference
    leaves = {path: (leaf, dims) for path, leaf, dims in zip(call.paths, call.leaves, requests, strict=True)}
    # A call that passes one of these twice is refused in any case.
    changed = [path for position, path in enumerate(call.paths) if position in reference.updates]
    changed += [path for path, _ in reference.outputs.edits]
    taken = {path[:length] for path in changed for length in range(1, len(path) + 1)}

    def could_be_one(first: Path, second: Path, inner_paths: Sequence[Path]) -> bool:
        for inner in inner_paths:
            (one, one_dims), (other, other_dims) = leaves[first + inner], leaves[second + inner]
            sizes = enumerate(zip(one.shape, other.shape, strict=True))
            if any(a != b and dim not in one_dims and dim not in other_dims for dim, (a, b) in sizes):
                return False
        return True

    groups: dict[Any, list[list[Path]]] = {}
    for path, tree in call.walk():
        inner_paths = [inner for inner, part in tree.walk(()) if part.kind == "leaf"]
        examples = [leaves[path + inner][0] for inner in inner_paths]
        is_replaced = any(path[: len(other)] == other for other in call.variation.same)
        if not examples or path in taken or is_replaced or not all(hasattr(leaf, "shape") for leaf in examples):
            continue
        outline = [(inner, part.kind, part.value) for inner, part in tree.walk(())]
        candidates = groups.setdefault(repr([outline, [(leaf.dtype, leaf.ndim) for leaf in examples]]), [])
        if group := next((group for group in candidates if could_be_one(group[0], path, inner_paths)), None):
            group.append(path)
        else:
            candidates.append([path])
    return [tuple(group) for candidates in groups.values() for group in candidates if len(group) > 1]


def _merging(groups: Sequence[Group]) -> Variation:
    return Variation(same={path: group[0] for group in groups for path in group[1:]})


def _tells_apart(rehearsals: Rehearsals, group: Group) -> bool:
    """Dynamic sizes that differ in the example are reason enough for a run to fail."""
    verdict, call = rehearsals.judge(_merging([group])), rehearsals.call
    shapes = {path: getattr(leaf, "shape", ()) for path, leaf in zip(call.paths, call.leaves, strict=True)}
    within = {tuple(tuple(shape) for path, shape in shapes.items() if path[: len(root)] == root) for root in group}
    return verdict is Verdict.DIFFERS or (verdict is Verdict.FAILS and len(within) == 1)


def _identities_within(rehearsals: Rehearsals, group: Group) -> list[Identity]:
    """The smallest sets of arguments that must not all be one object."""
    last_run, culprits = rehearsals.count + rehearsals.affordable_runs, list[Group]()
    for size in range(2, len(group) + 1):
        for paths in itertools.combinations(group, size):
            if rehearsals.count >= last_run:
                return [Identity(group, "different objects")]
            if not any(set(known) <= set(paths) for known in culprits) and _tells_apart(rehearsals, paths):
                culprits.append(paths)
    return [Identity(paths, "different objects" if len(paths) == 2 else "more than one object") for paths in culprits]
