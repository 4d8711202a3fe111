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
from afm_operator.promotion.status import PromotionTurn, StepStatus, show_step


@contextmanager
def artifacts_of(store: Store, project: str) -> Iterator[ArtifactClient]:
    """With a cache that lasts no longer, so that an operator's disk never fills."""
    with TemporaryDirectory() as folder, Scratch.under(Path(folder)) as scratch:
        yield ArtifactClient(store, scratch, Path(folder) / "cache", project)


class DecisionLog:
    def __init__(self, turn: PromotionTurn, artifacts: ArtifactClient) -> None:
        self.artifacts = artifacts
        self.decisions: dict[str, DecisionRecord] = {}
        self._turn = turn

    @property
    def steps(self) -> list[StepEvidence]:
        return [decided.step for decided in self.decisions.values() if decided.step]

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
        turn = self._turn
        subject: dict[str, Any] = {
            "promotion": turn.name,
            "uid": turn.uid,
            "candidate": turn.spec.candidate,
            "alias": turn.status.alias,
        }
        decided = DecisionRecord(**subject, point=point, decision=decision, reasons=reasons, time=now(), **evidence)
        await record_decision(self.artifacts, decided)
        self._show(decided)
        if not decided.ending:
            turn.event("Decided", f"{point}: {decision}. {'. '.join(reasons)}", decision is not Decision.PASS)

    async def _read(self, point: str) -> bool:
        if decided := await find_decision(self.artifacts, self._turn.uid, point):
            self._show(decided)
        return decided is not None

    def _show(self, decided: DecisionRecord) -> None:
        turn, index = self._turn, len(self.steps)
        self.decisions[decided.point] = decided
        if decided.gate:
            turn.set(against=decided.gate.against or None, evidence=decided.gate.evidence, gate_retry_at=None)
        if decided.step:
            known = turn.status.steps[index:] or [StepStatus(wanted_weight=decided.step.weight, asked=decided.time)]
            show_step(turn, index, known[0].showing(decided.step, decided.decision, decided.reasons))
        if decided.ending:
            turn.set(decision=decided.decision, reason=decided.ending, reasons=decided.reasons)
