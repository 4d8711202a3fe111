"""The gate of `afm promote --tasks`: any registered version against the incumbent, on the tasks of a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from afm.client.artifacts import ArtifactClient
from afm.core.errors import InvalidInput
from afm.core.records import digest_of, validated, without_lone_surrogates
from afm.core.tasks import Task
from afm.evaluation.gate import GateEvidence, check_slices, decide, why_too_few
from afm.evaluation.metrics import Evaluation, summarise
from afm.ports.services import Services
from afm.ports.store import Kind, ModelVersion
from afm.recipe.program import ProgramSpec
from afm.recipe.promotion import GateOverrides
from afm.recipe.stages import PromoteSpec
from afm.runtime.settings import Settings
from afm_trainers.core.run import ProgressReporter
from afm_trainers.core.scoring import scorer_names
from afm_trainers.data.task_sets import put_task_set
from afm_trainers.evaluation.evaluator import EvaluationPlan, Evaluator
from afm_trainers.evaluation.gating import incumbent_for, store_evidence, trained_on
from afm_trainers.evaluation.model import ModelOverrides
from afm_trainers.evaluation.task_file_eval import open_models


@dataclass(frozen=True)
class TaskFileGate:
    file: Path
    tasks: Sequence[Task]
    verifier: str
    """For the tasks that name none."""
    alias: str
    limits: GateOverrides
    concurrency: int
    program: ProgramSpec | None = None

    async def run(
        self,
        candidate: ModelVersion,
        services: Services,
        artifacts: ArtifactClient,
        settings: Settings,
        progress: ProgressReporter,
    ) -> tuple[str, GateEvidence]:
        """Stores the evidence, and leaves the alias alone. What can be refused is refused before any episode runs.

        The job ledger keeps the episodes until enough are scored, so a kill or an outage costs only those that it hit.
        """
        incumbent = await incumbent_for(artifacts, candidate, self.alias)
        versions, spec = [candidate, *filter(None, [incumbent])], self._spec_for(candidate, incumbent)
        tasks = await self._unseen_by(versions, artifacts)
        check_slices(spec, tasks)
        if reason := why_too_few(len(tasks), len({task.cluster for task in tasks}), spec):
            progress.say(f"Warning: the gate will be inconclusive. {reason}.")

        plan = self._plan_for(candidate, settings)
        evaluator = Evaluator(services, settings, ModelOverrides(project=artifacts.project), plan, progress)
        async with open_models(evaluator, [version.reference for version in versions], tasks) as models:
            progress.start("promote")
            all_series = await evaluator.evaluate(models, tasks)
        samples = [[sample for (sample,) in series.samples] for series in all_series]
        results = [tuple(sample.result for sample in of_model) for of_model in samples]
        if outage := next((one.detail for of_model in samples for one in of_model if not one.result.scored), None):
            progress.say(f"Some episodes are unscored. The first: {outage}")

        file_name = str(without_lone_surrogates(self.file.resolve().name))
        task_set = await put_task_set(artifacts, Kind.TASKS, {"test": tasks})
        evaluations = [
            await artifacts.put_record(
                Evaluation(checkpoint=version.checkpoint, results=own),
                Kind.EVALUATION,
                parents=[version.checkpoint, task_set],
                labels={"tasks": file_name},
            )
            for version, own in zip(versions, results, strict=True)
        ]
        result = decide(results[0], results[1] if incumbent else None, spec)
        evidence = GateEvidence(
            **dict(result.noting_trained_on(len(self.tasks) - len(tasks))),
            candidate=candidate.reference,
            alias=self.alias,
            against=incumbent.reference if incumbent else "",
            gate=spec,
            task_file=file_name,
            verifier=scorer_names(tasks, self.verifier),
            run=plan.name,
            evaluations={version.reference: summarise(own) for version, own in zip(versions, results, strict=True)},
        )
        stored = await store_evidence(artifacts, evidence, candidate, incumbent, evaluations)
        if not evidence.spoilt_by_outages:
            await evaluator.forget(models, tasks)
        return stored, evidence

    def _spec_for(self, candidate: ModelVersion, incumbent: ModelVersion | None) -> PromoteSpec:
        if incumbent is None and self.limits.floor is None:
            raise InvalidInput(
                f"No other version has had {candidate.model}@{self.alias}, so there is nothing to compare "
                f"{candidate.reference} with. Give the lowest accuracy that you accept, as in --floor 0.7"
            )
        return self.limits.applied_to(PromoteSpec(alias=self.alias, floor=0))

    async def _unseen_by(self, versions: Sequence[ModelVersion], artifacts: ArtifactClient) -> list[Task]:
        seen = await trained_on(artifacts, [version.checkpoint for version in versions], self.tasks)
        if not (unseen := [task for task in self.tasks if task.id not in seen]):
            trained = " or ".join(version.reference for version in versions)
            raise InvalidInput(f"{trained} was trained on every task of {self.file}: the gate needs held-out tasks")
        return unseen

    def _plan_for(self, candidate: ModelVersion, settings: Settings) -> EvaluationPlan:
        """Each candidate, alias and set of tasks has its own name, so gates that run at once share no job."""
        mark = digest_of(candidate.reference, self.alias, [(task.id, task.question) for task in self.tasks])[:8]
        plan = {
            "name": f"gate-{candidate.model[:38]}-{candidate.version}-{mark}",
            "verifier": self.verifier,
            "samples": 1,
            "forced_modes": False,
            "seed": 0,
            "concurrency": self.concurrency,
            "prices": settings.prices,
            "resume": True,
            "max_dollars": None,
            "program": self.program,
        }
        return validated(EvaluationPlan, plan)
