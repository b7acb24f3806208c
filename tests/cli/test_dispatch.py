import os
import shlex
import subprocess
import sys

import pytest

import confluir
from confluir.cli.parser import EXAMPLES, make_parser


def test_version(cli):
    assert cli("--version").out == f"confluir {confluir.__version__}\n"


def test_a_command_is_required(cli):
    assert "usage: confluir" in cli("", status=2).err


def test_an_interrupt_is_quiet(cli, monkeypatch):
    def interrupted(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(confluir, "capture", interrupted)
    assert cli("import add.mlir", status=130) == ("", "")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "confluir", "import", "add.mlir"]
        process = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (141, "")


@pytest.mark.parametrize(("argument", "unwanted"), [("--help", {"torch", "torch_mlir"}), ("doctor", {"torch"})])
def test_imports_no_more_than_it_needs(argument, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "confluir", argument]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert "confluir" in imported
    assert not imported & unwanted


@pytest.mark.parametrize("command", EXAMPLES)
def test_help_ends_with_examples_that_parse(cli, command):
    example = cli(f"{command} --help").out.rpartition("\nexample")[2]
    lines = [shlex.split(line.partition(">")[0]) for line in example.splitlines()[1:]]
    assert {make_parser(command).parse_args(line[1:]).command for line in lines} == {command}


@pytest.mark.parametrize(
    ("words", "offer"),
    [
        ("ins", "inspect"),
        ("run --sha", "--shape"),
        ("run --precision b", "bf16"),
        ("run ad", "add.mlir"),
        ("compile --target armv8.6", "armv8.6-a"),
    ],
)
def test_bash_completes(cli, words, offer):
    typed = f"COMP_WORDS=(confluir {words}); COMP_CWORD={len(words.split())}"
    script = f'{cli("completion bash").out}\n{typed}; _shtab_confluir; echo "${{COMPREPLY[@]}}"'
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split() == [offer]


@pytest.mark.parametrize("command", ["", "run"])
def test_help_is_a_word_too(cli, command):
    assert cli(f"help {command}") == cli(f"{command} --help")
