"""Feeds `confluir.load` damaged files. Each must raise ArtifactError or load; none may crash or hang.

Half keep their checksum, as a bad disk or transfer leaves them. The others are sealed again after a change to the
manifest or to the structure of the object code, so that they reach the parsers. Those are loaded but never called: the
code in a file is trusted.
"""

import argparse
import copy
import faulthandler
import io
import random
import struct
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import confluir
from confluir.runtime import container

FIXTURES = sorted((Path(__file__).parents[1] / "tests" / "runtime" / "files").glob("*.cfl"))
_ODD_VALUES = [None, True, -1, 0, 1, 2, 1 << 31, 1 << 63, 1 << 200, 0.5, float("nan"), "", "\0", "\ud800", "x" * 999]
_ODD_VALUES += [[], [[]], [0], [[1, 0]], [[1, ["//", 1, 0]]], [[1, ["%", [[1, 0]], -1]]], {}, {"kind": "leaf"}]
_MOST_SECONDS = 20


def damaged(data, rng):
    """Other bytes than `data`, under its checksum."""
    start, length = rng.randrange(rng.choice([64, len(data)])), rng.choice([1, 1, 2, 8, 4096])
    head, old, tail = data[:start], data[start : start + length], data[start + length :]
    flipped = bytes([old[0] ^ 1 << rng.randrange(8)]) + old[1:]
    new = [head, head + tail, head + old + old + tail, head + flipped + tail, head + rng.randbytes(len(old)) + tail]
    return rng.choice([item for item in [*new, data + rng.randbytes(length)] if item != data])


def sealed(record, sections):
    file = io.BytesIO()
    container.write(file, record, sections)
    return file.getvalue()


def with_other_manifest(record, sections, rng):
    record = copy.deepcopy(record)
    version = record.pop("version")  # which is part of the header
    places = list(_places(record))
    for parent, key in rng.sample(places, rng.choice([1, 1, 3])):
        donor, donor_key = rng.choice(places)
        parent[key] = copy.deepcopy(rng.choice([rng.choice(_ODD_VALUES), donor[donor_key]]))
    if rng.random() < 0.3:
        parent, key = rng.choice(places)
        del parent[key]
    return sealed(record | {"version": version}, sections)


def with_other_object(record, sections, rng):
    number = rng.choice(record["contents"]["binary"]["objects"])
    code = bytearray(sections[number])
    (table,) = struct.unpack_from("<Q", code, 0x28)
    for _ in range(rng.choice([1, 2, 6])):
        # The header, the table of sections, and the symbols and relocations that come just before that.
        start = rng.choice([rng.randrange(64), rng.randrange(table, len(code)), rng.randrange(table // 2, table)])
        code[start] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
    return sealed(record, [*sections[:number], bytes(code), *sections[number + 1 :]])


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def fuzz(source, path, cases, seed=0):
    """How often each outcome came. The file that breaks the rule stays at `path`."""
    data, (record, sections), outcomes = source.read_bytes(), container.read(source), Counter()
    for case in range(cases):
        rng = random.Random(f"{seed} {case}")
        mutate = [None, with_other_manifest, None, with_other_object][case % 4]
        path.unlink(missing_ok=True)
        path.write_bytes(mutate(record, sections, rng) if mutate else damaged(data, rng))
        try:
            confluir.load(path)
        except confluir.ArtifactError:
            outcomes["refused after sealing" if mutate else "refused"] += 1
        else:
            assert mutate, f"case {case}: a damaged file was loaded"
            outcomes["loaded after sealing"] += 1
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=FIXTURES, help="default: those of the tests")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    path, outcomes = Path(tempfile.mkdtemp(), "case.cfl"), Counter()
    print(f"a file that fails stays at {path}", file=sys.stderr)
    faulthandler.enable()
    deadline = time.monotonic() + options.seconds
    while time.monotonic() < deadline:
        for source in options.files:
            faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
            outcomes += fuzz(source, path, 100, f"{options.seed} {outcomes.total()}")
    faulthandler.cancel_dump_traceback_later()
    path.unlink()
    path.parent.rmdir()
    print(f"{outcomes.total():,} files:", ", ".join(f"{count:,} {name}" for name, count in outcomes.items()))


if __name__ == "__main__":
    main()
