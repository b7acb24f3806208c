"""Runs `prim.If` and `prim.Loop`. What is known at compile time is followed; the rest becomes a real region."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from confluir.errors import UnsupportedError
from confluir.frontends.torchscript import markers, rows
from confluir.frontends.torchscript.code import Block, Instruction
from confluir.frontends.torchscript.counters import counters
from confluir.frontends.torchscript.forms import AnyRows, Composite, Form, Mismatch, Sample, form_of, sample
from confluir.frontends.torchscript.values import SYMBOLIC, boxed, depends_on_data, parts_of, settled
from confluir.ir.control import ENDLESS

if TYPE_CHECKING:
    from confluir.frontends.torchscript.interpreter import Interpreter

_MAX_COUNTED_COPIES = 32  # a `for` loop with no more steps is unrolled
_MAX_OPEN_COPIES = 8  # a `while` loop is followed this far, in case it ends
_MAX_FORCED_COPIES = 4096
_MAX_TRIALS = 64


class Raised(Exception):
    """The program raises an exception."""


class _Region:
    """What a branch or a loop may change: the containers that it can reach, and the tensors that it turns out to."""

    def __init__(self, machine: Interpreter, instruction: Instruction) -> None:
        self.machine, self.memory = machine, machine.memory
        used = [machine.values[number] for number in instruction.used if number in machine.values]
        reachable = parts_of((machine.slots.assignable, *machine.slots.containers, *used))
        self.containers = list({id(part): part for part in reachable if isinstance(part, list | dict)}.values())
        self.contents = [type(container)(container) for container in self.containers]
        self.memory.see(tuple(self.containers))
        self.start, self.stale = self.memory.now, set(self.memory.stale)
        self.saved: dict[int, torch.Tensor] = {}  # the first contents of each tensor that any trace has changed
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
        finally:
            machine.effects, machine.depth = outer, machine.depth - 1
            for key, contents in saved.items():
                self.memory.overwrite(key, self.saved.setdefault(key, contents))
            self.refill(self.contents)

    def sample(self, results: Sequence[Any]) -> tuple[Sample, dict[int, torch.Tensor]]:
        """The results and the containers; and the contents of the tensors that have changed."""
        self.memory.require_current(tuple(results))
        state = (tuple(results), tuple(type(container)(container) for container in self.containers))
        changed = {key: self.memory.root(key).clone() for key in self._changed}
        return sample(state, lambda x: x.clone() if self.memory.is_written else x), changed

    def pack(self, form: Form, state: tuple[Sample, dict[int, torch.Tensor]]) -> list[torch.Tensor]:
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


def branch(machine: Interpreter, instruction: Instruction, predicate: Any) -> list[Any]:
    predicate, blocks = settled(predicate), instruction.blocks
    raising = [any(each.name == "prim.RaiseException" for each in block.instructions) for block in blocks]
    is_optional = not depends_on_data(predicate)
    # An assertion about sizes becomes a limit on the inputs.
    is_limit = is_optional and any(raising) and not machine.depth
    wanted = isinstance(predicate, SYMBOLIC) and not is_limit
    with machine.choosing(instruction, wanted, is_optional) as is_real:
        if is_real:
            return _real_branch(machine, instruction, predicate)
    return machine.run(blocks[0 if predicate else 1])


def _real_branch(machine: Interpreter, instruction: Instruction, predicate: Any) -> list[Any]:
    region, memory = _Region(machine, instruction), machine.memory
    fork = markers.fork(boxed(predicate))
    states, effects, stale = [], [], set()
    for side, block in enumerate(instruction.blocks):
        try:
            with region.tracing() as own:
                states.append(region.sample(machine.run(block)))
        except Raised as error:
            memory.stale = set(region.stale)
            _avoid(machine, predicate if side else torch.sym_not(predicate), error)
            return machine.run(instruction.blocks[1 - side])
        effects.append(own)
        stale |= memory.stale
        memory.stale = set(region.stale)
    form = form_of([state[0] for state in states], memory)
    sides = [region.pack(form, state) for state in states]
    effect, *results = markers.join(fork, sides[0], effects[0], sides[1], effects[1])
    machine.effects += [effect] * any(effects)
    memory.stale = stale
    return region.unpack(form, results)


def _avoid(machine: Interpreter, is_avoided: Any, error: Raised) -> None:
    machine.effects.append(markers.check(boxed(is_avoided), f"no exception, but {error}"))


def loop(machine: Interpreter, instruction: Instruction, limit: Any, again: Any, *initial: Any) -> list[Any]:
    """The first steps may be unrolled: they often settle a shape, or fill in a None."""
    (body,), carried, limit = instruction.blocks, list(initial), settled(limit)
    is_open = isinstance(limit, int) and limit == ENDLESS
    trials = 2
    for step in range(_MAX_FORCED_COPIES):
        again, left = settled(again), limit if is_open else limit - step
        is_needed = isinstance(again, SYMBOLIC) or isinstance(left, SYMBOLIC)
        is_long = step >= _MAX_OPEN_COPIES if is_open else is_needed or left > _MAX_COUNTED_COPIES
        is_optional = not (depends_on_data(again) or depends_on_data(left))
        is_over = again is False or settled(left > 0) is False
        wanted = not is_over and (is_needed or is_long) and (trials > 0 or not is_optional)
        with machine.choosing(instruction, wanted, is_optional) as is_real:
            if is_real:
                trials -= 1
                return _real_loop(machine, instruction, _Steps(step, left, again), carried)
        if is_over or not (again and left > 0):
            return carried
        again, *carried = machine.run(body, [step, *carried])
    raise UnsupportedError(
        f"the loop changes a shape or a list, and is too long to unroll ({_MAX_FORCED_COPIES} steps)"
    )


class _Steps:
    """`done` steps have been unrolled, at most `left` follow, and `first` is whether the next one is taken."""

    def __init__(self, done: int, left: Any, first: Any) -> None:
        self.done, self.left, self.first = done, left, first
        self.is_open = isinstance(left, int) and left == ENDLESS
        self.most = None if self.is_open or depends_on_data(left) else rows.largest([left, 0])

    def limit_by(self, machine: Interpreter, instruction: Instruction, initial: Sequence[Any]) -> None:
        """After a trial, which shows whether what a counter is compared with changes."""
        if self.is_open:
            found = counters(instruction, machine.definitions)
            spans = [machine.values[limit] - initial[at] for at, limit in found if limit in machine.values]
            self.most = next((rows.largest([span, 1]) for span in spans if not depends_on_data(span)), None)


def _real_loop(machine: Interpreter, instruction: Instruction, steps: _Steps, initial: list[Any]) -> list[Any]:
    """Traces the body until it changes nothing that is not carried. The earlier trials are dead code."""
    region, memory = _Region(machine, instruction), machine.memory
    with region.tracing():
        first, twin = region.sample(initial), region.sample(initial)
    samples = [first[0], twin[0]]
    form, outline = _loop_form(region, samples, steps)
    for _ in range(_MAX_TRIALS):
        try:
            with region.tracing() as effects:
                step, *carried = markers.enter(boxed(steps.first), steps.left, region.pack(form, first))
                again, following = _step(machine, instruction.blocks[0], step, steps, region.unpack(form, carried))
                last = region.sample(following)
        except Raised as error:
            memory.stale = set(region.stale)
            _avoid(machine, torch.sym_not(steps.first & (steps.left > 0)), error)
            return initial
        samples.append(last[0])
        steps.limit_by(machine, instruction, initial)
        wider, new_outline = _loop_form(region, samples, steps)
        if new_outline == outline:
            break
        form, outline = wider, new_outline
    else:
        raise Mismatch("what the loop carries does not settle")
    takes_all = steps.first is True and settled(again) is True
    effect, *results = markers.leave(step, None if takes_all else boxed(again), region.pack(form, last), effects)
    machine.effects += [effect] * bool(effects)
    for own, widened in zip(form.leaves(), wider.leaves(), strict=True):
        own.origins = widened.origins
    _end_rows(form, first[0], last[0], steps.most, takes_all and steps.most is not None and not steps.is_open)
    memory.see(tuple(results))
    return region.unpack(form, results)


def _step(machine: Interpreter, body: Block, counter: torch.Tensor, steps: _Steps, carried: list[Any]) -> Any:
    step = counter.item()
    torch._check(step >= 0)
    # At a count of 1, torch would take the step for the constant 0.
    if steps.most is not None and not steps.is_open and settled(steps.left <= 1) is not True:
        torch._check(step < steps.left)
    again, *following = machine.run(body, [step + steps.done if steps.done else step, *carried])
    return again, following


def _loop_form(region: _Region, samples: Sequence[Sample], steps: _Steps) -> tuple[Form, Any]:
    """With all that has to stay the same for the last trial to have been right."""
    memory = region.memory
    form = form_of(samples, memory, in_loop=True, steps=steps.most)
    leaves = form.leaves()
    outside = [memory.older(leaf.origins, region.start) for leaf in leaves]
    shared = [bool(a.origins & b.origins) for a in leaves if a.origins for b in leaves if b.origins]
    stale, has_rows = memory.older(memory.stale, region.start), any(isinstance(leaf, AnyRows) for leaf in leaves)
    return form, (
        [leaf.outline() for leaf in form.leaves()],
        list(region.saved),
        outside,
        shared,
        stale,
        str(steps.most) * has_rows,
    )


def _end_rows(form: Form, first: Sample, last: Sample, steps: Any, takes_all: bool) -> None:
    if isinstance(form, AnyRows):
        form.after_loop(last, 0 if steps is None else steps, takes_all=takes_all, first=first)
    elif isinstance(form, Composite):
        for key, part in form.parts.items():
            _end_rows(part, form.part(first, key), form.part(last, key), steps, takes_all)
