"""One model's modes side by side, as the tables that `afm eval` and `afm report` show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from afm.core.trajectory import Mode
from afm.evaluation.comparison import Difference
from afm.evaluation.gate import format_points
from afm.evaluation.metrics import Metrics
from afm.evaluation.modes import MAX_SLICES, ModeComparison, ModeTable
from afm_trainers.evaluation.tables import (
    Table,
    format_accuracy,
    format_cost_change,
    format_rate,
    thousand_times,
)

_TAG_CHARACTERS = 60
_ORACLE = (
    "The oracle takes, for each task, the forced mode that was right most often, and the cheapest of those.",
    "It picks after seeing the results, so it also collects lucky answers: no router can be expected to reach it.",
)
_BY_SLICE = "Best by slice picks one mode for all the tasks with the same tags, and owes less to luck."


def cost_table(model: str, labelled: Mapping[str, Metrics], not_measured: Sequence[Mode] = ()) -> Table:
    rows = [
        [
            label,
            format_accuracy(metrics),
            _cost(metrics),
            thousand_times(metrics.full_cost_of_pass),
            f"{metrics.mean_output_tokens or 0:.1f}",
            f"{metrics.mean_tool_calls or 0:.2f}",
            "-" if metrics.format_rate is None else f"{metrics.format_rate:.1%}",
            f"{metrics.timed_out_share:.1%}",
        ]
        for label, metrics in labelled.items()
    ]
    headers = ["", "accuracy", "1,000 passes", "with fees", "output tokens", "tool calls", "well formed", "timed out"]
    rows += [[f"forced {mode}", "not measured", *["-"] * (len(headers) - 2)] for mode in not_measured]
    return Table(f"Cost of pass of {model}", headers, rows)


def mode_tables(model: str, modes: ModeTable, not_measured: Sequence[Mode] = ()) -> list[Table]:
    notes = [*_ORACLE, _BY_SLICE] if modes.best_by_slice else [*_ORACLE]
    if modes.unscored_tasks:
        notes.append(f"Tasks left out because one of their episodes is unscored: {modes.unscored_tasks:,}.")
    tables = [
        replace(cost_table(model, modes.labelled(), not_measured), notes=notes),
        _against(model, modes),
        _by_slice(f"Accuracy of {model}, by slice", modes, format_accuracy),
        _by_slice(f"Cost of 1,000 passes of {model}, by slice", modes, _cost),
        _routing(model, modes),
    ]
    return [table for table in tables if table.rows]


def _against(model: str, modes: ModeTable) -> Table:
    changes = {f"forced {mode}": change for mode, change in modes.against_forced.items()}
    rows = [[label, _points(change.accuracy), format_cost_change(change)] for label, change in changes.items()]
    rows.append([f"the best forced mode ({modes.best_mode})", _points(modes.against_best), ""])
    rows.append(["the oracle", _points(modes.against_oracle.accuracy), format_cost_change(modes.against_oracle)])
    agreement = "No forced mode got any task right, so there is no oracle's mode to choose."
    if modes.agreement:
        by_mode = "; ".join(
            f"{mode}, {rate.value:.1%} of {rate.tasks:,}" for mode, rate in modes.agreement_by_mode.items()
        )
        agreement = (
            f"It chose the oracle's mode on {format_rate(modes.agreement)} of the {modes.agreement.tasks:,} tasks "
            f"that a forced mode got right. By the oracle's mode: {by_mode}."
        )
    title = f"Adaptive {model} against each mode, paired on {modes.tasks:,} tasks"
    return Table(title, ["against", "accuracy", "cost of pass"], rows, [agreement])


def _by_slice(title: str, modes: ModeTable, cell: Callable[[Metrics], str]) -> Table:
    labels = ["adaptive", *(f"forced {mode}" for mode in modes.forced), "oracle"]
    rows = [[_short(tag), *(cell(part.labelled()[label]) for label in labels)] for tag, part in modes.slices.items()]
    return Table(title, ["", *labels], rows)


def _routing(model: str, modes: ModeTable) -> Table:
    def row(tag: str, part: ModeComparison) -> list[str]:
        chosen = (f"{part.adaptive.mode_share[mode]:.0%}" for mode in modes.forced)
        best = [part.best_mode if part.oracle.accuracy else "none right", _points(part.against_best)]
        return [_short(tag), f"{part.tasks:,}", *chosen, format_rate(part.agreement), *best]

    chose = [f"chose {mode}" for mode in modes.forced]
    headers = ["", "tasks", *chose, "chose the oracle's", "best forced mode", "adaptive against it"]
    notes = [f"These are the {MAX_SLICES} largest slices."] * (len(modes.slices) == MAX_SLICES)
    return Table(f"Routing of {model}, by slice", headers, [row(*part) for part in modes.slices.items()], notes)


def _short(tag: str) -> str:
    half = _TAG_CHARACTERS // 2
    return tag if len(tag) <= _TAG_CHARACTERS else f"{tag[:half]}…{tag[-half:]}"


def _cost(metrics: Metrics) -> str:
    return thousand_times(metrics.cost_of_pass, metrics.cost_of_pass_interval)


def _points(difference: Difference) -> str:
    return format_points(difference.value, difference.interval)
