"""The objects of two programs go into one shared library, which a C program calls without Python."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._higher_order_ops import while_loop

import confluir
from confluir.runtime.abi import MAIN, POOL_BYTES, SYMBOL_PREFIX, Slot, Status


class Picks(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(10.0))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, ids):
        self.calls.add_(1)
        values = self.table[ids] * 1.5
        return values[values > 0]


def counts(steps):
    return while_loop(lambda n: n < steps, lambda n: (n + 1,), (torch.tensor(0),))[0]


def write_objects(name, executable, folder):
    """With `name` in place of the prefix of each symbol."""
    exports = executable._image.exports
    assert all(SYMBOL_PREFIX in symbol for symbol in exports)
    renames = [f"--redefine-sym={symbol}={symbol.replace(SYMBOL_PREFIX, f'{name}_')}" for symbol in exports]
    for number, data in enumerate(executable._binary.objects):
        (path := folder / f"{name}_{number}.o").write_bytes(data)
        subprocess.run(["objcopy", *renames, path], check=True)


def declarations(name, executable):
    entry = executable._binary.entries[MAIN]
    result, weights = entry.results[-1], ", ".join(map(str, [*executable._prepared.contents, 0]))
    numbers = {"WORDS": entry.words, "ARGUMENTS_AT": entry.arguments_at, "SHAPES_AT": entry.shapes_at}
    numbers |= {"RESULT_AT": result.address_at, "RESULT_SHAPE_AT": result.shape_at, "RESULT_STAGE": result.stage}
    yield from (f"#define {name}_{key} {value}" for key, value in numbers.items())
    yield f"_Alignas(64) const unsigned char {name}_WEIGHTS[] = {{{weights}}};"
    yield f"const char *{name}_MESSAGES[] = {{{', '.join(map(json.dumps, executable._binary.messages))}}};"


@pytest.mark.skipif(not (shutil.which("cc") and shutil.which("objcopy")), reason="needs cc and objcopy")
def test_two_programs_are_called_from_c(tmp_path):
    header = [f"#define {member.name} {member.value}" for member in (*Slot, *Status)]
    header.append(f"#define POOL_BYTES {POOL_BYTES}")
    for name, executable in {
        "picks": confluir.compile(Picks(), (torch.ones(4, 3, dtype=torch.int64),), dynamic_shapes=[{0: "n"}]),
        "counts": confluir.compile(counts, (torch.tensor(3),)),
    }.items():
        write_objects(name, executable, tmp_path)
        header += declarations(name.upper(), executable)
    (tmp_path / "program.h").write_text("\n".join([*header, ""]))

    # `-z text` refuses code that is not position independent.
    library = ["-shared", "-Wl,-z,text,-z,defs", "-o", "libboth.so", *tmp_path.glob("*.o"), "-lm", "-pthread"]
    caller = [Path(__file__).with_name("caller.c"), "-I.", "-L.", "-lboth", "-Wl,-rpath,$ORIGIN", "-o", "caller"]
    for arguments in (library, caller):
        subprocess.run(["cc", *arguments], cwd=tmp_path, check=True)
    lines = subprocess.check_output([tmp_path / "caller"], text=True, timeout=120).splitlines()
    assert [line.partition(" (at ")[0] for line in lines] == [
        "2 picked, the last 10.5, in call 1",
        "1 picked, the last 1.5, in call 101",
        "input 'ids': expected shape [n, 3] with n = 5, got [5, 4]",
        "input 'ids': index out of range: expected an index into 10 elements, got 10",
        "2 picked, the last 3, in call 2",
        "cancelled at poll 2",
    ]
