"""Plays a policy's episodes through the agent loop, and has their answers scored."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.telemetry import EpisodeTelemetry
from afm.agent.toolbox import Toolbox
from afm.client.served_policy import ServedPolicy
from afm.core.concurrency import map_bounded
from afm.core.cost import Prices
from afm.core.records import digest_of
from afm.core.tasks import Task
from afm.core.trajectory import Mode, Sampling, Trajectory
from afm.core.upstream import Upstream
from afm.ports.policy import Policy
from afm.ports.services import Services
from afm_trainers.core.run import Run
from afm_trainers.core.scoring import EpisodeScorer


@dataclass(frozen=True)
class RolloutRequest:
    task: Task
    seed: int
    """With the task, this tells an attempt from all others of its run."""
    forced_mode: Mode | None = None
    sampling: Sampling | None = None


Play = Callable[[Sequence[RolloutRequest]], Awaitable[list[Trajectory]]]


@dataclass(frozen=True)
class RolloutRunner:
    """All that playing needs of a run, so that another process can do it. It holds no secret."""

    project: str
    run: str
    fingerprint: str
    policy: str
    corpus: str | None
    verifier: str
    upstream: Upstream
    prices: Prices
    concurrency: int

    @classmethod
    def of(cls, run: Run, policy: str, concurrency: int) -> "RolloutRunner":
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
        )

    async def open(self, services: Services) -> Play:
        policy = await ServedPolicy.load(services.model, self.project, self.policy)
        return lambda attempts: map_bounded(partial(self.play, services, policy), attempts, self.concurrency)

    async def play(self, services: Services, policy: Policy, attempt: RolloutRequest) -> Trajectory:
        """Ids follow from the attempts, so a step that is done again replaces its trajectories and doubles none."""
        tools = Toolbox(services, policy.habits.tools, self.project, self.run, self.corpus, self.upstream)
        marker = EpisodeScorer(services.reward, self.project, self.run, self.verifier, self.upstream)
        options = EpisodeOptions(attempt.forced_mode, attempt.sampling, attempt.seed)
        task = attempt.task
        with EpisodeTelemetry("rl", self.project, self.run, self.prices).episode(task.question) as ended:
            marked = ended(await marker.mark(task, await run_episode(task.question, policy, tools, options)))
        place = {"run": self.run, "stage": "rl", "task_id": attempt.task.id}
        return marked.model_copy(update={"id": digest_of(place, self.fingerprint, attempt.seed)[:32], **place})
