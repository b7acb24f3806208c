"""Groups the nodes that we claim so that each group can run as one node."""

from collections.abc import Collection, Sequence


def partition(producers: Sequence[Collection[int]], claimed: Collection[int]) -> list[list[int]]:
    """The fewest groups that hold all of `claimed` and leave the graph without a cycle, in running order.

    Nodes are numbered in topological order, and `producers[n]` are those whose results node `n` reads.
    """
    # The graph runs in turns: the host's nodes in even ones, and a group of ours in each odd one.
    turns: list[int] = []
    consumers: list[list[int]] = [[] for _ in producers]
    for node, sources in enumerate(producers):
        earliest = max((turns[source] for source in sources), default=0)
        turns.append(earliest + (earliest % 2 != (node in claimed)))
        for source in sources:
            consumers[source].append(node)

    # Each of our nodes waits until it is needed. That keeps arithmetic on weights and on shapes with its reader,
    # where it costs nothing at run time.
    for node in sorted(claimed, reverse=True):
        if consumers[node]:
            latest = min(turns[consumer] for consumer in consumers[node])
            turns[node] = latest - (latest % 2 == 0)

    groups: dict[int, list[int]] = {}
    for node in sorted(claimed):
        groups.setdefault(turns[node], []).append(node)
    return [groups[turn] for turn in sorted(groups)]
