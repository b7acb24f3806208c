"""Print a script that makes a shell complete commands, flags and file names."""

import argparse

from confluir.cli.parser import make_parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "tcsh"))


def execute(options: argparse.Namespace) -> None:
    import shtab

    from confluir.codegen.isa import TARGETS

    parser = make_parser()
    (commands,) = (action for action in parser._actions if action.dest == "command")
    for command in dict(commands.choices or {}).values():
        for action in command._actions:
            if action.metavar == "CPU":
                action.choices = sorted(TARGETS)
            elif action.nargs != 0 and action.choices is None and action.type is not int:
                action.complete = shtab.FILE
    print(shtab.complete(parser, options.shell))
