"""A group of rollouts, and their advantages under GRPO, DAPO and APO. None stands for an unscored rollout."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from afm.core.trajectory import Trajectory, Verdict
from afm.recipe.rl import RlSpec
from afm_trainers.rl.rewards import rewards_of

_NO_SPREAD = 1e-9


@dataclass(frozen=True)
class RolloutGroup:
    """The rollouts of one query."""

    rollouts: Sequence[Trajectory]
    rewards: Sequence[float | None]
    advantages: Sequence[float | None]
    unsampled_rewards: Sequence[float | None] = ()
    """Those assumed for the rollouts of a forced mode that is known to fail."""

    @classmethod
    def of(cls, rollouts: Sequence[Trajectory], spec: RlSpec, max_tokens: int) -> "RolloutGroup":
        """`max_tokens` is the most that an episode may sample."""
        rewards = rewards_of(rollouts, spec, max_tokens)
        return cls(rollouts, rewards, advantages(rewards))

    @property
    def varies(self) -> bool:
        return any(self.advantages)

    @property
    def has_teacher(self) -> bool:
        """Whether a teacher has judged tokens of it that can be trained on."""
        return any(segment.teacher_logprobs for rollout in self.scored for segment in rollout.all_segments)

    @property
    def scored(self) -> list[Trajectory]:
        """Where there is no reward, a rollout needs no verdict."""
        pairs = zip(self.rollouts, self.rewards, strict=True)
        return [rollout for rollout, reward in pairs if reward is not None or rollout.verdict is not Verdict.UNSCORED]

    @property
    def teaches(self) -> bool | None:
        """Whether a rollout could have done better by its own choices. None if too few were scored to say no.

        A forced rollout did not choose its mode, so it is compared only with those that were forced into the same.
        """
        pairs = zip(self.rollouts, self.rewards, strict=True)
        scored = [(rollout.forced_mode, reward) for rollout, reward in pairs if reward is not None]
        best = {
            mode: max(reward for other, reward in scored if mode in (None, other))
            for mode in {mode for mode, _ in scored}
        }
        if any(best[mode] - reward > _NO_SPREAD for mode, reward in scored):
            return True
        return False if len(scored) >= max(2, len(self.rollouts) / 2) else None


def advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """Standardised over the whole group by its population deviation. With no spread, all are zero."""
    scored = [reward for reward in rewards if reward is not None]
    mean, deviation = (fmean(scored), pstdev(scored)) if scored else (0.0, 0.0)
    scale = 1 / deviation if deviation > _NO_SPREAD else 0.0
    return [None if reward is None else (reward - mean) * scale for reward in rewards]
