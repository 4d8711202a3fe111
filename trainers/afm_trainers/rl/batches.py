"""Samples each step's groups, in step with training or ahead of it.

Batches are sampled one after another from one stream of queries, and every query that is drawn belongs to its batch.
So the trained batches' results are the whole position in the data: what ran ahead is simply drawn again.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import islice

from afm.core.concurrency import as_stream
from afm.core.habits import Habits
from afm.core.trajectory import Mode, Trajectory, Verdict
from afm.recipe.rl import RlSpec
from afm_trainers.core.modes import modes_for
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.failing_modes import group_with_failing_modes
from afm_trainers.rl.queries import TEACHES, GroupResult, Queries, Query, StepResults
from afm_trainers.rl.rewards import group_modes
from afm_trainers.rl.rollouts import RolloutRequest, RunRollouts, sampling_of


@dataclass(frozen=True)
class RolloutBatch:
    step: int
    drawn: Sequence[RolloutGroup]
    kept: Sequence[RolloutGroup]
    """Those that dynamic sampling has not dropped."""
    seconds: float
    results: StepResults = field(default_factory=dict)

    @property
    def rollouts(self) -> list[Trajectory]:
        return [rollout for group in self.drawn for rollout in group.rollouts]

    @property
    def scored(self) -> list[Trajectory]:
        return [rollout for group in self.drawn for rollout in group.scored]

    @property
    def unscored(self) -> list[Trajectory]:
        scored = set(map(id, self.scored))
        return [rollout for rollout in self.rollouts if id(rollout) not in scored]


@dataclass(frozen=True)
class BatchSampler:
    spec: RlSpec
    queries: Queries
    run_rollouts: RunRollouts
    seed_for: Callable[..., int]
    habits: Habits

    async def stream(self, steps: range) -> AsyncGenerator[RolloutBatch]:
        """A batch is begun only once the caller is done with the one that lies maxStaleness + 1 before it."""
        room = asyncio.Semaphore(self.spec.max_staleness + 1)

        async def sample_all(report: Callable[[RolloutBatch | None], None]) -> None:
            for step in steps:
                await room.acquire()
                report(await self.sample(step))

        async with aclosing(as_stream(sample_all)) as batches:
            async for batch in batches:
                if batch:
                    yield batch
                    room.release()

    async def sample(self, step: int) -> RolloutBatch:
        started, wanted = time.monotonic(), self.spec.queries_per_step
        drawn: list[RolloutGroup] = []
        kept: list[RolloutGroup] = []
        while count := queries_to_draw(wanted, len(drawn), len(kept), self.spec.groups.refills):
            drawn += await self._groups(step, len(drawn), count)
            kept = [group for group in drawn if group.varies or not self.spec.groups.refills]
        results = self.queries.end_step([result_of(group) for group in drawn])
        return RolloutBatch(step, drawn, kept, time.monotonic() - started, results)

    async def _groups(self, step: int, first: int, count: int) -> list[RolloutGroup]:
        queries = [self.queries.draw() for _ in range(count)]
        requests = [self._requests(query, step, place) for place, query in enumerate(queries, first)]
        probe_rollouts = self.spec.curriculum.probe_rollouts if self.spec.curriculum else None
        probes = await self._run_groups(
            [
                group[: None if query.is_likely_to_teach else probe_rollouts]
                for query, group in zip(queries, requests, strict=True)
            ]
        )
        rests = await self._run_groups(
            [
                group[len(probe) :] if len(probe) < len(group) and not self._all_agree(probe) else []
                for group, probe in zip(requests, probes, strict=True)
            ]
        )
        return [
            group_with_failing_modes(probe + rest, self._failing(query), self.spec, self.habits.limits.output_tokens)
            for query, probe, rest in zip(queries, probes, rests, strict=True)
        ]

    def _requests(self, query: Query, step: int, place: int) -> list[RolloutRequest]:
        sampling, is_stored = sampling_of(self.spec), step % self.spec.validate_every == 0 or step == self.spec.steps
        return [
            RolloutRequest(query.task, self.seed_for("rl", step, place, sample_index), mode, sampling, is_stored)
            for sample_index, mode in enumerate(group_modes(self.spec, modes_for(query.task, self.habits)))
            if query.samples_failing_modes or mode not in query.failing_modes
        ]

    def _failing(self, query: Query) -> list[Mode]:
        """A slice may know of a mode that this task does not have."""
        return [mode for mode in modes_for(query.task, self.habits) if mode in query.failing_modes]

    def _all_agree(self, rollouts: Sequence[Trajectory]) -> bool:
        group = RolloutGroup.of(rollouts, self.spec, self.habits.limits.output_tokens)
        return not group.varies and None not in group.rewards

    async def _run_groups(self, groups: Sequence[Sequence[RolloutRequest]]) -> list[list[Trajectory]]:
        requests = [request for group in groups for request in group]
        rollouts = iter(await self.run_rollouts(requests) if requests else ())
        return [list(islice(rollouts, len(group))) for group in groups]


def result_of(group: RolloutGroup) -> GroupResult:
    """A forced mode has failed if its scored rollouts are all wrong. One that gets no reward is not a plain failure."""
    result = {TEACHES: group.teaches}
    for rollout, reward in zip(group.rollouts, group.rewards, strict=True):
        if (mode := rollout.forced_mode) and rollout.verdict is not Verdict.UNSCORED:
            result[mode] = result.get(mode) or rollout.verdict is Verdict.CORRECT or reward is None
    return result


def queries_to_draw(wanted: int, drawn: int, kept: int, refills: int) -> int:
    """As many as should fill the batch at the yield so far, within the bound. What they overfill it by is kept too."""
    expected = math.ceil((wanted - kept) * drawn / kept) if kept else max(wanted, drawn)
    return max(0, min(expected, wanted * (1 + refills) - drawn))
