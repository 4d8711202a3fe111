"""Runs a policy's rollouts through the agent loop, and has their answers scored."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

from afm.agent.environment import EpisodeEnvironment
from afm.agent.loop import EpisodeOptions
from afm.agent.telemetry import EpisodeTelemetry
from afm.agent.toolbox import Toolbox
from afm.client.served_policy import ServedPolicy
from afm.core.concurrency import map_bounded
from afm.core.cost import Prices
from afm.core.records import digest_of
from afm.core.tasks import Task
from afm.core.trajectory import Mode, Sampling, Trajectory
from afm.core.upstream import Upstream
from afm.ports.model import Model
from afm.ports.policy import Policy
from afm.ports.services import Services
from afm.recipe.program import ProgramSpec
from afm.recipe.rl import RlSpec
from afm.runtime.settings import Settings
from afm_trainers.core.episodes import run_task
from afm_trainers.core.programs.program import Program, open_program
from afm_trainers.core.run import Run
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.rl.sampler_pool import SamplerPool
from afm_trainers.rl.samplers import connect_samplers
from afm_trainers.rl.teacher import Teacher


@dataclass(frozen=True)
class RolloutRequest:
    task: Task
    seed: int
    """With the task, this tells a rollout from all others of its run."""
    forced_mode: Mode | None = None
    sampling: Sampling | None = None
    is_stored: bool = False
    asks_teacher: bool = True
    """Whether a teacher judges it, if there is one and `sampling` is set."""


def sampling_of(spec: RlSpec) -> Sampling:
    """No top-p: the trainer must be able to compute the very distribution that was drawn from."""
    return Sampling(temperature=spec.temperature, top_p=1)


RunRollouts = Callable[[Sequence[RolloutRequest]], Awaitable[list[Trajectory]]]
RunRolloutsFrom = Callable[[Sequence[RolloutRequest], int], Awaitable[list[Trajectory]]]
"""The same, sampled from no older weights than the given version."""


class _WithoutVerdicts(EpisodeScorer):
    """Where nothing is rewarded, tasks need no answers, and no verifier is paid."""

    def takes(self, task: Task) -> bool:
        return True

    async def with_verdict(
        self, task: Task, trajectory: Trajectory, environment: EpisodeEnvironment | None = None
    ) -> Trajectory:
        return trajectory


@dataclass(frozen=True)
class RolloutRunner:
    """All that a rollout needs of the run, so that another process can run it. It holds no secret."""

    project: str
    run: str
    fingerprint: str
    policy: str
    corpus: str | None
    verifier: str
    upstream: Upstream
    prices: Prices
    concurrency: int
    samplers: tuple[str, ...]
    sampler_wait_seconds: float
    cache_share: float = 1
    program: ProgramSpec | None = None
    teacher: Teacher | None = None
    has_reward: bool = True

    @classmethod
    def of(cls, run: Run, policy: str, concurrency: int, teacher: Teacher | None = None) -> "RolloutRunner":
        verifier, upstream = run.verifier, run.spec.upstream
        return cls(
            run.project,
            run.recipe.name,
            run.fingerprint,
            policy,
            run.corpus,
            verifier,
            upstream,
            run.prices,
            concurrency,
            run.settings.samplers,
            run.settings.sampler_wait_seconds,
            program=run.spec.agent.program,
            teacher=teacher,
            has_reward=not run.spec.rl or run.spec.rl.has_reward,
        )

    @asynccontextmanager
    async def open(self, services: Services, settings: Settings) -> AsyncIterator[RunRolloutsFrom]:
        async def in_pool(weight_version: int, request: RolloutRequest) -> Trajectory:
            limits = policy.habits.limits
            longest = min(limits.output_tokens, limits.context_length)
            # Room comes first. An episode that waited for it with its environment open could outlast its lease.
            async with pool.episode(request.task.id, weight_version, longest) as episode:
                rollout = await self.rollout(services, policy.through(cast(Model, episode)), request, program)
                if not (self.teacher and request.sampling and request.asks_teacher):
                    return rollout
                return await self.teacher.judge(
                    rollout, lambda asked: pool.call(episode, lambda on: on.generate(asked))
                )

        async with (
            connect_samplers(self.samplers, services.model, settings, self.project) as models,
            aclosing(
                SamplerPool(models, self.project, self.policy, self.sampler_wait_seconds, self.cache_share)
            ) as pool,
            open_program(self.program, self.project, services, settings) as program,
        ):
            async with pool.episode("", weight_version=0, output_tokens=0) as anywhere:
                policy = await ServedPolicy.load(cast(Model, anywhere), self.project, self.policy)
            yield lambda requests, version: map_bounded(partial(in_pool, version), requests, self.concurrency)

    async def rollout(
        self, services: Services, policy: Policy, request: RolloutRequest, program: Program | None = None
    ) -> Trajectory:
        """Ids follow from the requests, so a step that is done again replaces its trajectories and doubles none."""
        tools = Toolbox(services, policy.habits.tools, self.project, self.run, self.corpus, self.upstream)
        scorer_type, verifier = (EpisodeScorer, self.verifier) if self.has_reward else (_WithoutVerdicts, "")
        scorer = scorer_type(services.reward, self.project, self.run, verifier, self.upstream)
        options = EpisodeOptions(request.forced_mode, request.sampling, request.seed)
        task, trains = request.task, request.sampling is not None
        with EpisodeTelemetry("rl", self.project, self.run, self.prices).episode(task.question) as ended:
            playing = run_task(
                task, policy, tools, scorer, options, attachments=request.is_stored, program=program, trains=trains
            )
            scored = ended(await playing)
        place = {"run": self.run, "stage": "rl", "task_id": request.task.id}
        return scored.model_copy(update={"id": digest_of(place, self.fingerprint, request.seed)[:32], **place})
