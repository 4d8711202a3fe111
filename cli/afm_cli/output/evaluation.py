"""Prints the report of `afm eval`, and what the gate of `afm promote --tasks` measured."""

from collections.abc import Iterable

from afm.evaluation.metrics import MetricsSummary
from afm_cli.output.terminal import show, show_table
from afm_trainers.evaluation.report import EvaluationReport
from afm_trainers.evaluation.report_tables import comparison_line, summary_table, tables_of
from afm_trainers.evaluation.tables import Table


def show_tables(tables: Iterable[Table]) -> None:
    for table in tables:
        show(table.title)
        show_table(table.headers, table.rows)
        for line in (*table.notes, ""):
            show(line)


def show_evaluation(report: EvaluationReport) -> None:
    show_tables(tables_of(report))
    if line := comparison_line(report):
        show(line)


def show_summaries(summaries: dict[str, MetricsSummary]) -> None:
    table = summary_table(summaries)
    show_table(table.headers, table.rows)
    show("")
