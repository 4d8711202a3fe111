"""Gives an episode its verdict. The model's own failures are wrong, and only an outage is unscored."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from afm.core.errors import InvalidInput, Outage
from afm.core.records import MAX_TEXT_CHARACTERS
from afm.core.tasks import Task
from afm.core.trajectory import Author, StopReason, Trajectory, Verdict
from afm.core.upstream import Upstream
from afm.ports.reward import CheckVerifierRequest, Reward, ScoreRequest, ScoreResponse


@dataclass(frozen=True)
class EpisodeScorer:
    reward: Reward
    project: str
    run: str
    verifier: str
    upstream: Upstream = field(default_factory=Upstream)

    async def with_verdict(self, task: Task, trajectory: Trajectory) -> Trajectory:
        if trajectory.stop_reason is not StopReason.ANSWERED:
            is_outage = trajectory.stop_reason is StopReason.OUTAGE
            return trajectory.model_copy(update={"verdict": Verdict.UNSCORED if is_outage else Verdict.WRONG})
        try:
            scored = await self.score(task, trajectory.answer)
        except Outage as outage:
            return trajectory.model_copy(update={"verdict": Verdict.UNSCORED, "stop_detail": str(outage)})
        return trajectory.model_copy(update={"verdict": scored.verdict, "score": scored.score})

    async def score(self, task: Task, prediction: str) -> ScoreResponse:
        request = ScoreRequest(
            project=self.project,
            run=self.run,
            verifier=self.verifier,
            question=task.question,
            prediction=prediction[:MAX_TEXT_CHARACTERS],
            answers=task.answers,
            upstream=self.upstream,
        )
        try:
            return await self.reward.score(request)
        except InvalidInput as error:
            raise InvalidInput(f"Task {task.id!r}: {error}") from None


async def has_judge(reward: Reward) -> bool:
    try:
        await reward.check_verifier(CheckVerifierRequest(verifier="judge"))
    except InvalidInput:
        return False
    return True


def first_outage(trajectories: Iterable[Trajectory]) -> str:
    return next((trajectory.stop_detail for trajectory in trajectories if trajectory.verdict is Verdict.UNSCORED), "")


def was_refused(trajectory: Trajectory) -> bool:
    """By the model's server, or because the question alone fills the context."""
    never_began = not any(segment.author is Author.MODEL for segment in trajectory.segments)
    return trajectory.stop_reason is StopReason.REFUSED or (
        trajectory.stop_reason is StopReason.TOKEN_LIMIT and never_began
    )
