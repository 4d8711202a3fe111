"""A Promotion's decisions. Each is stored before it is acted on, and the status only shows them.

So an operator that is killed at any moment leaves its successor to take a decision for the first time, or to find it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from afm.client.artifacts import ArtifactClient
from afm.client.promotion_decisions import DecisionRecord, find_decision, record_decision
from afm.evaluation.canary import StepEvidence
from afm.evaluation.decision import Decision
from afm.ports.store import Store
from afm.runtime.files.scratch import Scratch
from afm_operator.core.context import now
from afm_operator.promotion.status import PromotionContext, StepStatus, set_step_status


@contextmanager
def temporary_artifact_client(store: Store, project: str) -> Iterator[ArtifactClient]:
    """With a cache that lasts no longer, so that an operator's disk never fills."""
    with TemporaryDirectory() as folder, Scratch.under(Path(folder)) as scratch:
        yield ArtifactClient(store, scratch, Path(folder) / "cache", project)


class DecisionLog:
    def __init__(self, ctx: PromotionContext, artifacts: ArtifactClient) -> None:
        self.artifacts = artifacts
        self.decisions: dict[str, DecisionRecord] = {}
        self._turn = ctx

    @property
    def steps(self) -> list[StepEvidence]:
        return [record.step for record in self.decisions.values() if record.step]

    @property
    def next_step(self) -> str:
        return f"step-{len(self.steps) + 1}"

    async def read(self) -> None:
        if await self._read("gate"):
            await self._read("approval")
            while await self._read(self.next_step):
                pass
        await self._read("end")

    async def record(self, point: str, decision: Decision, reasons: tuple[str, ...], **evidence: Any) -> None:
        ctx = self._turn
        subject: dict[str, Any] = {
            "promotion": ctx.name,
            "uid": ctx.uid,
            "candidate": ctx.spec.candidate,
            "alias": ctx.status.alias,
        }
        record = DecisionRecord(**subject, point=point, decision=decision, reasons=reasons, time=now(), **evidence)
        await record_decision(self.artifacts, record)
        self._show(record)
        if not record.ending:
            ctx.record_event("Decided", f"{point}: {decision}. {'. '.join(reasons)}", decision is not Decision.PASS)

    async def _read(self, point: str) -> bool:
        if record := await find_decision(self.artifacts, self._turn.uid, point):
            self._show(record)
        return record is not None

    def _show(self, record: DecisionRecord) -> None:
        ctx, index = self._turn, len(self.steps)
        self.decisions[record.point] = record
        if record.gate:
            ctx.set_status(against=record.gate.against or None, evidence=record.gate.evidence, gate_retry_at=None)
        if record.step:
            known = ctx.status.steps[index:] or [StepStatus(wanted_weight=record.step.weight, asked=record.time)]
            set_step_status(ctx, index, known[0].showing(record.step, record.decision, record.reasons))
        if record.ending:
            ctx.set_status(decision=record.decision, reason=record.ending, reasons=record.reasons)
