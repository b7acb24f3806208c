"""Reads the condition of a `while` loop. TorchScript also writes a `for` loop that can break or return as one."""

from collections.abc import Iterator

from confluir.frontends.torchscript.code import Block, Instruction

_READING = ("aten.Bool.Tensor", "aten.Int.Tensor", "aten.Float.Tensor", "aten.item")


def counters(loop: Instruction, definitions: dict[int, Instruction]) -> Iterator[tuple[int, int]]:
    """The position of a carried integer that rises at each step, and a value that it stays below while looping."""
    body: Block = loop.blocks[0]

    def constant(value: int) -> object:
        source = definitions.get(value)
        return source.detail if source and source.name.startswith("constant.") else None

    def rises(counter: int, argument: int) -> bool:
        source = definitions.get(counter)
        if source is None or source.name != "aten.add.int" or source.operands[0] != argument:
            return False
        return isinstance(stride := constant(source.operands[1]), int) and stride > 0

    def limits(condition: int, counter: int, argument: int) -> list[set[int]]:
        """For each way in which the condition may come to hold."""
        source = definitions.get(condition)
        if constant(condition) is False:
            return []
        if source and source.name == "aten.lt.int" and source.operands[0] == counter and rises(counter, argument):
            return [{source.operands[1]}]
        if source and source.name == "aten.__and__.bool":
            left, right = (limits(operand, counter, argument) for operand in source.operands)
            return [a | b for a in left for b in right]
        if source and source.name == "prim.If":
            ways = []
            for block in source.blocks:
                inner = dict(zip(source.results, block.results, strict=True))
                tested = limits(source.operands[0], counter, argument) if block is source.blocks[0] else [set()]
                ways += [a | b for a in tested for b in limits(inner[condition], inner.get(counter, counter), argument)]
            return [set.intersection(*ways)] if ways else []
        return [set()]

    for position, (argument, counter) in enumerate(zip(body.arguments[1:], body.results[1:], strict=True)):
        for found in limits(body.results[0], counter, argument):
            yield from ((position, limit) for limit in sorted(found))


def tests_tensors(loop: Instruction, definitions: dict[int, Instruction]) -> bool:
    """Whether a step looks at a tensor's value to decide on the next."""
    inside, pending = set(loop.blocks[0].walk()), [loop.blocks[0].results[0]]
    while pending:
        if (source := definitions.get(pending.pop())) is not None and source in inside:
            if source.name in _READING:
                return True
            inside.remove(source)
            pending += [*source.operands, *(result for block in source.blocks for result in block.results)]
    return False
