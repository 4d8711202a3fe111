"""Prints a run's results: its filter report, its evaluations and its gate's decision."""

from collections.abc import Callable

from afm.core.teacher_run import TeacherRun
from afm.core.trajectory import Mode
from afm.evaluation.decision import Decision
from afm.evaluation.divergence import Divergence
from afm.evaluation.gate import GateEvidence
from afm.evaluation.metrics import Metrics
from afm_cli.output.evaluation import show_tables
from afm_cli.output.terminal import show, show_table
from afm_trainers.distill.funnel import Funnel
from afm_trainers.evaluation.report_tables import part_score
from afm_trainers.evaluation.tables import format_accuracy
from afm_trainers.pipeline.report import RunReport

_MAX_SLICES = 12


def _formatted(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


SUMMARY_ROWS: dict[str, Callable[[Metrics], str]] = {
    "cost of 1,000 right answers": lambda metrics: _formatted(
        metrics.cost_of_pass and 1000 * metrics.cost_of_pass, "${:.4f}"
    ),
    "output tokens per task": lambda metrics: _formatted(metrics.mean_output_tokens, "{:.1f}"),
    "tool calls per task": lambda metrics: _formatted(metrics.mean_tool_calls, "{:.2f}"),
    "well formed": lambda metrics: _formatted(metrics.format_rate, "{:.1%}"),
    "timed out": lambda metrics: f"{metrics.timed_out_share:.1%}",
    "unscored": lambda metrics: f"{metrics.unscored:,} of {metrics.tasks:,}",
}


def show_funnel(funnel: Funnel) -> None:
    show_table(["filter", "entered", "dropped", "why"], funnel.table())
    modes = ", ".join(f"{count:,} {mode}" for mode, count in funnel.modes.items()) or "none"
    show(f"Kept: {modes}. Training examples: {funnel.rows:,}.")
    if funnel.self_corrected:
        show(f"Teacher runs that correct a mistake, and are therefore repeated: {funnel.self_corrected:,}.")
    if dollars := sum(usage.full_cost for usage in funnel.usage.values()):
        show(f"The teacher runs cost ${dollars:,.4f}.")


def show_teacher_run(run: TeacherRun) -> None:
    show(f"{run.origin}, {run.mode} mode: {run.question}")
    for number, step in enumerate(run.steps):
        tokens = f"{step.usage.input_tokens:,} tokens in, {step.usage.output_tokens:,} out"
        show(f"\n[{number}] {step.act} by {step.agent or '?'} ({step.model or '?'}), saw {list(step.saw)}, {tokens}")
        calls = (f"{made.tool} {made.arguments_json}\n{made.result or made.error}" for made in step.exchanges)
        show("\n".join(filter(None, [step.brief, step.text, f"Score: {step.score}" if step.score else "", *calls])))
    show(f"\nEnded: {run.stop_reason}, {run.verdict}.")


def show_report(report: RunReport) -> None:
    if "distill" in report.stages and not report.evaluations:
        show_funnel(Funnel.model_validate(report.stages["distill"]["funnel"]))
    if summaries := list(report.evaluations.values()):
        rows = [["accuracy (95%)", *map(format_accuracy, summaries)]]
        for tag in list(summaries[0].slices)[:_MAX_SLICES]:
            rows.append([f"  {tag}", *(_formatted(summary.slices[tag].accuracy, "{:.1%}") for summary in summaries)])
        for name in sorted({name for summary in summaries for name in summary.part_scores})[:_MAX_SLICES]:
            rows.append([f"part score {name}", *(part_score(summary, name) for summary in summaries)])
        rows += [[f"{mode} mode", *(f"{summary.mode_share[mode]:.1%}" for summary in summaries)] for mode in Mode]
        modeless = [1 - sum(summary.mode_share.values()) for summary in summaries]
        if any(round(share, 3) for share in modeless):
            rows.append(["no mode", *(f"{abs(share):.1%}" for share in modeless)])
        rows += [[name, *map(cell, summaries)] for name, cell in SUMMARY_ROWS.items()]
        show("")
        show_table(["" if report.split == "test" else f"{report.split} tasks", *report.evaluations], rows)
        show("")
    show_tables(report.mode_tables())
    for line in report.comparison_lines():
        show(line)
    if "teacher_kl_after" in (rl := report.stages.get("rl", {})):
        before, after = (Divergence.model_validate(rl[f"teacher_kl_{when}"]) for when in ("before", "after"))
        show(f"KL from the teacher on validation tasks, in nats a token: {before} before RL, {after} after.")
    if "team" in report.tokens_per_task:
        tokens = {"teacher" if name == "team" else name: count for name, count in report.tokens_per_task.items()}
        show(f"Tokens per task: {', '.join(f'{name} {count:,.0f}' for name, count in tokens.items())}.")
    if report.spending.calls:
        show(f"External calls: {report.spending.calls:,}, for ${report.spending.dollars:,.4f}.")


def show_promotion(promotion: GateEvidence, holder: str) -> None:
    """`holder` is the version that has the alias now, which may be long after the gate."""
    against = f" against {promotion.against}" if promotion.against else ""
    show(f"Gate: {promotion.decision} for {promotion.candidate}{against}.")
    for reason in promotion.reasons:
        show(f"  {reason}.")
    if promotion.tasks_to_settle and promotion.tasks_to_settle != promotion.gate.min_tasks:
        show(f"  About {promotion.tasks_to_settle:,} test tasks would settle it.")
    if promotion.decision is Decision.INCONCLUSIVE and holder != promotion.candidate:
        show(f"  To promote it all the same: afm promote {promotion.candidate} --override REASON")
    show(f"{holder or 'No version'} has the alias {promotion.alias}.")
    if holder == promotion.candidate and promotion.decision is Decision.FAIL:
        show("It had it before this gate. `afm rollback` gives it back.")
