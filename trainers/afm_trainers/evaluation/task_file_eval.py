"""The flow of `afm eval` on a task file: it picks the tasks, runs the models on them, and writes the reports."""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from afm.client.policy_resolver import PolicyResolver
from afm.core.errors import InvalidInput
from afm.core.habits import NATIVE
from afm.core.records import digest_of
from afm.core.tasks import Task
from afm.core.upstream import Upstream
from afm.evaluation.comparison import fewest_clusters
from afm.ports.reward import CheckVerifierRequest
from afm.readers.tasks import TaskFile
from afm.recipe.agent import AgentSpec
from afm.runtime.files.scratch import publish_text
from afm.runtime.settings import Settings
from afm.text.control_codes import report_json
from afm_trainers.core.episodes import check_environments
from afm_trainers.core.programs.trial import try_program
from afm_trainers.core.scoring import EpisodeScorer, check_verifiers
from afm_trainers.evaluation.cost_estimate import CostEstimate
from afm_trainers.evaluation.evaluator import Evaluator
from afm_trainers.evaluation.html_report import render_html
from afm_trainers.evaluation.model import EvaluatedModel
from afm_trainers.evaluation.report import EvaluationReport


def default_name(file: Path) -> str:
    return re.sub("[^a-z0-9]+", "-", file.name.lower().partition(".")[0])[:63].strip("-") or "tasks"


def default_verifier(file: TaskFile) -> str:
    if len(file.verifiers) > 1:
        raise InvalidInput(f"The file's rows call for {' and '.join(sorted(file.verifiers))}: choose with --verifier")
    return min(file.verifiers, default="exact")


def with_native_chat_models(settings: Settings) -> Settings:
    """Inside a program, a chat model calls tools as its provider does, unless its entry names a dialect."""
    models = dict(settings.chat_models)
    for name, entry in models.items():
        if "dialect" not in entry.agent.model_fields_set:
            agent = AgentSpec.model_validate(entry.agent.written() | {"dialect": NATIVE})
            models[name] = entry.model_copy(update={"agent": agent})
    return settings.model_copy(update={"chat_models": models})


def select_tasks(tasks: list[Task], limit: int | None, warn: Callable[[str], None]) -> list[Task]:
    """Picks the same tasks every time. Their source groups are dropped if there are too few to resample."""
    chosen_ids = {task.id for task in sorted(tasks, key=lambda task: digest_of(task.id))[:limit]}
    chosen = [task for task in tasks if task.id in chosen_ids]
    if (clusters := len({task.cluster for task in chosen})) >= fewest_clusters():
        return chosen
    if clusters < len(chosen):
        warn(
            f"Grouped by `source`, the {len(chosen):,} tasks form {clusters} groups, and resampling needs "
            f"{fewest_clusters()}. So each task is resampled alone, and intervals are too narrow if a source's "
            "tasks are related."
        )
    return [task.model_copy(update={"source": ""}) for task in chosen]


async def estimate_costs(evaluator: Evaluator, references: Sequence[str], tasks: Sequence[Task]) -> list[CostEstimate]:
    async with open_models(evaluator, references, tasks) as models:
        if program := (plan := evaluator.plan).program:
            scorer = EpisodeScorer(evaluator.services.reward, evaluator.overrides.project, plan.name, plan.verifier)
            await try_program(program, tasks[0], scorer, evaluator.services, evaluator.settings)
        return [await evaluator.estimate(model, tasks) for model in models]


async def evaluate_and_report(
    evaluator: Evaluator, references: Sequence[str], tasks: Sequence[Task], json_file: Path, html_file: Path
) -> tuple[EvaluationReport, str | None]:
    """Returns the report, and the cause of the first unscored episode if there is one."""
    async with open_models(evaluator, references, tasks) as models:
        evaluator.progress.start("eval")
        all_series = await evaluator.evaluate(models, tasks)
    report = EvaluationReport.of(evaluator.plan.name, evaluator.plan.verifier, tasks, all_series)
    publish_text(report_json(report), json_file)
    publish_text(render_html(report, tasks, all_series), html_file)
    samples = (sample for series in all_series for of_task in series.samples for sample in of_task)
    return report, next((sample.detail for sample in samples if not sample.result.scored), None)


@asynccontextmanager
async def open_models(
    evaluator: Evaluator, references: Sequence[str], tasks: Sequence[Task]
) -> AsyncIterator[list[EvaluatedModel]]:
    """Checks the verifiers and finds every model before any episode runs."""
    services, by_program = evaluator.services, bool(evaluator.plan.program)
    async with aclosing(PolicyResolver(services, evaluator.settings.chat_models)) as policies:
        await services.reward.check_verifier(CheckVerifierRequest(verifier=evaluator.plan.verifier))
        await check_verifiers(services.reward, tasks, evaluator.plan.verifier, Upstream(), by_program=by_program)
        models = [await EvaluatedModel.find(name, evaluator.overrides, policies, services) for name in references]
        project = evaluator.overrides.project
        for dialect in sorted({model.habits.dialect for model in models}):
            await check_environments(
                services.environment, project, tasks, evaluator.plan.verifier, dialect, by_program=by_program
            )
        yield models
