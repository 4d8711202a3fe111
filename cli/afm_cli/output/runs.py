"""Prints runs and their attempts: as a list, one in full, or side by side."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from statistics import fmean
from typing import Any

from afm.core.trajectory import Mode
from afm.evaluation.curves import Curve
from afm.evaluation.run_comparison import ComparedAttempt, RunComparison, settings_of
from afm.ports.runs import Attempt, AttemptStage, AttemptState, StageState
from afm_cli.output.results import SUMMARY_ROWS
from afm_cli.output.terminal import show, show_table
from afm_trainers.evaluation.tables import format_accuracy, format_change

_CURVES = ("loss", "validation/loss", "reward", "accuracy", "validation/accuracy", "validation/teacher_kl")
_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 12
_CELL_CHARACTERS = 100
_LISTED_ATTEMPTS = 20


def attempt_json(attempt: Attempt) -> dict[str, Any]:
    settings = {"settings": settings_of(attempt)} if attempt.recipe_json else {}
    fields = attempt.model_dump(mode="json", exclude={"recipe_json"})
    return {"address": attempt.address, **fields, "gate": attempt.gate, **settings}


def show_attempts(attempts: Sequence[Attempt]) -> None:
    rows = [
        (one.address, one.state, _last_stage(one), _time(one.started), _took(one), _who(one), _short(one.reason))
        for one in attempts
    ]
    show_table(["attempt", "state", "stage", "started", "took", "by", "why it ended"], rows)


def show_attempt(attempt: Attempt, of_run: Sequence[Attempt]) -> None:
    is_cut_short = attempt.state is not AttemptState.DONE and _last_stage(attempt)
    show(f"{attempt.address}: {attempt.state}{f' at {_last_stage(attempt)}' if is_cut_short else ''}")
    if attempt.reason:
        show(attempt.reason)
    by = f" by {_who(attempt)}" * bool(_who(attempt)) + f", as {attempt.command}" * bool(attempt.command)
    show(f"Started {_time(attempt.started)}{by}. It {'took' if attempt.ended else 'has run for'} {_took(attempt)}.\n")
    rows = [(stage.name, _state_of(stage, attempt), _took(stage), stage.headline) for stage in attempt.stages]
    show_table(["stage", "state", "took", "result"], rows)
    if len(of_run) > 1:
        show("")
        show_attempts(of_run[:_LISTED_ATTEMPTS])
    if len(of_run) > _LISTED_ATTEMPTS:
        show(f"These are the latest of {len(of_run):,} attempts. --json lists them all.")


def show_comparison(comparison: RunComparison) -> None:
    sides = comparison.attempts
    rows = [["state", *(side.attempt.state for side in sides)]]
    rows += [[path, *(_setting(side.settings[path]) for side in sides)] for path in sides[0].settings]
    rows += _curve_rows(sides)
    if any(side.evaluation for side in sides):
        rows.append(["checkpoint", *(side.checkpoint or "-" for side in sides)])
        for name, cell in {"accuracy (95%)": format_accuracy, **SUMMARY_ROWS}.items():
            rows.append([name, *(cell(side.evaluation) if side.evaluation else "-" for side in sides)])
        for mode in Mode:
            shares = (f"{side.evaluation.mode_share[mode]:.1%}" if side.evaluation else "-" for side in sides)
            rows.append([f"{mode} mode", *shares])
    if any(side.attempt.gate for side in sides):
        rows.append(["gate", *(side.attempt.gate or "-" for side in sides)])
    show_table(["", *(side.address for side in sides)], rows)
    show("")
    if not sides[0].settings:
        show("No setting differs.")
    for side in sides:
        if found := side.difference:
            show(f"{side.address} vs {sides[0].address}, on {found.accuracy.tasks:,} tasks: {format_change(found)}")
        elif side.note:
            show(f"{side.address}: {side.note}.")


def _curve_rows(sides: Sequence[ComparedAttempt]) -> list[list[str]]:
    """Each row has one scale, so that its bars can be compared."""
    curves = [{(one.stage, one.metric): one for one in side.curves if one.metric in _CURVES} for side in sides]
    rows = []
    for key in dict.fromkeys(key for own in curves for key in own):
        means = [_means(own[key]) if key in own else [] for own in curves]
        low, high = (extreme(mean for part in means for mean in part) for extreme in (min, max))
        bars = ["".join(_BARS[round(7 * (mean - low) / (high - low or 1))] for mean in part) for part in means]
        cells = (f"{bar} {own[key].values[-1]:.4g}" if bar else "-" for bar, own in zip(bars, curves, strict=True))
        rows.append([" ".join(key), *cells])
    return rows


def _means(curve: Curve) -> list[float]:
    count, width = len(curve.values), min(len(curve.values), _CURVE_WIDTH)
    return [fmean(curve.values[part * count // width : (part + 1) * count // width]) for part in range(width)]


def _state_of(stage: AttemptStage, attempt: Attempt) -> str:
    earlier = [number for number in stage.attempts if number != attempt.number]
    state = stage.state.replace("_", " ")
    if not earlier:
        return state
    return f"{state}{'' if stage.state is StageState.REUSED else ', resumed'} from {attempt.run}/{earlier[-1]}"


def _last_stage(attempt: Attempt) -> str:
    """The one that failed, or else the furthest that it came to."""
    reached = [stage for stage in attempt.stages if stage.state not in (StageState.PENDING, StageState.NOT_REACHED)]
    failed = [stage for stage in reached if stage.state is StageState.FAILED]
    return next((stage.name for stage in failed or reversed(reached)), "")


def _who(attempt: Attempt) -> str:
    return f"{attempt.started_by} ({attempt.actor})" if attempt.actor else attempt.started_by


def _time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"


def _took(timed: Attempt | AttemptStage) -> str:
    if timed.started is None:
        return ""
    seconds = ((timed.ended or datetime.now(UTC)) - timed.started).total_seconds()
    return str(timedelta(seconds=max(0, round(seconds))))


def _setting(value: object) -> str:
    return "-" if value is None else _short(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _CELL_CHARACTERS else f"{text[: _CELL_CHARACTERS - 1]}…"
