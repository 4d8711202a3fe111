"""An evaluation as one HTML page that loads nothing and runs no script."""

from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from afm.core.tasks import Task
from afm.evaluation.cost_plot import CostPlots, cost_plots
from afm.evaluation.intervals import Interval
from afm.text.control_codes import printable
from afm_trainers.evaluation.evaluator import ModeSamples, excerpt
from afm_trainers.evaluation.report import EvaluationReport
from afm_trainers.evaluation.report_tables import comparison_line, labelled_modes, tables_of
from afm_trainers.evaluation.tables import Table

MAX_FAILED_TASKS = 500


@dataclass(frozen=True)
class _Bar:
    label: str
    model: int
    share: float
    """Of the plot's width, as the interval's ends are."""
    interval: Interval | None
    text: str


def render_html(report: EvaluationReport, tasks: Sequence[Task], all_series: Sequence[ModeSamples]) -> str:
    adaptive = [series for series in all_series if series.forced_mode is None]
    differing = {difference.task_id: difference for difference in report.differences}
    failed = [
        (task, [series.samples[index] for series in adaptive])
        for index, task in enumerate(tasks)
        if any(not sample.result.correct for series in adaptive for sample in series.samples[index])
    ]
    order = {task_id: rank for rank, task_id in enumerate(differing)}
    failed.sort(key=lambda failure: order.get(failure[0].id, len(order)))
    summaries = {model.model: model.adaptive for model in report.models}
    return render_page(
        f"Evaluation: {report.name}",
        list(filter(None, [comparison_line(report)])),
        cost_plots(summaries, {model.model: model.modes for model in report.models if model.modes}),
        tables_of(report),
        "page.html",
        report=report,
        plots={title: bars for title, bars in _plots(report).items() if bars},
        failed=failed[:MAX_FAILED_TASKS],
        failed_count=len(failed),
    )


def render_page(
    title: str,
    lines: Sequence[str],
    costs: CostPlots | None,
    tables: Sequence[Table],
    template: str = "layout.html",
    **more: object,
) -> str:
    """Another template extends the layout, and reads `more`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("afm_trainers.evaluation", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["excerpt"] = excerpt
    page = environment.get_template(template).render(title=title, lines=lines, costs=costs, tables=tables, **more)
    return printable(page)


def _plots(report: EvaluationReport) -> dict[str, list[_Bar]]:
    accuracy, scaling, costs = [], [], []
    highest_cost = max(
        metrics.cost_of_pass or 0 for model in report.models for metrics in labelled_modes(model).values()
    )
    for number, model in enumerate(report.models):
        for label, metrics in labelled_modes(model).items():
            if metrics.accuracy is not None:
                accuracy.append(
                    _Bar(label, number, metrics.accuracy, metrics.accuracy_interval, f"{metrics.accuracy:.1%}")
                )
            if cost := metrics.cost_of_pass:
                costs.append(_Bar(label, number, cost / highest_cost, None, f"${1000 * cost:.4f}"))
        rates = {
            **{f"pass@{k}": rate for k, rate in model.pass_at.items()},
            "vote": model.vote,
            "best of n": model.best_of_n,
        }
        scaling += [
            _Bar(label, number, rate.value, rate.interval, f"{rate.value:.1%}") for label, rate in rates.items() if rate
        ]
    return {
        "Accuracy": accuracy,
        "Cost of 1,000 passes": costs,
        "Several samples": scaling if report.samples > 1 else [],
    }
