import graphlib

from hypothesis import given, settings
from hypothesis import strategies as st

from confluir.offload.partition.turns import latest_groups


@st.composite
def graphs(draw):
    count = draw(st.integers(1, 14))
    producers = [draw(st.sets(st.integers(0, node - 1), max_size=3)) if node else set() for node in range(count)]
    return producers, draw(st.sets(st.integers(0, count - 1)))


@settings(max_examples=200)
@given(graphs())
def test_groups_cover_the_claim_make_no_cycle_and_are_the_fewest(graph):
    producers, claimed = graph
    groups = latest_groups(producers, claimed)
    assert sorted(node for group in groups for node in group) == sorted(claimed)

    fused = {node: group[0] for group in groups for node in group}
    sorter = graphlib.TopologicalSorter()
    for node, sources in enumerate(producers):
        sorter.add(fused.get(node, node), *{fused.get(source, source) for source in sources} - {fused.get(node, node)})
    sorter.prepare()  # raises on a cycle

    def runs_on_longest_path(node):
        """Stretches of claimed nodes that the host interrupts can never share a group."""
        before = [runs_on_longest_path(s) + (node in claimed and s not in claimed) for s in producers[node]]
        return max(before, default=node in claimed)

    assert len(groups) == max(map(runs_on_longest_path, range(len(producers))))


def test_a_node_without_inputs_goes_with_its_reader():
    # 0 -> 1 (the host's) -> 3, and 2 -> 3
    assert latest_groups([[], [0], [], [1, 2]], {0, 2, 3}) == [[0], [2, 3]]
