"""afm run, the commands for one stage, and afm report."""

import asyncio
from collections.abc import Collection
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from afm_cli.commands.options import RECIPE_FILE, AsJson, Home, Project

app = typer.Typer()

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A manifest of kind AgentPipeline.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="A.B=C", help="Change a field, as in rl.steps=20.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check the recipe, and say what would run and what is missing.")
]


class TrainingStage(StrEnum):
    SFT = "sft"
    RL = "rl"


@app.command()
def run(
    recipe: RecipeFile = RECIPE_FILE, overrides: Overrides = None, dry_run: DryRun = False, home: Home = None
) -> None:
    """Run a recipe's stages. Run again, it resumes."""
    run_stages(recipe, overrides, dry_run, home, ())


@app.command()
def distill(
    recipe: RecipeFile = RECIPE_FILE, overrides: Overrides = None, dry_run: DryRun = False, home: Home = None
) -> None:
    """Run a recipe's distillation."""
    run_stages(recipe, overrides, dry_run, home, ["distill"])


@app.command()
def train(
    recipe: RecipeFile = RECIPE_FILE,
    stage: Annotated[TrainingStage | None, typer.Option(help="sft or rl. Default: both.")] = None,
    overrides: Overrides = None,
    dry_run: DryRun = False,
    home: Home = None,
) -> None:
    """Run a recipe's SFT and RL."""
    run_stages(recipe, overrides, dry_run, home, [stage] if stage else list(TrainingStage))


@app.command()
def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A recipe's name.")],
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Show what a run has found so far."""
    from afm.core.extras import require_extra
    from afm.runtime.settings import load_settings

    require_extra("services")
    from afm_cli.commands.recipe_run import stored_report
    from afm_cli.output.results import show_report
    from afm_cli.output.terminal import show_json

    (show_json if as_json else show_report)(asyncio.run(stored_report(run, load_settings(home), project)))


def run_stages(
    path: Path, overrides: list[str] | None, dry_run: bool, home: Path | None, only: Collection[str]
) -> None:
    from afm.core.errors import InvalidInput
    from afm.core.extras import require_extra
    from afm.recipe.loading import load_recipe
    from afm.runtime.settings import load_settings

    if path == RECIPE_FILE and not path.exists():
        raise InvalidInput(f"There is no {path} here. Name a recipe, or write one with `afm init`")
    settings, recipe = load_settings(home), load_recipe(path, overrides or ())
    require_extra("services", *(["torch"] if recipe.spec.model else []))
    from afm_cli.commands.dry_run import show_dry_run
    from afm_cli.commands.recipe_run import run_recipe

    if dry_run:
        asyncio.run(show_dry_run(recipe, settings, only))
    else:
        raise typer.Exit(asyncio.run(run_recipe(recipe, settings, only)))
