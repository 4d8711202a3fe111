"""An evaluation's metrics as the tables that both the terminal and the page show."""

from collections.abc import Callable, Mapping

from afm.core.trajectory import Mode
from afm.evaluation.metrics import Metrics, MetricsSummary
from afm.evaluation.modes import MAX_SLICES
from afm_trainers.evaluation.mode_tables import cost_table, mode_tables
from afm_trainers.evaluation.report import EvaluationReport, ModelReport
from afm_trainers.evaluation.tables import Table, format_accuracy, format_change, format_rate, thousand_times


def part_score(metrics: Metrics, name: str) -> str:
    return f"{metrics.part_scores[name]:.3f}" if name in metrics.part_scores else "-"


def tables_of(report: EvaluationReport) -> list[Table]:
    models, k = report.models, report.samples

    def row(label: str, cell: Callable[[ModelReport], str]) -> list[str]:
        return [label, *map(cell, models)]

    headers = row("", lambda model: model.model)
    overall = [row(f"avg@{k}", lambda model: format_accuracy(model.adaptive))]
    if k > 1:
        overall += [
            row(f"pass@{k}", lambda model: format_rate(model.pass_at.get(k))),
            row(f"vote of {k}", lambda model: format_rate(model.vote)),
            row(f"best of {k}", lambda model: format_rate(model.best_of_n)),
        ]
    overall.append(row("timed out", lambda model: f"{model.adaptive.timed_out_share:.1%}"))
    overall.append(row("unscored", lambda model: f"{model.adaptive.unscored:,} of {model.adaptive.tasks:,}"))
    tags = sorted(models[0].adaptive.slices, key=lambda tag: not tag.startswith("level "))[:MAX_SLICES]
    slices = [[tag, *(format_accuracy(model.adaptive.slices[tag]) for model in models)] for tag in tags]
    chosen = [[mode, *(_chosen(model, mode) for model in models)] for mode in Mode]
    names = sorted({name for model in models for name in model.adaptive.part_scores})[:MAX_SLICES]
    parts = [[name, *(part_score(model.adaptive, name) for model in models)] for name in names]
    tables = [
        Table("Accuracy, with 95% intervals", headers, overall),
        Table("By the mode that the model chose: its share, and its accuracy", headers, chosen),
        Table("By level and tag", headers, slices),
        Table("Mean part scores", headers, parts),
        *(table for model in models for table in _mode_tables(model)),
    ]
    return [table for table in tables if table.rows]


def summary_table(summaries: Mapping[str, MetricsSummary], quote: Callable[[str], str] = str) -> Table:
    """A column for each model, all of which had the same tasks. `quote` is applied to the tasks' tags."""
    columns = list(summaries.values())
    rows = [["accuracy (95%)", *map(format_accuracy, columns)]]
    for tag, part in list(columns[0].slices.items())[:MAX_SLICES]:
        rows.append([f"  {quote(tag)} ({part.tasks:,})", *(format_accuracy(one.slices[tag]) for one in columns)])
    rows += [
        ["cost of 1,000 right answers", *(thousand_times(one.cost_of_pass) for one in columns)],
        ["well formed", *("-" if one.format_rate is None else f"{one.format_rate:.1%}" for one in columns)],
        ["unscored", *(f"{one.unscored:,} of {one.tasks:,}" for one in columns)],
    ]
    return Table("", ["", *summaries], rows)


def comparison_line(report: EvaluationReport) -> str:
    if not (comparison := report.comparison):
        return ""
    first, second = (model.model for model in report.models)
    better = sum(ours > theirs for ours, theirs in (difference.correct for difference in report.differences))
    return (
        f"{first} against {second}: {format_change(comparison)}. "
        f"It does better on {better:,} tasks and worse on {len(report.differences) - better:,}."
    )


def _mode_tables(model: ModelReport) -> list[Table]:
    if model.modes:
        return mode_tables(model.model, model.modes, model.not_measured)
    return [cost_table(model.model, labelled_modes(model), model.not_measured)]


def labelled_modes(model: ModelReport) -> dict[str, Metrics]:
    return {"adaptive": model.adaptive, **{f"forced {mode}": summary for mode, summary in model.forced.items()}}


def _chosen(model: ModelReport, mode: Mode) -> str:
    metrics = model.by_chosen_mode.get(mode)
    return f"{model.adaptive.mode_share[mode]:.0%}: {format_accuracy(metrics)}" if metrics else "-"
