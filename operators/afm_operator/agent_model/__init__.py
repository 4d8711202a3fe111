"""AgentModel: serves an alias of the registry, and a canary beside it."""

from afm_operator.agent_model.alias_ownership import sweep
from afm_operator.agent_model.reconcile import reconcile
from afm_operator.agent_model.resource import AgentModelSpec, AgentModelStatus
from afm_operator.core.kind import ResourceKind
from afm_operator.core.resources import Column

KIND = ResourceKind(
    name="AgentModel",
    short_name="am",
    spec=AgentModelSpec,
    status=AgentModelStatus,
    reconcile=reconcile,
    columns=(
        Column("Model", ".spec.model"),
        Column("Version", ".status.version", "integer"),
        Column("Ready", ".status.readyReplicas", "integer"),
        Column("Canary", ".status.canary.version", "integer"),
        Column("Weight", ".status.canary.weight", "integer"),
        Column("Address", ".status.address", wide=True),
        Column("Message", '.status.conditions[?(@.type=="Ready")].message', wide=True),
    ),
    sweep=sweep,
    name_pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$",  # It is the name of a Service.
)
