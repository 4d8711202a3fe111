"""AgentPipeline: a recipe's stages, once or on a schedule."""

from afm.recipe.manifest import AgentPipelineSpec
from afm_operator.agent_pipeline.reconcile import reconcile
from afm_operator.agent_pipeline.status import PipelineStatus
from afm_operator.core.kind import ResourceKind
from afm_operator.core.resources import Column

KIND = ResourceKind(
    name="AgentPipeline",
    short_name="ap",
    spec=AgentPipelineSpec,
    status=PipelineStatus,
    reconcile=reconcile,
    columns=(
        Column("Round", ".status.round", "integer"),
        Column("Stage", ".status.pending[0]"),
        Column("Candidate", ".status.candidate"),
        Column("Decision", ".status.decision"),
        Column("Schedule", ".spec.cluster.schedule", wide=True),
        Column("Next", ".status.nextRound", wide=True),
        Column("Message", '.status.conditions[?(@.type=="Progressing")].message', wide=True),
    ),
)
