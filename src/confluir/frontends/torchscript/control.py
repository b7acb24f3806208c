"""Runs `prim.If` and `prim.Loop`. What is known at compile time is followed; the rest becomes a real region."""

from collections.abc import Sequence
from typing import Any

import torch

from confluir.errors import UnsupportedError
from confluir.frontends.torchscript import markers, rows
from confluir.frontends.torchscript.code import Block, Instruction
from confluir.frontends.torchscript.counters import counters, tests_tensors
from confluir.frontends.torchscript.forms import Form, Mismatch, Snapshot
from confluir.frontends.torchscript.machine import Machine, ProgramRaises
from confluir.frontends.torchscript.regions import RegionState
from confluir.frontends.torchscript.unify import Unifier
from confluir.frontends.torchscript.values import SYMBOLIC, boxed, depends_on_data, settled
from confluir.ir.control import ENDLESS

_MAX_COUNTED_COPIES = 32  # a `for` loop with no more steps is unrolled
_MAX_OPEN_COPIES = 8  # a `while` loop is followed this far, in case it ends
_MAX_FORCED_COPIES = 4096
_MAX_TRIALS = 64


def branch(machine: Machine, instruction: Instruction, predicate: Any) -> list[Any]:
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


def _real_branch(machine: Machine, instruction: Instruction, predicate: Any) -> list[Any]:
    region, memory = RegionState(machine, instruction), machine.memory
    fork = markers.fork(boxed(predicate))
    states, effects, stale = [], [], set()
    for side, block in enumerate(instruction.blocks):
        try:
            with region.tracing() as own:
                states.append(region.sample(machine.run(block)))
        except ProgramRaises as error:
            memory.stale = set(region.stale)
            _avoid(machine, predicate if side else torch.sym_not(predicate), error)
            return machine.run(instruction.blocks[1 - side])
        effects.append(own)
        stale |= memory.stale
        memory.stale = set(region.stale)
    form = Unifier(memory).form([state[0] for state in states])
    sides = [region.pack(form, state) for state in states]
    effect, *results = markers.join(fork, sides[0], effects[0], sides[1], effects[1])
    machine.effects += [effect] * any(effects)
    memory.stale = stale
    return region.unpack(form, results)


def _avoid(machine: Machine, is_avoided: Any, error: ProgramRaises) -> None:
    machine.effects.append(markers.check(boxed(is_avoided), f"no exception, but {error}"))


def loop(machine: Machine, instruction: Instruction, limit: Any, again: Any, *initial: Any) -> list[Any]:
    """The first steps may be unrolled: they often settle a shape, or fill in a None."""
    (body,), carried, limit = instruction.blocks, list(initial), settled(limit)
    is_open = isinstance(limit, int) and limit == ENDLESS
    trials, reads_data = 2, tests_tensors(instruction, machine.definitions)
    for step in range(_MAX_FORCED_COPIES):
        again, left = settled(again), limit if is_open else limit - step
        is_needed = reads_data or isinstance(again, SYMBOLIC) or isinstance(left, SYMBOLIC)
        is_long = step >= _MAX_OPEN_COPIES if is_open else is_needed or left > _MAX_COUNTED_COPIES
        is_optional = not (depends_on_data(again) or depends_on_data(left))
        is_over = again is False or settled(left > 0) is False
        wanted = not is_over and (is_needed or is_long) and (trials > 0 or not is_optional)
        with machine.choosing(instruction, wanted, is_optional) as is_real:
            if is_real:
                trials -= 1
                return _real_loop(machine, instruction, _Steps(step, left, again, is_needed), carried)
        if is_over or not (again and left > 0):
            return carried
        again, *carried = machine.run(body, [step, *carried])
    raise UnsupportedError(
        f"the loop changes a shape or a list, and is too long to unroll ({_MAX_FORCED_COPIES} steps)"
    )


class _Steps:
    """`done` steps have been unrolled, at most `left` follow, and `first` is whether the next one is taken."""

    def __init__(self, done: int, left: Any, first: Any, is_needed: bool) -> None:
        self.done, self.left, self.first = done, left, first
        self.is_needed = is_needed  # or else a loop that grows a tensor is better unrolled, with fixed sizes
        self.is_open = isinstance(left, int) and left == ENDLESS
        self.most = None if self.is_open or depends_on_data(left) else rows.largest([left, 0])

    def limit_by(self, machine: Machine, instruction: Instruction, initial: Sequence[Any]) -> None:
        """After a trial, which shows whether what a counter is compared with changes."""
        if self.is_open:
            found = counters(instruction, machine.definitions)
            spans = [machine.values[limit] - initial[at] for at, limit in found if limit in machine.values]
            self.most = next((rows.largest([span, 1]) for span in spans if not depends_on_data(span)), None)


def _real_loop(machine: Machine, instruction: Instruction, steps: _Steps, initial: list[Any]) -> list[Any]:
    """Traces the body until it changes nothing that is not carried. The earlier trials are dead code."""
    region, memory = RegionState(machine, instruction), machine.memory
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
        except ProgramRaises as error:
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
    is_counted = takes_all and steps.most is not None and not steps.is_open
    form.end_loop(first[0], last[0], 0 if steps.most is None else steps.most, takes_all=is_counted)
    memory.see(tuple(results))
    return region.unpack(form, results)


def _step(machine: Machine, body: Block, counter: torch.Tensor, steps: _Steps, carried: list[Any]) -> Any:
    step = counter.item()
    torch._check(step >= 0)
    # At a count of 1, torch would take the step for the constant 0.
    if steps.most is not None and not steps.is_open and settled(steps.left <= 1) is not True:
        # For a count such as `n - 2`, torch would conclude that `n` is at least 3, though the loop may take no step.
        is_plain = not isinstance(steps.left, torch.SymInt) or steps.left.node.expr.is_Symbol
        torch._check(step < (steps.left if is_plain else rows.largest([steps.left, 1])))
    again, *following = machine.run(body, [step + steps.done if steps.done else step, *carried])
    return again, following


def _loop_form(region: RegionState, samples: Sequence[Snapshot], steps: _Steps) -> tuple[Form, Any]:
    """With all that has to stay the same for the last trial to have been right."""
    memory = region.memory
    form = Unifier(memory, True, steps.most, lets_grow=steps.is_needed).form(samples)
    leaves = form.leaves()
    outside = [memory.older(leaf.origins, region.start) for leaf in leaves]
    shared = [bool(a.origins & b.origins) for a in leaves if a.origins for b in leaves if b.origins]
    stale = memory.older(memory.stale, region.start)
    return form, ([leaf.outline() for leaf in leaves], list(region.saved), outside, shared, stale)
