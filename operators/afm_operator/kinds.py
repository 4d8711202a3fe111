"""The kinds that the operator serves."""

from typing import Any

from afm_operator import agent_model, agent_pipeline, promotion, training_job
from afm_operator.core.kind import ResourceKind

KINDS: list[ResourceKind[Any, Any]] = [agent_pipeline.KIND, training_job.KIND, agent_model.KIND, promotion.KIND]
