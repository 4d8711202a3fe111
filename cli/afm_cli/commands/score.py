"""The command `afm score`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afm.core.errors import InvalidInput
from afm.core.exit_codes import ExitCode
from afm_cli.commands.options import Home, Project
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import print_stderr, show_json

if TYPE_CHECKING:
    from afm_cli.host.platform import Platform

app = typer.Typer()


@app.command()
def score(
    file: Annotated[
        Path, typer.Argument(help="The file to score. Each row needs a `prediction`, and usually an `answer`.")
    ],
    verifier: Annotated[
        str,
        typer.Option(
            help="The verifier that scores each row that names none: exact, exact-all, exact-first, f1, choice, math, "
            "code, calls, judge, rubric, or one from a plugin."
        ),
    ] = "exact",
    run: Annotated[
        str, typer.Option(help="The name of the run whose budget the judge's calls count against.")
    ] = "score",
    project: Project = "default",
    home: Home = None,
) -> None:
    """Score a file of predictions, and print one JSON line for each row, in order."""
    from afm_trainers.evaluation.predictions import score_file

    outcomes: Counter[str] = Counter()
    exit_codes = {ExitCode.DONE}

    async def score_rows(platform: "Platform") -> None:
        async for row in score_file(file, platform.services.reward, project, run, verifier):
            show_json(row.line)
            outcomes[row.line["outcome"]] += 1
            exit_code = ExitCode.BAD_INPUT if isinstance(row.error, InvalidInput) else ExitCode.FAILED
            if row.error and exit_code not in exit_codes:  # Only the first error of each kind goes to stderr.
                print_stderr(f"Error: {row.line['reason']}")
                exit_codes.add(exit_code)

    on_platform(home, project, score_rows)
    print_stderr(", ".join(f"{outcomes[outcome]:,} {outcome}" for outcome in ("correct", "wrong", "unscored")) + ".")
    raise typer.Exit(max(exit_codes))
