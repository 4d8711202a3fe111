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
        str, typer.Argument(help="The name of the template or other shipped recipe to start from.")
    ] = "quickstart",
    list_only: Annotated[
        bool, typer.Option("--list", help="List the names of the shipped recipes, and write nothing.")
    ] = False,
    describe: Annotated[
        bool, typer.Option("--templates", help="Say what each template is for and what it needs, and write nothing.")
    ] = False,
    home: Home = None,
) -> None:
    """Write a commented recipe.yaml in this folder, with the files of its template and a JSON Schema for your editor.

    No file is ever overwritten.
    """
    if describe:
        show("\n".join(f"{name}\n  {one.purpose}\n  {one.needs}" for name, one in TEMPLATES.items()))
    elif list_only:
        show("\n".join(shipped_recipes()))
    else:
        _write_template(name)


@app.command()
def schema(home: Home = None) -> None:
    """Print the JSON Schema of a recipe."""
    show(_schema_text())


def _schema_text() -> str:
    from afm.recipe.schema import recipe_schema

    return json.dumps(recipe_schema(), indent=2)


def _write_template(name: str) -> None:
    texts, schema_text = template_files(name), f"{_schema_text()}\n"
    texts[RECIPE_FILE] = f"# yaml-language-server: $schema={_SCHEMA_FILE}\n{texts[RECIPE_FILE]}"
    for path, text in texts.items():
        if lexists(path) and (path == RECIPE_FILE or not _holds(path, text)):
            raise InvalidInput(f"{path} is already here. Move it, or run this in another folder")
    if lexists(_SCHEMA_FILE) and not _holds(_SCHEMA_FILE, schema_text):
        print_stderr(f"Kept the {_SCHEMA_FILE} that is here. `afm schema` prints this version's.")
    written = [path for path in (*texts, _SCHEMA_FILE) if not lexists(path)]
    for path in reversed(written):  # The recipe comes last, so that the command can be repeated if a write fails.
        with path.open("x", encoding="utf-8") as file:
            file.write(texts.get(path, schema_text))

    *others, last = map(str, written)
    wrote = f"Wrote {', '.join(others)}{' and ' * bool(others)}{last}."
    if (template := TEMPLATES.get(name)) and template.commands:
        show("\n".join([wrote, template.purpose, template.needs, "Next:", *(f"  {one}" for one in template.commands)]))
    else:
        show(f"{wrote} `afm run --dry-run` checks the recipe, and `afm run` runs it.")


def _holds(path: Path, text: str) -> bool:
    content = text.encode()
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
