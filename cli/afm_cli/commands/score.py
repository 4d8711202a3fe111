"""afm score."""

import asyncio
from collections import Counter, deque
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from afm.core.exit_codes import ExitCode
from afm_cli.commands.options import Home, Project
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import complain, show_json

if TYPE_CHECKING:
    from afm.ports.reward import Reward
    from afm.readers.row import Row
    from afm_cli.host.platform import Platform

app = typer.Typer()

_AT_ONCE = 64
_VERIFIER_HELP = "exact, exact-all, exact-first, f1, choice, math, code, judge, or an installed one."


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="Rows with `prediction` and `answer`.")],
    verifier: Annotated[str, typer.Option(help=_VERIFIER_HELP)] = "exact",
    run: Annotated[str, typer.Option(help="Whose budget the judge's calls count against.")] = "score",
    project: Project = "default",
    home: Home = None,
) -> None:
    """Score a file of predictions. Prints one JSON line for each row, in order."""
    from afm.core.records import validated
    from afm.ports.reward import CheckVerifierRequest
    from afm.readers.predictions import PREDICTION_KEYS
    from afm.readers.rows import read_rows

    outcomes: Counter[str] = Counter()
    exit_codes = {ExitCode.DONE}

    async def print_next(pending: deque[asyncio.Task[tuple[dict[str, Any], ExitCode]]]) -> None:
        line, exit_code = await pending.popleft()
        show_json(line)
        outcomes[line["outcome"]] += 1
        if exit_code not in exit_codes:
            complain(f"Error: {line['reason']}")
            exit_codes.add(exit_code)

    async def score_rows(platform: "Platform") -> None:
        reward, scope = platform.services.reward, {"project": project, "run": run, "verifier": verifier}
        await reward.check_verifier(validated(CheckVerifierRequest, {"verifier": verifier}))
        pending: deque[asyncio.Task[tuple[dict[str, Any], ExitCode]]] = deque()
        try:
            for number, row in enumerate(read_rows(file, PREDICTION_KEYS), 1):
                pending.append(asyncio.create_task(_line_for(row, number, reward, scope)))
                if len(pending) == _AT_ONCE:
                    await print_next(pending)
        except Exception:  # The rows before a broken line are still printed.
            while pending:
                await print_next(pending)
            raise
        while pending:
            await print_next(pending)

    on_platform(home, project, score_rows)
    complain(", ".join(f"{outcomes[outcome]:,} {outcome}" for outcome in ("correct", "wrong", "unscored")) + ".")
    raise typer.Exit(max(exit_codes))


async def _line_for(
    row: "Row", number: int, reward: "Reward", scope: dict[str, str]
) -> tuple[dict[str, Any], ExitCode]:
    from afm.core.errors import AfmError, InvalidInput
    from afm.core.records import validated
    from afm.ports.reward import ScoreRequest
    from afm.readers.predictions import scoring_fields
    from afm.readers.row import plain_value

    given_id = row.first_of("id", "task_id", "question_id")
    line = {"id": number if given_id is None else plain_value(given_id), "outcome": "unscored", "score": None}
    try:
        result = await reward.score(validated(ScoreRequest, {**scope, **scoring_fields(row)}))
    except AfmError as error:
        reason = f"{row.place}: {str(error).removeprefix(f'{row.place}: ')}"
        return {**line, "reason": reason}, ExitCode.BAD_INPUT if isinstance(error, InvalidInput) else ExitCode.FAILED
    reason_given = {"reason": result.reason} if result.reason else {}
    return {**line, "outcome": result.verdict, "score": result.score, **reason_given}, ExitCode.DONE
