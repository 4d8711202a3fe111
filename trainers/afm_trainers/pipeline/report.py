"""report.json: what a run found. Its field names are a contract."""

from typing import Any, Literal

from afm.core.records import Record
from afm.core.upstream import Spending
from afm.evaluation.comparison import Comparison
from afm.evaluation.gate import GateEvidence
from afm.evaluation.metrics import MetricsSummary
from afm.ports.store import GetSpendingRequest
from afm_trainers.core.run import Run


class RunReport(Record):
    version: Literal[1] = 1
    run: str
    project: str
    seed: int
    evaluations: dict[str, MetricsSummary]
    comparisons: dict[str, Comparison]
    promotion: GateEvidence | None
    spending: Spending
    tokens_per_task: dict[str, float]
    """Read and written: by the teacher `team` in a kept run, and by each checkpoint on a test task."""
    stages: dict[str, dict[str, Any]]

    @classmethod
    async def of(cls, run: Run) -> "RunReport":
        details = {name: result.details for name, result in run.results.items()}
        evaluated, promotion = details.pop("evaluate", {}), details.pop("promote", None)
        summaries = {
            name: MetricsSummary.model_validate(found) for name, found in evaluated.get("evaluations", {}).items()
        }
        tokens = {"team": details.get("distill", {}).get("funnel", {}).get("team_tokens_per_task")} | {
            name: (found.mean_input_tokens or 0) + (found.mean_output_tokens or 0) for name, found in summaries.items()
        }
        return cls(
            tokens_per_task={name: count for name, count in tokens.items() if count},
            run=run.recipe.name,
            project=run.project,
            seed=run.spec.seed,
            evaluations=summaries,
            comparisons=evaluated.get("comparisons", {}),
            promotion=GateEvidence.model_validate(promotion) if promotion else None,
            spending=await run.services.store.get_spending(
                GetSpendingRequest(project=run.project, run=run.recipe.name)
            ),
            stages={
                name: {"seconds": result.seconds, "artifacts": result.artifacts, **details.get(name, {})}
                for name, result in run.results.items()
            },
        )
