"""The record of what Promotions decided. Each decision is a named artifact, so retention keeps it and its evidence."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from afm.client.artifacts import ArtifactClient
from afm.core.errors import NotFound
from afm.core.records import Record
from afm.evaluation.canary import StepEvidence
from afm.evaluation.decision import Decision
from afm.ports.store import Kind


class EndReason(StrEnum):
    PROMOTED = "Promoted"
    GATE_FAILED = "GateFailed"
    ROLLED_BACK = "RolledBack"
    REJECTED = "Rejected"
    ABORTED = "Aborted"
    GATE_INCONCLUSIVE = "GateInconclusive"
    CANARY_INCONCLUSIVE = "CanaryInconclusive"
    ALIAS_MOVED = "AliasMoved"
    AGENT_MODEL_CHANGED = "AgentModelChanged"
    DELETED = "Deleted"
    GATE_ERROR = "GateError"
    INVALID_INPUT = "InvalidInput"

    @property
    def decision(self) -> Decision:
        if self is EndReason.PROMOTED:
            return Decision.PASS
        refused = self in (EndReason.GATE_FAILED, EndReason.ROLLED_BACK, EndReason.REJECTED, EndReason.ABORTED)
        return Decision.FAIL if refused else Decision.INCONCLUSIVE


class GateRecord(Record):
    """The gate's evidence, and the state of the alias when the gate decided."""

    evidence: str
    """The id of an artifact of kind `gate`."""
    against: str
    incumbent: int
    """The version that had the alias, or 0."""
    alias_moves: int
    """How often the alias had moved."""
    swaps: bool
    """Whether the two versions cannot be served side by side."""


class DecisionRecord(Record):
    version: Literal[1] = 1
    promotion: str
    uid: str
    """The Promotion's, since a name can be used again."""
    candidate: str
    alias: str
    point: str
    """gate, approval, step-N or end."""
    decision: Decision
    reasons: tuple[str, ...]
    time: datetime
    gate: GateRecord | None = None
    step: StepEvidence | None = None
    ending: EndReason | None = None


async def record_decision(artifacts: ArtifactClient, record: DecisionRecord) -> None:
    labels = {"model": record.candidate.partition(":")[0], "candidate": record.candidate, "alias": record.alias}
    parents = [record.gate.evidence] if record.gate else []
    name = f"{record.uid}/{record.point}"
    await artifacts.put_record(record, Kind.DECISION, name=name, parents=parents, labels=labels)


async def find_decision(artifacts: ArtifactClient, uid: str, point: str) -> DecisionRecord | None:
    try:
        return await artifacts.get_record(DecisionRecord, Kind.DECISION, f"{uid}/{point}")
    except NotFound:
        return None


async def list_decisions(artifacts: ArtifactClient, **labels: str) -> list[DecisionRecord]:
    """Oldest first. The labels are `model`, `candidate` and `alias`."""
    return [
        await artifacts.get_record(DecisionRecord, Kind.DECISION, artifact.id)
        async for artifact in artifacts.list(Kind.DECISION)
        if artifact.names and labels.items() <= artifact.manifest.labels.items()
    ]
