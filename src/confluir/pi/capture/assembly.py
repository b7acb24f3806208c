"""Ends a trace: sorts the tensors that it used into state, weights and literals, and returns updates and results."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch_mlir import ir

from confluir.errors import UnsupportedError
from confluir.frontends.captured import Captured
from confluir.ir.context import captured_values
from confluir.ir.tensor import Tensor as Value
from confluir.ir.tensor import as_tensor, number_dtype
from confluir.lowering.unit import Unit
from confluir.pi.capture.modules import ModuleWatch
from confluir.pi.core import aliasing
from confluir.pi.core.execution import value_of
from confluir.pi.core.recording import HeldTensor, Recording
from confluir.pi.core.storage import Storage
from confluir.pi.core.symbolic import unwrap
from confluir.pi.core.tensor import Tensor
from confluir.runtime.signature import Signature, Spec
from confluir.runtime.tree import LEAF, describe

_LARGEST_LITERAL = 16


class Assembly:
    """Made while the recording is still open."""

    def __init__(
        self,
        recording: Recording,
        modules: ModuleWatch,
        signature: Signature,
        inputs: Sequence[Storage | None],
        leaves: Sequence[Any],
    ) -> None:
        self._recording, self._modules, builder = recording, modules, recording.builder
        results = [self._value(leaf) for leaf in leaves]
        self.changes_attributes = any(not isinstance(each.new, Tensor) for each in modules.assignments())
        self._keep_assignments()
        updates = {n: s.value for n, s in enumerate(inputs) if s is not None and s.value is not builder.arguments[n]}
        state = {s: held for s, held in recording.held.items() if held.is_updated and s.serial < recording.first_serial}
        self._require_unseen(state)
        updates |= {len(inputs) + n: held.shadow.value for n, held in enumerate(state.values())}
        self._returned = [*updates.values(), *results]
        self._varying_arguments = len(inputs) + len(state)

        others = [(modules.names.get(s), held) for s, held in recording.held.items() if s not in state]
        weights = self._without_literals([*others, *((None, held) for held in recording.replaced)])
        stored = [*((modules.names.get(s), held) for s, held in state.items()), *weights]
        specs = self._add_arguments(stored, [spec.name for spec in signature.inputs])
        module = builder.finish(self._returned)
        signature = replace(
            signature,
            state=specs[: len(state)],
            updates=tuple(updates),
            numbers=tuple(
                n for n, leaf in enumerate(leaves, len(updates)) if not isinstance(leaf, Tensor | np.ndarray)
            ),
            unsigned_results=tuple(n for n, value in enumerate(self._returned) if value.dtype.kind == "uint"),
            guards=tuple(builder.guards.values()),
        )
        arrays = [np.require(held.data, requirements=["C", "A"]) for _, held in stored]
        unit = Unit(module, signature, specs[len(state) :])
        self.captured = Captured(unit, tuple(arrays[len(state) :]), tuple(arrays[: len(state)]), recording.examples)

    def keep_only_what_varies(self) -> list[str]:
        """Undo the source's assignments, but for those that are no state and yet depend on its inputs. Names these."""
        kept = {name for name, value in self._left_behind if self._depends_on_inputs(value)}
        for assignment in self._modules.assignments():
            if assignment.name not in kept:
                assignment.undo()
        return sorted(kept)

    def _value(self, leaf: Any) -> Value:
        leaf = Tensor._holding(leaf) if isinstance(leaf, np.ndarray) else leaf
        if isinstance(leaf, Tensor):
            return value_of(self._recording, leaf)
        number = unwrap(leaf)
        return as_tensor(number, number_dtype(number))

    def _keep_assignments(self) -> None:
        """A tensor that takes the place of one that was read is its next value, as if it were an update in place."""
        recording, following = self._recording, []
        self._left_behind: list[tuple[str, ir.Value]] = []
        for name, old, new, _ in self._modules.assignments():
            if self._is_state(old) and isinstance(new, Tensor) and new._type == old._type:
                following.append((old, self._value(new)))
                continue
            tree, tensors = describe(new, lambda item: LEAF if isinstance(item, Tensor) else None), list[Tensor]()
            tree.flatten(new, name, tensors)
            self._left_behind += [
                (name, x._storage.value.value) for x in tensors if x._storage.scope is recording.scope
            ]
        for old, value in following:
            aliasing.write(recording, old._storage, old._view, value)

    def _is_state(self, old: Any) -> bool:
        """Not if another attribute shares its memory, since that would have to keep the old value."""
        if not isinstance(old, Tensor) or self._modules.holders[old._storage] > 1:
            return False
        return old._storage in self._recording.held or old._storage in self._recording.inspected

    def _depends_on_inputs(self, value: ir.Value) -> bool:
        pending, seen = [value], {value}
        while pending:
            value = pending.pop()
            if isinstance(value, ir.BlockArgument) and value.arg_number < self._varying_arguments:
                return True
            if isinstance(value, ir.OpResult):
                pending += (sources := set(captured_values(value.owner.operation)) - seen)
                seen |= sources
        return False

    def _require_unseen(self, state: dict[Storage, HeldTensor]) -> None:
        for storage in state.keys() & self._recording.inspected.keys():
            name, line = self._modules.names.get(storage, "a tensor"), self._recording.inspected[storage]
            raise UnsupportedError(
                f"{name} changes from call to call, but Python reads its value at {line}; use pi.cond"
            )

    def _without_literals(self, stored: list[tuple[str | None, HeldTensor]]) -> list[tuple[str | None, HeldTensor]]:
        """Small tensors without a name become literals."""
        weights = []
        for name, held in stored:
            if name is None and held.data.size <= _LARGEST_LITERAL:
                placeholder = held.first.value.owner
                with ir.InsertionPoint(placeholder), placeholder.location:
                    self._replace(held, self._recording.builder.literal(held.data))
            else:
                weights.append((name, held))
        return weights

    def _add_arguments(self, stored: list[tuple[str | None, HeldTensor]], taken: list[str]) -> tuple[Spec, ...]:
        specs, names = [], set(taken)
        for position, (name, held) in enumerate(stored):
            unique = name if name and name not in names else f"{name or 'constant'}_{position}"
            names.add(unique)
            specs.append(Spec(unique, held.first.dtype, held.first.shape))
            self._replace(held, self._recording.builder.add_argument(specs[-1]))
        return tuple(specs)

    def _replace(self, held: HeldTensor, value: Value) -> None:
        placeholder = held.first.value
        placeholder.replace_all_uses_with(value.value)
        self._left_behind = [(name, value.value if x == placeholder else x) for name, x in self._left_behind]
        self._returned = [value if x.value == placeholder else x for x in self._returned]
        placeholder.owner.erase()
