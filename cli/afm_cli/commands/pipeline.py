"""The commands `afm run`, `afm distill`, `afm train` and `afm report`."""

import asyncio
import signal
from collections.abc import Collection
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from afm.core.exit_codes import ExitCode
from afm_cli.commands.options import RECIPE_FILE, AsJson, Home, Project
from afm_cli.host.run_command import on_platform
from afm_cli.host.sigterm import until_sigterm
from afm_cli.output.exit_codes import GATE_EXIT_CODES
from afm_cli.output.terminal import print_stderr, show, show_json

app = typer.Typer()

RecipeFile = Annotated[
    Path, typer.Argument(metavar="RECIPE", help="The recipe to run, a YAML file of kind AgentPipeline.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="A.B=C",
        help="Change one field of the recipe for this command, as in rl.steps=20. Repeat the flag for several.",
    ),
]
DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run", help="Run nothing. Check the recipe, and say which stages would run and what is missing."
    ),
]


class TrainingStage(StrEnum):
    SFT = "sft"
    RL = "rl"


@app.command()
def run(
    recipe: RecipeFile = RECIPE_FILE, overrides: Overrides = None, dry_run: DryRun = False, home: Home = None
) -> None:
    """Run all of a recipe's stages. If you run it again, it resumes where it stopped."""
    run_stages(recipe, overrides, dry_run, home, ())


@app.command()
def distill(
    recipe: RecipeFile = RECIPE_FILE, overrides: Overrides = None, dry_run: DryRun = False, home: Home = None
) -> None:
    """Run a recipe's distill stage, which makes its training data."""
    run_stages(recipe, overrides, dry_run, home, ["distill"])


@app.command()
def train(
    recipe: RecipeFile = RECIPE_FILE,
    stage: Annotated[
        TrainingStage | None, typer.Option(help="Run only this training stage: sft or rl. Default: both.")
    ] = None,
    overrides: Overrides = None,
    dry_run: DryRun = False,
    home: Home = None,
) -> None:
    """Run a recipe's training stages, SFT and RL."""
    run_stages(recipe, overrides, dry_run, home, [stage] if stage else list(TrainingStage))


@app.command()
def report(
    run: Annotated[
        str,
        typer.Argument(metavar="RUN", help="The name of the run, for its latest attempt, or NAME/NUMBER for another."),
    ],
    html: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False,
            help="Also write the evaluation to this file, as one HTML page that plots accuracy against cost. Default: "
            "no page.",
        ),
    ] = None,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Show the results of a run's finished stages."""
    from afm.core.extras import require_extra

    require_extra("services")
    from afm.runtime.files.scratch import publish_text
    from afm_cli.output.results import show_report
    from afm_trainers.pipeline.report import RunReport

    found = on_platform(home, project, lambda platform: RunReport.of(run, platform.services, platform.artifacts))
    if html:
        publish_text(found.html(), html)
    if as_json:
        show_json(found)
        return
    if found.state != "done":
        show(f"{found.run}/{found.attempt}: {found.state}. {found.reason}".strip())
        show(f"This shows only the stages that it has finished. `afm status {found.run}` lists the run's attempts.")
    show_report(found)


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
    from afm_cli.host.recipes import run_recipe, show_dry_run
    from afm_cli.output.results import show_promotion, show_report

    if dry_run:
        asyncio.run(show_dry_run(recipe, settings, only))
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        outcome = asyncio.run(until_sigterm(partial(run_recipe, recipe, settings, only)))
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
    show_report(outcome.report)
    if promotion := outcome.report.promotion:
        show_promotion(promotion, outcome.holder)
    show(f"Report: {outcome.report_file}")
    if promotion and not only:
        raise typer.Exit(GATE_EXIT_CODES[promotion.decision])
    if not outcome.finished:
        print_stderr("Outages left too many episodes unscored. Run this again when the services are back.")
        raise typer.Exit(ExitCode.FAILED)
