"""report.json: what one attempt of a run found. Its field names are a contract."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from afm.client.artifacts import ArtifactClient
from afm.client.runs import find_attempt
from afm.core.errors import InvalidInput, NotFound
from afm.core.records import Record
from afm.core.upstream import Spending
from afm.evaluation.comparison import Comparison
from afm.evaluation.cost_plot import cost_plots
from afm.evaluation.gate import GateEvidence
from afm.evaluation.metrics import MetricsSummary
from afm.evaluation.modes import ModeTable
from afm.evaluation.run_comparison import settings_of
from afm.ports.runs import AttemptState
from afm.ports.services import Services
from afm.ports.store import GetSpendingRequest, Kind
from afm_trainers.core.run import StageResult
from afm_trainers.evaluation.html_report import render_page
from afm_trainers.evaluation.mode_tables import mode_tables
from afm_trainers.evaluation.report_tables import summary_table
from afm_trainers.evaluation.tables import Table, format_change


class RunReport(Record):
    version: Literal[1] = 1
    run: str
    attempt: int
    state: AttemptState
    reason: str
    project: str
    seed: int
    evaluations: dict[str, MetricsSummary]
    comparisons: dict[str, Comparison]
    modes: dict[str, ModeTable] = Field(default_factory=dict)
    """For each checkpoint whose modes were forced."""
    promotion: GateEvidence | None
    spending: Spending
    """Of the whole run, since its attempts share one budget."""
    tokens_per_task: dict[str, float]
    """Read and written: by the teacher `team` in a kept run, and by each checkpoint on an evaluated task."""
    stages: dict[str, dict[str, Any]]
    settings: dict[str, Any]
    """Every setting of the recipe, by the path that --set takes."""

    @property
    def split(self) -> str:
        return str(self.settings.get("evaluate.split", "test"))

    def mode_tables(self) -> list[Table]:
        return [table for name, modes in self.modes.items() for table in mode_tables(name, modes)]

    def comparison_lines(self) -> list[str]:
        return [f"{name.replace('_', ' ')}: {format_change(found)}" for name, found in self.comparisons.items()]

    def html(self) -> str:
        if not self.evaluations:
            raise InvalidInput(f"{self.run}/{self.attempt} has no evaluation to make a page of")
        summary = replace(summary_table(self.evaluations), title=f"On the {self.split} tasks")
        plots, tables = cost_plots(self.evaluations, self.modes), [summary, *self.mode_tables()]
        return render_page(f"Run: {self.run}/{self.attempt}", self.comparison_lines(), plots, tables)

    @classmethod
    async def of(cls, address: str, services: Services, artifacts: ArtifactClient) -> "RunReport":
        """It has only the stages that the attempt finished or reused."""
        project = artifacts.project
        attempt = await find_attempt(services.runs, project, address)
        try:
            results = {
                stage.name: await artifacts.get_record(StageResult, Kind.STAGE_RESULT, stage.result)
                for stage in attempt.stages
                if stage.result
            }
        except NotFound:
            raise NotFound(f"The results of {attempt.address} have been removed from the store") from None
        settings = settings_of(attempt)
        details = {name: result.details for name, result in results.items()}
        evaluated, promotion = details.pop("evaluate", {}), details.pop("promote", None)
        summaries = {
            name: MetricsSummary.model_validate(found) for name, found in evaluated.get("evaluations", {}).items()
        }
        tokens = {"team": details.get("distill", {}).get("funnel", {}).get("team_tokens_per_task")} | {
            name: (found.mean_input_tokens or 0) + (found.mean_output_tokens or 0) for name, found in summaries.items()
        }
        return cls(
            tokens_per_task={name: count for name, count in tokens.items() if count},
            run=attempt.run,
            attempt=attempt.number,
            state=attempt.state,
            reason=attempt.reason,
            project=project,
            seed=settings["seed"],
            settings=settings,
            evaluations=summaries,
            comparisons=evaluated.get("comparisons", {}),
            modes=evaluated.get("modes", {}),
            promotion=GateEvidence.model_validate(promotion) if promotion else None,
            spending=await services.store.get_spending(GetSpendingRequest(project=project, run=attempt.run)),
            stages={
                name: {"seconds": result.seconds, "artifacts": result.artifacts, **details.get(name, {})}
                for name, result in results.items()
            },
        )
