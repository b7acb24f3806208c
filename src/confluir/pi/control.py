"""Branches and loops that depend on tensors' values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from confluir.errors import UnsupportedError
from confluir.formula import Formula
from confluir.ir import locations
from confluir.ir.tensor import Number
from confluir.ir.tensor import Tensor as Value
from confluir.pi.core.arguments import describe_type
from confluir.pi.core.errors import ArgumentError, OperandError, require, user_frames
from confluir.pi.core.execution import tensor_of, value_of
from confluir.pi.core.recording import Recording, current
from confluir.pi.core.symbolic import Scalar, is_number, unwrap, wrap
from confluir.pi.core.tensor import Tensor
from confluir.runtime.tree import LEAF, Tree, describe


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, decided when the program runs."""
    _require_sequence("operands", operands)
    recording = current.get()
    if recording is None or not isinstance(_checked(pred), Tensor | Scalar):
        return (true_fn if pred else false_fn)(*operands)
    trees: list[Tree] = []

    def branch(function: Callable[..., Any]) -> list[Any]:
        with recording.nested():
            tree, leaves = _flattened(recording, function(*operands))
        trees.append(tree)
        require(_is_alike(trees[0], tree), "pi.cond: the two branches must return the same structure and constants")
        return leaves

    with _building("pi.cond") as control:
        results = control.cond(_lowered(recording, pred), lambda: branch(true_fn), lambda: branch(false_fn))
    return _rebuilt(recording, trees[0], results)


def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]) -> Any:
    """`carried = body_fn(*carried)` for as long as `cond_fn(*carried)` holds. Returns the last `carried`."""
    _require_sequence("carried_inputs", carried_inputs)

    def advance(carried: Sequence[Any]) -> tuple[Any, ...]:
        following = body_fn(*carried)
        return tuple(following) if isinstance(following, tuple | list) else (following,)

    carried = tuple(carried_inputs)
    if (recording := current.get()) is None:
        while cond_fn(*carried):
            carried = advance(carried)
        return carried
    tree, initial = _flattened(recording, carried)

    def test(*values: Any) -> Any:
        with recording.nested():
            return _lowered(recording, _checked(cond_fn(*_rebuilt(recording, tree, values))))

    def step(*values: Any) -> list[Any]:
        with recording.nested():
            own, leaves = _flattened(recording, advance(_rebuilt(recording, tree, values)))
        require(_is_alike(tree, own), "pi.while_loop: the body must return values nested like those that it takes")
        return leaves

    with _building("pi.while_loop") as control:
        return _rebuilt(recording, tree, control.while_loop(test, step, initial))


@contextmanager
def _building(name: str) -> Iterator[Any]:
    from confluir.ir import control  # loads dialects, which is slow

    try:
        with locations.from_frames(user_frames()):
            yield control
    except UnsupportedError as error:
        if hasattr(error, "line"):
            raise
        raise OperandError(f"{name}: {error}") from None


def _require_sequence(name: str, value: Any) -> None:
    if not isinstance(value, tuple | list):
        raise ArgumentError(f"{name}: expected a tuple, got {describe_type(value)}")


def _checked(truth: Any) -> Any:
    if isinstance(truth, Tensor):
        require(unwrap(truth.numel()) == 1, f"a condition must have one element, got {truth._summary}")
    elif not is_number(truth):
        raise ArgumentError(f"a condition must be a tensor of one element or a bool, got {describe_type(truth)}")
    return truth if isinstance(truth, Tensor | Scalar) else truth != 0


def _flattened(recording: Recording, value: Any) -> tuple[Tree, list[Any]]:
    tree = describe(value, lambda item: LEAF if isinstance(item, Tensor) or is_number(item) else None)
    leaves: list[Any] = []
    tree.flatten(value, "result", leaves)
    return tree, [_lowered(recording, leaf) for leaf in leaves]


def _is_alike(a: Tree, b: Tree) -> bool:
    is_same_kind = a.kind == b.kind or {a.kind, b.kind} == {"tuple", "list"}
    return is_same_kind and (a.keys, a.value) == (b.keys, b.value) and all(map(_is_alike, a.children, b.children))


def _lowered(recording: Recording, leaf: Any) -> Any:
    return value_of(recording, leaf) if isinstance(leaf, Tensor) else unwrap(leaf)


def _rebuilt(recording: Recording, tree: Tree, values: Sequence[Any]) -> Any:
    def raised(value: Any) -> Any:
        if isinstance(value, Value):
            return tensor_of(recording, value)
        return Scalar(value) if isinstance(value, Number) else wrap(value) if isinstance(value, Formula) else value

    return tree.unflatten(map(raised, values))
