"""Prints the report of `afm eval`."""

from afm_cli.output.terminal import show, show_table
from afm_trainers.evaluation.report import EvaluationReport
from afm_trainers.evaluation.report_tables import comparison_line, tables_of


def show_evaluation(report: EvaluationReport) -> None:
    for table in tables_of(report):
        show(table.title)
        show_table(table.headers, table.rows)
        show("")
    if line := comparison_line(report):
        show(line)
