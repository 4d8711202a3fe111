"""Runs `afm eval` on a task file."""

from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path

from afm.client.policy_resolver import PolicyResolver
from afm.core.errors import InvalidInput
from afm.core.exit_codes import ExitCode
from afm.core.records import digest_of
from afm.core.tasks import Task
from afm.evaluation.comparison import fewest_clusters
from afm.ports.reward import CheckVerifierRequest
from afm.readers.tasks import TaskFile
from afm.runtime.files.scratch import publish_text
from afm.runtime.settings import Settings
from afm.text.control_codes import report_json
from afm_cli.host.platform import open_platform, project_folder
from afm_cli.output.progress import terminal_progress
from afm_cli.output.terminal import complain, show, show_json, show_table
from afm_trainers.evaluation.evaluator import EvaluationPlan, Evaluator
from afm_trainers.evaluation.html_report import page_of
from afm_trainers.evaluation.model import EvaluatedModel, ModelOverrides
from afm_trainers.evaluation.report import EvaluationReport
from afm_trainers.evaluation.report_tables import comparison_line, tables_of


def verifier_for(read: TaskFile) -> str:
    if len(read.verifiers) > 1:
        raise InvalidInput(f"The file's rows call for {' and '.join(sorted(read.verifiers))}: choose with --verifier")
    return min(read.verifiers)


def sample_of(tasks: list[Task], limit: int | None) -> list[Task]:
    """The same for every model and run. A few sources, such as the names of data sets, are too few to resample."""
    chosen = {task.id for task in sorted(tasks, key=lambda task: digest_of(task.id))[:limit]}
    sample = [task for task in tasks if task.id in chosen]
    if (clusters := len({task.cluster for task in sample})) < fewest_clusters():
        if clusters < len(sample):
            complain(
                f"Grouped by `source`, the {len(sample):,} tasks form {clusters} groups, and resampling needs "
                f"{fewest_clusters()}. So each task is resampled alone, and intervals are too narrow if a source's "
                "tasks are related."
            )
        return [task.model_copy(update={"source": ""}) for task in sample]
    return sample


async def run_assessment(
    plan: EvaluationPlan,
    tasks: Sequence[Task],
    references: Sequence[str],
    conditions: ModelOverrides,
    settings: Settings,
    page_file: Path | None,
    as_json: bool,
    dry_run: bool,
) -> ExitCode:
    folder = project_folder(settings.home, conditions.project) / "evaluations" / plan.name
    page_file = page_file or folder / "report.html"
    if page_file.is_dir():
        raise InvalidInput(f"--report: {page_file} is a folder; name a file")
    async with (
        open_platform(settings, conditions.project) as platform,
        aclosing(PolicyResolver(platform.services, settings.chat_models)) as policies,
    ):
        services = platform.services
        await services.reward.check_verifier(CheckVerifierRequest(verifier=plan.verifier))
        contenders = [await EvaluatedModel.find(reference, conditions, policies, services) for reference in references]
        with terminal_progress() as progress:
            assessor = Evaluator(services, settings, conditions, plan, progress)
            if dry_run:
                estimates = [await assessor.estimate(contender, tasks) for contender in contenders]
            else:
                progress.start("eval")
                all_series = await assessor.assess(contenders, tasks)
    if dry_run:
        show_json(estimates) if as_json else show("\n".join(map(str, estimates)))
        return ExitCode.DONE
    findings = EvaluationReport.of(plan.name, plan.verifier, tasks, all_series)
    publish_text(report_json(findings), folder / "report.json")
    publish_text(page_of(findings, tasks, all_series), page_file)
    if as_json:
        show_json(findings)
    else:
        _show(findings)
    (complain if as_json else show)(f"Report: {page_file}")
    tries = (played for series in all_series for tries in series.tries for played in tries)
    if outage := next((played.detail for played in tries if not played.result.scored), None):
        complain(f"Some episodes are unscored, and --resume retries them. The first: {outage}")
    return ExitCode.FAILED if findings.spoilt_by_outages else ExitCode.DONE


def _show(findings: EvaluationReport) -> None:
    for table in tables_of(findings):
        show(table.title)
        show_table(table.headers, table.rows)
        show("")
    if line := comparison_line(findings):
        show(line)
