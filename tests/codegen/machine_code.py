"""Reads an executable's instructions."""

import re
import shutil
import subprocess
import tempfile

import pytest


def innermost_loops(executable):
    """The instructions of each loop that has no jump inside."""
    if shutil.which("objdump") is None:
        pytest.skip("needs objdump")
    return [loop for code in executable._binary.objects for function in _functions(code) for loop in _loops(function)]


def _functions(code):
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        return subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", file.name], text=True).split("\n\n")


def _loops(function):
    lines = {int(address, 16): text for address, text in re.findall(r"^ *([0-9a-f]+):\t(.*)$", function, re.MULTILINE)}
    for end, text in lines.items():
        if jump := re.match(r"j\w+ +([0-9a-f]+) ", text):
            body = [line for address, line in lines.items() if int(jump[1], 16) <= address <= end]
            if sum(line.startswith("j") for line in body) == 1:
                yield body
