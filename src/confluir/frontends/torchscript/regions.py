"""The state around a branch or a loop, which is put back after each side or step that is traced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._guards import detect_fake_mode

from confluir.errors import UnsupportedError
from confluir.frontends.torchscript.code import Instruction
from confluir.frontends.torchscript.forms import Form, Snapshot, sample
from confluir.frontends.torchscript.machine import Machine
from confluir.frontends.torchscript.values import parts_of


class RegionState:
    """What a branch or a loop may change: the containers that it can reach, and the tensors that it turns out to."""

    def __init__(self, machine: Machine, instruction: Instruction) -> None:
        self.machine, self.memory = machine, machine.memory
        used = [machine.values[number] for number in instruction.used if number in machine.values]
        reachable = parts_of((machine.slots.assignable, *machine.slots.containers, *used))
        self.containers = list({id(part): part for part in reachable if isinstance(part, list | dict)}.values())
        self.contents = [type(container)(container) for container in self.containers]
        self.memory.see(tuple(self.containers))
        self.start, self.stale = self.memory.now, set(self.memory.stale)
        self.saved: dict[int, torch.Tensor] = {}  # the first contents of each tensor that any trace has changed
        self._open_sizes = _open_sizes()
        self._changed: dict[int, torch.Tensor] = {}

    @contextmanager
    def tracing(self) -> Iterator[list[torch.Tensor]]:
        """Gives the effects of the block, and afterwards undoes its changes."""
        machine = self.machine
        outer, machine.effects = machine.effects, []
        machine.depth += 1
        try:
            with self.memory.watching() as saved:
                self._changed = saved
                yield machine.effects
                if self._open_sizes - _open_sizes():
                    raise UnsupportedError("it fixes a size that depends on data, and that is also known outside it")
        finally:
            machine.effects, machine.depth = outer, machine.depth - 1
            for key, contents in saved.items():
                self.memory.overwrite(key, self.saved.setdefault(key, contents))
            self.refill(self.contents)

    def sample(self, results: Sequence[Any]) -> tuple[Snapshot, dict[int, torch.Tensor]]:
        """The results and the containers; and the contents of the tensors that have changed."""
        self.memory.require_current(tuple(results))
        state = (tuple(results), tuple(type(container)(container) for container in self.containers))
        changed = {key: self.memory.root(key).clone() for key in self._changed}
        return sample(state, lambda x: x.clone() if self.memory.is_written else x), changed

    def pack(self, form: Form, state: tuple[Snapshot, dict[int, torch.Tensor]]) -> list[torch.Tensor]:
        return [state[1].get(key, first) for key, first in self.saved.items()] + form.pack(state[0])

    def unpack(self, form: Form, tensors: Sequence[torch.Tensor]) -> list[Any]:
        stream = iter(tensors)
        for key in list(self.saved):
            self.memory.overwrite(key, next(stream))
        results, contents = form.unpack(stream, self.memory)
        self.refill(contents)
        return list(results)

    def refill(self, contents: Sequence[Any]) -> None:
        for container, parts in zip(self.containers, contents, strict=True):
            container.clear()
            container.update(parts) if isinstance(container, dict) else container.extend(parts)


def _open_sizes() -> set[Any]:
    """The symbols of data that torch has not replaced. It would go on using a replacement after the region."""
    mode: Any = detect_fake_mode()
    known = mode.shape_env
    return {symbol for symbol in known.var_to_range if known.is_unbacked_symint(symbol)} - known.replacements.keys()
