"""The commands `afm init` and `afm schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from afm.core.errors import InvalidInput
from afm_cli.commands.options import RECIPE_FILE, Home
from afm_cli.output.terminal import show

app = typer.Typer()

_SCHEMA_FILE = Path("recipe.schema.json")


@app.command()
def init(
    name: Annotated[str, typer.Argument(help="The name of the shipped recipe to start from.")] = "quickstart",
    list_only: Annotated[
        bool, typer.Option("--list", help="List the names of the shipped recipes, and write nothing.")
    ] = False,
    home: Home = None,
) -> None:
    """Write a commented recipe.yaml in this folder, and beside it a JSON Schema for your editor."""
    folder = _shipped_recipes()
    sources = {file.stem: file for file in sorted(folder.rglob("*.yaml"))}
    if list_only:
        show("\n".join(sources))
        return
    if name not in sources:
        raise InvalidInput(f"There is no recipe {name!r}; there are: {', '.join(sources)}")
    if RECIPE_FILE.exists() or RECIPE_FILE.is_symlink():
        raise InvalidInput(f"{RECIPE_FILE} is already here. Move it, or run this in another folder")
    text = sources[name].read_text(encoding="utf-8")
    text = text.replace(f" recipes/{sources[name].relative_to(folder).as_posix()}", "")  # From its sample commands.
    _SCHEMA_FILE.write_text(f"{_schema_text()}\n", encoding="utf-8")
    with RECIPE_FILE.open("x", encoding="utf-8") as file:
        file.write(f"# yaml-language-server: $schema={_SCHEMA_FILE}\n{text}")
    show(f"Wrote {RECIPE_FILE} and {_SCHEMA_FILE}. `afm run --dry-run` checks the recipe, and `afm run` runs it.")


@app.command()
def schema(home: Home = None) -> None:
    """Print the JSON Schema of a recipe."""
    show(_schema_text())


def _schema_text() -> str:
    from afm.recipe.schema import recipe_schema

    return json.dumps(recipe_schema(), indent=2)


def _shipped_recipes() -> Path:
    """A wheel has them inside this package, and a checkout at its root."""
    package = Path(__file__).parents[1]
    return package / "recipes" if (package / "recipes").is_dir() else package.parents[1] / "recipes"
