"""What the compiler made of a program."""

from dataclasses import dataclass, field

from confluir.runtime.abi import KernelInfo


@dataclass(frozen=True, repr=False)
class Report:
    kernels: list[KernelInfo]
    arena_bytes: int  # at the sizes of the example inputs
    prepared_bytes: int
    offloaded: list[object] = field(default_factory=list)

    def __repr__(self) -> str:
        rows = [("#", "kernel", "shape", "source")]
        rows += [(str(number), info.kind, info.shape, info.location) for number, info in enumerate(self.kernels)]
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
        memory = f"arena {self.arena_bytes:,} bytes, prepared weights {self.prepared_bytes:,} bytes"
        return "\n".join([*lines, f"{len(self.kernels)} kernels, {len(self.offloaded)} offloaded regions, {memory}"])
