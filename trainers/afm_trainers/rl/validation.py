"""Measures the present weights on the validation tasks: by their verdicts, by their KL from a teacher, or by both."""

from collections.abc import Sequence
from dataclasses import dataclass

from afm.core.errors import Outage
from afm.core.habits import Habits
from afm.core.tasks import Task
from afm.core.trajectory import Sampling, StopReason, Trajectory
from afm.evaluation.divergence import Divergence
from afm.evaluation.metrics import TaskResult, measure
from afm.recipe.rl import RlSpec
from afm_trainers.core.run import Run
from afm_trainers.rl.checkpoint_selection import ValidatedCheckpoint
from afm_trainers.rl.rollouts import RolloutRequest, RunRollouts, sampling_of
from afm_trainers.rl.teacher import log_ratios


@dataclass(frozen=True)
class Validator:
    run: Run
    spec: RlSpec
    habits: Habits
    run_rollouts: RunRollouts
    tasks: Sequence[Task]

    async def validate(self, step: int) -> ValidatedCheckpoint:
        """Accuracy is that of the checkpoint's own sampling. KL needs samples of the whole distribution."""
        for_kl = await self._sample(sampling_of(self.spec)) if self.spec.teacher else []
        teacher_kl = self._kl(for_kl) if for_kl else None
        if not self.spec.has_reward:
            return ValidatedCheckpoint(step=step, teacher_kl=teacher_kl)
        is_alike = self.habits.sampling == sampling_of(self.spec) and not self.run.spec.agent.program
        episodes = for_kl if for_kl and is_alike else await self._sample(None)
        results = [TaskResult.of(task, one, self.run.prices) for task, one in zip(self.tasks, episodes, strict=True)]
        return ValidatedCheckpoint(step=step, metrics=measure(results), teacher_kl=teacher_kl)

    async def starting_kl(self) -> Divergence:
        """Before the first step, which a teacher that does not work then never reaches."""
        episodes = await self._sample(sampling_of(self.spec))
        if (kl := self._kl(episodes)).unscored == kl.tasks:
            raise Outage(f"No validation task could be scored before RL began. {episodes[0].stop_detail}")
        self.run.progress.say(f"rl: the student's KL from the teacher starts at {kl} nats a token.")
        return kl

    async def _sample(self, sampling: Sampling | None) -> list[Trajectory]:
        seeded = ((task, self.run.seed_for("validate", task.id)) for task in self.tasks)
        return await self.run_rollouts([RolloutRequest(task, seed, sampling=sampling) for task, seed in seeded])

    def _kl(self, episodes: Sequence[Trajectory]) -> Divergence:
        ratios = [None if one.stop_reason is StopReason.OUTAGE else log_ratios(one) for one in episodes]
        return Divergence.of([task.cluster for task in self.tasks], ratios)
