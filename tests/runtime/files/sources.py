"""The programs in the files beside this one. Those files stand for the ones that users have: never write them again.

`python -m tests.runtime.files.sources` writes the files of a new version of the format.
"""

import json
from pathlib import Path

import torch
from torch.nn import functional

import confluir
from confluir.runtime import container

FOLDER = Path(__file__).parent


def ramp(*shape):
    """Values that depend on no random number generator."""
    return (torch.arange(torch.Size(shape).numel()) * 37 % 101 / 50 - 1).reshape(shape)


class General(torch.nn.Module):
    """Uses each part of the contract between the runtime and its code, but for offloading."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", ramp(20, 32))
        self.register_buffer("weight", ramp(48, 32))
        self.register_buffer("calls", torch.zeros(2, dtype=torch.uint8))

    def forward(self, ids, totals, extra, count, scale=0.5):
        scores = (functional.linear(functional.embedding(ids, self.table), self.weight) * scale).softmax(-1)
        totals.add_(1 if totals.shape[0] != 2 * ids.shape[0] else 2)  # a guard
        extra["log"].append(totals[::2].sin().half())
        extra["cache"][ids[0, :1]] = scores[0, :1]  # large enough to be written where it lies
        kept = ids[ids > 9]
        others = {"kept": kept, "calls": self.calls.add_(100) + 0, "size": ids.shape[0] * count, ("no", 1j): None}
        return scores, [totals[2:] - totals[:-2], torch.complex(totals, -totals)], others

    @staticmethod
    def arguments(rows, length, count):
        return (
            torch.arange(rows * 3).reshape(rows, 3) * 7 % 20,
            ramp(length),
            {"log": [], "cache": ramp(400, 48)},
            count,
        )


class Offloaded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in {"kernel": (8, 3, 3, 3), "bias": (8,), "weight": (5, 8)}.items():
            self.register_buffer(name, ramp(*shape))

    def forward(self, x):
        features = functional.conv2d(x, self.kernel, self.bias, padding=1).relu().mean((2, 3))
        return functional.linear(features, self.weight)


def write(name, *args, **options):
    path = FOLDER / f"{name}-{container.VERSION}.cfl"
    path.touch(exist_ok=False)
    confluir.compile(*args, target="x86-64-v2", **options).save(path)
    record, sections = container.read(path)
    record = json.loads(json.dumps(record).replace(f"{FOLDER}/", ""))  # source lines, without this checkout's path
    path.unlink()
    with path.open("wb") as file:
        container.write(file, record, sections)


if __name__ == "__main__":
    # These names sort one way as they are, and another way with their limits appended.
    sizes = {"ids": {0: "n"}, "totals": {0: "n2"}, "count": "N"}
    write("general", General(), General.arguments(4, 7, 3), dynamic_shapes=sizes)
    write("offloaded", Offloaded(), (ramp(2, 3, 6, 6),), dynamic_shapes=[{0: "batch"}], offload="onednn")
