"""Plain values skip Typer's validation, and must reach a command exactly as they would with it."""

import subprocess
import sys

import pytest
from typer.core import TyperGroup
from typer.main import get_command

from tokenbook.cli.app import build_cli

TEXTS = ["json", "table", "a b", " 7", "0", "고객", "", "line\nbreak", "\udcff"]


def commands(command):
    yield command
    for subcommand in getattr(command, "commands", {}).values():
        yield from commands(subcommand)


def parsed(command, arguments):
    try:
        return repr(command.make_context("command", list(arguments)).params)
    except Exception as error:
        return repr(error)


def test_every_parameter_gets_what_typer_would_give_it():
    plain, validated = build_cli(), build_cli()
    validated.info.cls = TyperGroup
    pairs = zip(commands(get_command(plain)), commands(get_command(validated)), strict=True)
    for ours, theirs in pairs:
        needed = ["x" for each in ours.params if each.required and each.opts[0][0] != "-"]
        options = [each.opts[0] for each in ours.params if each.opts[0].startswith("-")]
        lines = [[], needed, *([text] * len(needed) for text in TEXTS)]
        lines += [[*needed, o, text] for o in options if o != "--version" for text in TEXTS]
        lines += [[*needed, o, "a", o, "b"] for o in options if o != "--version"]
        for line in lines:
            assert parsed(ours, line) == parsed(theirs, line), (ours.name, line)


@pytest.mark.parametrize(
    "line", ["report --by user --where feature=a --format json", "calls", "keys create a", "audit"]
)
def test_a_usual_command_does_not_load_pydantic(home, line):
    command = [sys.executable, "-X", "importtime", "-m", "tokenbook", *line.split()]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "tokenbook.cli.app" in imports and "pydantic" not in imports
