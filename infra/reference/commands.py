"""The page of commands and their flags."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from afm_cli.main import app
from infra.reference.markdown import code, table

_INTRODUCTION = """\
# Commands and flags

This page lists every `afm` command with its arguments and flags. Each command also takes `--home DIR` and `--help`.
[Output and exit codes](output.md) describes what all commands have in common."""
_IN_THE_USAGE = {"project": "[--project NAME]", "as_json": "[--json]"}


def commands_page() -> Iterator[str]:
    commands = dict(sorted(offered_commands(typer.main.get_command(app), "afm")))
    yield _INTRODUCTION
    links = {name: f"[`{name}`](#{name.replace(' ', '-')})" for name in commands}
    yield table(["Command", "What it does"], ([links[name], command.help] for name, command in commands.items()))
    for name, command in commands.items():
        own = [one for one in command.params if not one.hidden and one.name not in ("home", *_IN_THE_USAGE)]
        usage = [
            _name_of(one) if one.required else f"[{_name_of(one)}]" for one in own if one.param_type_name == "argument"
        ]
        usage += [_IN_THE_USAGE[one.name] for one in command.params if one.name in _IN_THE_USAGE]
        yield f"## {name}\n\n`{' '.join([name, *usage])}`"
        rows = ([code(_name_of(one)), _default_of(one), one.help] for one in own if one.help)
        yield table(["Argument or flag", "Default", "Description"], rows)


def offered_commands(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    children = getattr(command, "commands", {})
    if not command.hidden and (not children or command.invoke_without_command):
        yield name, command
    for word, child in children.items():
        yield from offered_commands(child, f"{name} {word}")


def _name_of(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    if not parameter.help:
        raise SystemExit(f"{parameter.opts[0]} needs a help text")
    return ", ".join([*parameter.opts, *parameter.secondary_opts])


def _default_of(parameter: Any) -> str:
    default = parameter.default
    if parameter.required:
        return "Required"
    return "" if default is False else code(str(default) if isinstance(default, Path) else default)
