"""Which nodes of a session the provider runs, and why it does not run the others."""

from collections import Counter
from dataclasses import dataclass

from confluir.runtime.report import Report as CompileReport


@dataclass(frozen=True)
class Claimed:
    """Nodes that run as one native call."""

    nodes: dict[str, str]  # the op type of each, by name
    report: CompileReport | None  # of the code that ran last; None until the first run, if compiling needs that

    def __str__(self) -> str:
        ops = ", ".join(f"{count} {op}" for op, count in Counter(self.nodes.values()).most_common())
        code = "compiled on its first run" if self.report is None else f"in {len(self.report.kernels)} kernels"
        return f"claimed {len(self.nodes)} nodes, {code}: {ops}"


@dataclass(frozen=True, repr=False)
class Report:
    claimed: list[Claimed]
    left: dict[str, str]  # the reason, by node name

    def __repr__(self) -> str:
        lines = [*map(str, self.claimed), *(f"left {name!r}: {reason}" for name, reason in self.left.items())]
        count = sum(len(region.nodes) for region in self.claimed)
        total = f"{count} nodes claimed in {len(self.claimed)} regions, {len(self.left)} left to ONNX Runtime"
        return "\n".join([*lines, total])
