"""A group of rollouts, and their advantages under GRPO, DAPO and APO. None stands for an unscored rollout."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from afm.core.trajectory import Trajectory
from afm.recipe.rl import RlSpec
from afm_trainers.rl.rewards import rewards_of

_NO_SPREAD = 1e-9


@dataclass(frozen=True)
class RolloutGroup:
    """The rollouts of one query."""

    rollouts: Sequence[Trajectory]
    rewards: Sequence[float | None]
    advantages: Sequence[float | None]

    @classmethod
    def of(cls, rollouts: Sequence[Trajectory], spec: RlSpec, max_tokens: int) -> "RolloutGroup":
        """`max_tokens` is the most that an episode may sample."""
        rewards = rewards_of(rollouts, spec, max_tokens)
        return cls(rollouts, rewards, advantages(rewards))

    @property
    def varies(self) -> bool:
        return any(self.advantages)


def advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """Standardised over the whole group by its population deviation. With no spread, all are zero."""
    scored = [reward for reward in rewards if reward is not None]
    mean, deviation = (fmean(scored), pstdev(scored)) if scored else (0.0, 0.0)
    scale = 1 / deviation if deviation > _NO_SPREAD else 0.0
    return [None if reward is None else (reward - mean) * scale for reward in rewards]
