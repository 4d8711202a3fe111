"""The first pass: the starting model attempts the training tasks, so that RL trains on those that can teach it.

Its counts are stored under the run's name as they come. So an interrupted pass goes on, a resumed stage gets the same
tasks, and a change to the learning rate or to the range of pass rates samples nothing twice.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from afm.core.errors import NotFound, Outage
from afm.core.records import Record, digest_of
from afm.core.tasks import Task
from afm.core.trajectory import Trajectory, Verdict
from afm.ports.store import Kind
from afm.recipe.rl import RlSpec
from afm_trainers.core import sigterm
from afm_trainers.core.programs.identity import agent_digest
from afm_trainers.core.run import Run
from afm_trainers.core.scoring import first_outage, was_refused
from afm_trainers.data.pass_rates import PassCount, PassRateFilter, RlSelection
from afm_trainers.rl.queries import drawable
from afm_trainers.rl.rewards import sampled_tokens
from afm_trainers.rl.rollouts import RolloutRequest, RunRollouts, sampling_of

_SAVE_SECONDS = 60


class StoredCounts(Record):
    version: Literal[1] = 1
    fingerprint: str
    counts: dict[str, PassCount] = Field(default_factory=dict)
    """By task id."""
    sampled_tokens: dict[str, int] = Field(default_factory=dict)
    """By task id."""


@dataclass(frozen=True)
class StartingTasks:
    """What RL draws from, and what is known of it before the first step."""

    tasks: Sequence[Task]
    known_to_teach: frozenset[str] = frozenset()
    sampled_tokens: int = 0
    selection: RlSelection | None = None


class FirstPass:
    def __init__(self, run: Run, spec: RlSpec, start: str, run_rollouts: RunRollouts) -> None:
        """`run_rollouts` must still sample from the checkpoint `start`."""
        assert spec.selection is not None
        self._run = run
        self._spec = spec
        self._selection = spec.selection
        self._run_rollouts = run_rollouts
        self._batch_size = math.ceil(spec.concurrency / spec.selection.tries)
        self._name = f"{run.recipe.name}/rl/first-pass"
        self._start = start
        self._stored = StoredCounts(fingerprint="")
        self._artifact = ""
        self._sampled_tokens = 0
        self._saved_at = time.monotonic()

    async def select(self, tasks: Sequence[Task]) -> StartingTasks:
        selection, candidates = self._selection, drawable(tasks, self._spec.mix)
        wanted = selection.tasks or len(candidates)
        teaching = PassRateFilter(
            "spec.rl.selection", wanted, selection.tries, selection.min_pass_rate, selection.max_pass_rate
        )
        await self._load()
        seed = self._run.seed_for("first pass")
        chosen, found = await teaching.select(candidates, lambda batch, _: self._probe(batch), seed, self._batch_size)
        self._run.progress.say(
            f"rl: the first pass chose {found.selected:,} of {found.probed:,} tasks. It left out {found.too_easy:,} as "
            f"too easy, {found.too_hard:,} as too hard, and {found.unanswered:,} as too long or unscored."
        )
        varied = frozenset(task for task, count in self._stored.counts.items() if 0 < count.passes < count.counted)
        return StartingTasks(chosen, varied, self._sampled_tokens, found)

    async def _probe(self, tasks: Sequence[Task]) -> list[PassCount]:
        counts, tokens = self._stored.counts, self._stored.sampled_tokens
        new = [task for task in tasks if task.id not in tokens]
        try:
            for first in range(0, len(new), self._batch_size):
                if sigterm.asked.is_set():
                    raise sigterm.stopping()
                for task, rollouts in (await self._sample(new[first : first + self._batch_size])).items():
                    counts[task], tokens[task] = count_passes(rollouts), sum(map(sampled_tokens, rollouts))
                self._run.progress.update(len(counts), None, "tasks tried in the first pass")
                if time.monotonic() - self._saved_at > _SAVE_SECONDS:
                    await self._save()
        finally:
            if new:
                with sigterm.uninterrupted():
                    await self._save()
        self._sampled_tokens += sum(tokens[task.id] for task in tasks)
        return [counts[task.id] for task in tasks]

    async def _sample(self, tasks: Sequence[Task]) -> dict[str, list[Trajectory]]:
        tries, sampling = self._selection.tries, sampling_of(self._spec)
        rollouts = await self._run_rollouts(
            [
                RolloutRequest(
                    task, self._run.seed_for("first pass", task.id, number), sampling=sampling, asks_teacher=False
                )
                for task in tasks
                for number in range(tries)
            ]
        )
        unscored = sum(rollout.verdict is Verdict.UNSCORED for rollout in rollouts)
        if unscored > self._spec.guards.max_unscored_share * len(rollouts):
            raise Outage(f"The tasks for RL cannot be chosen. Run this again to go on. {first_outage(rollouts)}")
        return {task.id: rollouts[n * tries : (n + 1) * tries] for n, task in enumerate(tasks)}

    async def _fingerprint(self) -> str:
        run = self._run
        terms = (self._start, run.artifact("tasks", "tasks"), run.corpus, run.verifier, run.spec.seed)
        code = sorted(run.environment_code.items())
        code += [("program", program)] if (program := await agent_digest(run.spec.agent.program)) else []
        return digest_of(terms, self._spec.temperature, self._selection.tries, *code)

    async def _load(self) -> None:
        artifacts = self._run.artifacts
        self._stored = StoredCounts(fingerprint=await self._fingerprint())
        try:
            self._artifact = (await artifacts.describe(Kind.TRAINING_STATE, self._name)).id
        except NotFound:
            return
        stored = await artifacts.get_record(StoredCounts, Kind.TRAINING_STATE, self._artifact)
        if stored.fingerprint == self._stored.fingerprint:
            self._stored = stored

    async def _save(self) -> None:
        artifacts, before = self._run.artifacts, self._artifact
        self._artifact = await artifacts.put_record(self._stored, Kind.TRAINING_STATE, name=self._name)
        self._saved_at = time.monotonic()
        if before and before != self._artifact:
            await artifacts.discard(before)


def count_passes(rollouts: Sequence[Trajectory]) -> PassCount:
    """The model's own failures count as in training. An outage does not, nor a prompt that it was never shown."""
    failures = [one.stop_detail for one in rollouts if one.verdict is Verdict.UNSCORED or was_refused(one)]
    passes = sum(rollout.verdict is Verdict.CORRECT for rollout in rollouts)
    return PassCount(passes=passes, counted=len(rollouts) - len(failures), failure=next(iter(failures), ""))
