"""The commands `afm init` and `afm schema`."""

import json
from os.path import lexists
from pathlib import Path
from typing import Annotated

import typer

from afm.core.errors import InvalidInput
from afm_cli.commands.options import RECIPE_FILE, Home
from afm_cli.commands.templates import TEMPLATES, shipped_recipes, template_files
from afm_cli.output.terminal import print_stderr, show

app = typer.Typer()

_SCHEMA_FILE = Path("recipe.schema.json")


@app.command()
def init(
    name: Annotated[
        str | None,
        typer.Argument(help="The name of the template or other shipped recipe to start from. Default: quickstart."),
    ] = None,
    list_only: Annotated[
        bool, typer.Option("--list", help="List the names of the shipped recipes, and write nothing.")
    ] = False,
    describe: Annotated[
        bool,
        typer.Option(
            "--templates", help="Say what each template, or the one named, is for and what it needs, and write nothing."
        ),
    ] = False,
    home: Home = None,
) -> None:
    """Write a commented recipe.yaml in this folder, with the files of its template and a JSON Schema for your editor.

    No file is ever overwritten.
    """
    if describe and list_only:
        raise InvalidInput("Give --list or --templates, and not both")
    if describe:
        _describe_templates(name)
    elif list_only:
        if name is not None:
            print_stderr(f"--list names every recipe, so {name!r} has no effect.")
        show("\n".join(shipped_recipes()))
    else:
        _write_template("quickstart" if name is None else name)
        if home:
            print_stderr(f"The files are in this folder. To keep state in {home}, give --home to the next commands.")


@app.command()
def schema(home: Home = None) -> None:
    """Print the JSON Schema of a recipe."""
    show(_schema_text())


def _schema_text() -> str:
    from afm.recipe.schema import recipe_schema

    return json.dumps(recipe_schema(), indent=2)


def _describe_templates(only: str | None) -> None:
    if only is not None and only not in TEMPLATES:
        raise InvalidInput(f"There is no template {only!r}; there are: {', '.join(TEMPLATES)}")
    for name, template in TEMPLATES.items():
        if only in (None, name):
            show(f"{name}\n  {template.purpose}\n  {template.needs}")


def _write_template(name: str) -> None:
    texts, schema_text = template_files(name), f"{_schema_text()}\n"
    texts[RECIPE_FILE] = f"# yaml-language-server: $schema={_SCHEMA_FILE}\n{texts[RECIPE_FILE]}"
    if in_the_way := [path for path in filter(lexists, texts) if path == RECIPE_FILE or not _holds(path, texts[path])]:
        verb, pronoun = ("is", "it") if len(in_the_way) == 1 else ("are", "them")
        raise InvalidInput(f"{_listed(in_the_way)} {verb} already here. Move {pronoun}, or run this in another folder")
    if lexists(_SCHEMA_FILE) and not _holds(_SCHEMA_FILE, schema_text):
        print_stderr(f"Kept the {_SCHEMA_FILE} that is here. `afm schema` prints this version's.")
    written = [path for path in (*texts, _SCHEMA_FILE) if not lexists(path)]
    for path in reversed(written):  # The recipe comes last, so that the command can be repeated if a write fails.
        _create(path, texts.get(path, schema_text))

    wrote = f"Wrote {_listed(written)}."
    if (template := TEMPLATES.get(name)) and template.commands:
        show("\n".join([wrote, template.purpose, template.needs, "Next:", *(f"  {one}" for one in template.commands)]))
    else:
        show(f"{wrote} `afm run --dry-run` checks the recipe, and `afm run` runs it.")


def _create(path: Path, text: str) -> None:
    """Leaves no part of a file, which the next attempt would take for the user's own."""
    file = path.open("x", encoding="utf-8")
    try:
        with file:
            file.write(text)
    except BaseException:
        path.unlink()
        raise


def _listed(paths: list[Path]) -> str:
    *others, last = map(str, paths)
    return f"{', '.join(others)} and {last}" if others else last


def _holds(path: Path, text: str) -> bool:
    content = text.encode()
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
