"""Divides a graph between a host, such as PyTorch or ONNX Runtime, and groups of nodes that each run as one call.

The graph runs in turns: the host's nodes in even ones, and a group of ours in each odd one. Nodes are numbered in
topological order, and `producers[n]` are those that have to run before node `n`.
"""

from collections.abc import Collection, Iterable, Sequence


def earliest_turns(
    producers: Sequence[Collection[int]], claimed: Collection[int], shared: Collection[int] = ()
) -> list[int]:
    """The turn of each node, in the fewest turns. Either side can compute the `shared` nodes for itself."""
    turns: list[int] = []
    for node, sources in enumerate(producers):
        earliest = max((turns[source] for source in sources), default=0)
        is_other_sides = node not in shared and earliest % 2 != (node in claimed)
        turns.append(earliest + is_other_sides)
    return turns


def by_turn(nodes: Iterable[int], turns: Sequence[int]) -> list[list[int]]:
    """The nodes that share each turn, in running order."""
    groups: dict[int, list[int]] = {}
    for node in sorted(nodes):
        groups.setdefault(turns[node], []).append(node)
    return [groups[turn] for turn in sorted(groups)]


def latest_groups(producers: Sequence[Collection[int]], claimed: Collection[int]) -> list[list[int]]:
    """The fewest groups that hold all of `claimed` and leave the graph without a cycle, in running order.

    Each node waits until it is needed. That keeps arithmetic on weights and on shapes with its reader, where it costs
    nothing at run time.
    """
    turns = earliest_turns(producers, claimed)
    consumers: list[list[int]] = [[] for _ in producers]
    for node, sources in enumerate(producers):
        for source in sources:
            consumers[source].append(node)
    for node in sorted(claimed, reverse=True):
        if consumers[node]:
            latest = min(turns[consumer] for consumer in consumers[node])
            turns[node] = latest - (latest % 2 == 0)
    return by_turn(claimed, turns)
