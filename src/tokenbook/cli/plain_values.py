"""Lets a command have the values that need no conversion without Typer's validation.

That validation loads pydantic, which takes a third of a short command's time. Typer still parses
the command line, and still converts or rejects every other value.
"""

from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from typer.core import TyperGroup


class PlainValuesGroup(TyperGroup):
    """The top-level command. It sets up the parameters of all the commands below it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _pass_plain_values(self)


def _pass_plain_values(command: Any) -> None:
    hints = get_type_hints(command.callback) if command.callback else {}
    for parameter in command.get_params(command.context_class(command)):  # With --help.
        hint, validate = hints.get(parameter.name), parameter.process_value
        parameter.process_value = partial(_process, parameter, hint, validate)
    for subcommand in getattr(command, "commands", {}).values():
        _pass_plain_values(subcommand)


def _process(parameter: Any, hint: Any, validate: Any, context: Any, value: Any) -> Any:
    is_default = not parameter.required and value is parameter.default
    if not ((is_default and type(value) in (NoneType, int)) or _is_plain(value, hint)):
        return validate(context, value)
    value = list(value) if isinstance(value, tuple) else value
    return parameter.callback(context, parameter, value) if parameter.callback else value


def _is_plain(value: object, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_is_plain(value, each) for each in arguments)
    if origin is list and isinstance(value, list | tuple):
        return bool(value) and all(_is_plain(item, arguments[0]) for item in value)
    is_text = isinstance(value, str) and value.isprintable()
    return is_text and (hint is str or (origin is Literal and value in arguments))
