"""The flow of `afm score`: it scores a file of predictions that were made elsewhere."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afm.core.errors import AfmError
from afm.core.records import validated
from afm.ports.reward import CheckVerifierRequest, Reward, ScoreRequest
from afm.readers.predictions import PREDICTION_KEYS, scoring_fields
from afm.readers.row import Row, plain_value
from afm.readers.row_files import read_rows

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class ScoredRow:
    line: dict[str, Any]
    """What is printed for the row."""
    error: AfmError | None = None
    """Why the row is unscored."""


async def score_file(file: Path, reward: Reward, project: str, run: str, verifier: str) -> AsyncIterator[ScoredRow]:
    """Yields in the file's order. The rows before a broken line are yielded before its error is raised."""
    await reward.check_verifier(validated(CheckVerifierRequest, {"verifier": verifier}))
    scope = {"project": project, "run": run, "verifier": verifier}
    pending: deque[asyncio.Task[ScoredRow]] = deque()
    try:
        for number, row in enumerate(read_rows(file, PREDICTION_KEYS), 1):
            pending.append(asyncio.create_task(_score_row(row, number, reward, scope)))
            if len(pending) == _ROWS_AT_ONCE:
                yield await pending.popleft()
    except Exception:
        while pending:
            yield await pending.popleft()
        raise
    while pending:
        yield await pending.popleft()


async def _score_row(row: Row, number: int, reward: Reward, scope: dict[str, str]) -> ScoredRow:
    given_id = row.first_of("id", "task_id", "question_id")
    line = {"id": number if given_id is None else plain_value(given_id), "outcome": "unscored", "score": None}
    try:
        result = await reward.score(validated(ScoreRequest, {**scope, **scoring_fields(row, scope["verifier"])}))
    except AfmError as error:
        return ScoredRow({**line, "reason": f"{row.place}: {str(error).removeprefix(f'{row.place}: ')}"}, error)
    reason = {"reason": result.reason} if result.reason else {}
    parts = {"part_scores": result.part_scores} if result.part_scores else {}
    return ScoredRow({**line, "outcome": result.verdict, "score": result.score, **parts, **reason})
