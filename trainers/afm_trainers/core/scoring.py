"""Gives an episode its verdict. The model's own failures are wrong, and only an outage is unscored."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from afm.agent.environment import EpisodeEnvironment
from afm.agent.transcript import messages_of
from afm.core.errors import AgentFault, InvalidInput, Outage
from afm.core.messages import Message, Role
from afm.core.records import MAX_TEXT_CHARACTERS, validated
from afm.core.reward_shaping import Conduct
from afm.core.tasks import Task
from afm.core.trajectory import Author, StopReason, Trajectory, Verdict
from afm.core.upstream import Upstream
from afm.ports.reward import (
    TEXT_VERIFIERS,
    VERIFIERS_WITH_ANSWERS,
    CheckVerifierRequest,
    Reward,
    ScoreRequest,
    ScoreResponse,
    unless_replaced,
)

_MALFORMED_CALL = '[{"name": ""}]'


@dataclass(frozen=True)
class EpisodeScorer:
    reward: Reward
    project: str
    run: str
    verifier: str
    """For the tasks that name none."""
    upstream: Upstream = field(default_factory=Upstream)

    def takes(self, task: Task) -> bool:
        """Whether it has what it needs for the task's episodes, where no environment or program scores them."""
        return can_verify(task, self.verifier)

    async def with_verdict(
        self, task: Task, trajectory: Trajectory, environment: EpisodeEnvironment | None = None
    ) -> Trajectory:
        """The environment scores the episode if it can, and else the verifier does."""
        return trajectory.model_copy(update=await self._outcome(task, trajectory, environment))

    async def _outcome(
        self, task: Task, trajectory: Trajectory, environment: EpisodeEnvironment | None
    ) -> dict[str, object]:
        if trajectory.stop_reason is StopReason.OUTAGE:
            return {"verdict": Verdict.UNSCORED}
        is_finished = trajectory.stop_reason is StopReason.ANSWERED
        has_state = environment and environment.scores_unfinished and trajectory.stop_reason is not StopReason.CRASHED
        try:
            if environment and (is_finished or has_state) and (own := await environment.score(trajectory.answer)):
                detail = " ".join(filter(None, (trajectory.stop_detail, own.reason)))
                scores = {"score": own.score, "part_scores": own.parts}
                return {"verdict": Verdict.of(own.score), **scores, "stop_detail": detail}
            if not is_finished:
                return {"verdict": Verdict.WRONG}
            scored = await self.score(task, trajectory.answer, trajectory)
        except AgentFault as fault:
            return {"verdict": Verdict.WRONG, "stop_reason": StopReason.CRASHED, "stop_detail": str(fault)}
        except Outage as outage:
            return {"verdict": Verdict.UNSCORED, "stop_detail": str(outage)}
        return {"verdict": scored.verdict, "score": scored.score, "part_scores": scored.part_scores}

    async def score(self, task: Task, prediction: str, trajectory: Trajectory | None = None) -> ScoreResponse:
        verifier = task.verifier or self.verifier
        if unless_replaced(verifier) == "calls" and trajectory and task.tools and not trajectory.pending_calls:
            # Text that only looks like calls would reach no caller as calls. A call that was refused is still one.
            prediction = _MALFORMED_CALL if any(call.error for call in trajectory.tool_calls) else "[]"
        request = {
            "project": self.project,
            "run": self.run,
            "verifier": verifier,
            "question": task.question,
            "prediction": prediction[:MAX_TEXT_CHARACTERS],
            "answers": task.answers,
            "upstream": self.upstream,
            **_episode_fields(verifier, task, prediction, trajectory),
        }
        try:
            return await self.reward.score(validated(ScoreRequest, request))
        except InvalidInput as error:
            raise InvalidInput(f"Task {task.id!r}: {error}") from None


def _episode_fields(verifier: str, task: Task, prediction: str, trajectory: Trajectory | None) -> dict[str, object]:
    """Only what the verifier reads, since an episode can be far longer than its answer."""
    if verifier in TEXT_VERIFIERS:
        return {}
    if verifier == "judge":
        return {"messages": task.messages, "given_messages": len(task.messages)}
    given = task.conversation.messages
    fields: dict[str, object] = {
        "task_id": task.id,
        "messages": messages_of(trajectory)
        if trajectory
        else (*given, Message(role=Role.ASSISTANT, content=prediction)),
        "given_messages": (trajectory and trajectory.given_messages) or len(given),
        "tools": task.tools,
        "metadata_json": json.dumps(task.metadata, ensure_ascii=False),
    }
    if trajectory:
        tokens = sum(segment.size for segment in trajectory.all_segments if segment.author is Author.MODEL)
        fields |= {"mode": trajectory.mode, "conduct": Conduct(bad_format=not trajectory.well_formed, tokens=tokens)}
    return fields


async def check_verifiers(
    reward: Reward, tasks: Iterable[Task], default: str, upstream: Upstream, *, by_program: bool = False
) -> None:
    """Refuses, before any episode runs, a task that could not be scored. A program may give the reward itself."""
    checked = {""}
    for task in tasks:
        verifier = task.verifier or default
        if not (task.answers or task.environment or by_program) and verifier in VERIFIERS_WITH_ANSWERS:
            raise InvalidInput(f"Task {task.id!r}: The verifier {verifier!r} needs an answer")
        if task.verifier not in checked:
            checked.add(task.verifier)
            try:
                request = validated(CheckVerifierRequest, {"verifier": task.verifier, "upstream": upstream})
                await reward.check_verifier(request)
            except InvalidInput as error:
                raise InvalidInput(f"Task {task.id!r}: {error}") from None


def scoring_terms(task: Task, default: str) -> list[object]:
    """What decides a task's episodes and verdicts beside its question and answers. For a bare question, nothing."""
    reads_metadata = bool(task.environment) or (task.verifier or default) not in VERIFIERS_WITH_ANSWERS
    fields = {
        "messages",
        "tools",
        "environment",
        "remembered",
        *["verifier"] * (task.verifier != default),
        *["metadata"] * reads_metadata,
    }
    terms = task.model_dump(mode="json", include=fields)
    return [terms] if terms else []


def scorer_names(tasks: Iterable[Task], default: str) -> str:
    """For a report: the tasks' verifiers, or else their environments or their program."""
    names = {
        (task.verifier or default)
        if can_verify(task, default)
        else task.environment.name
        if task.environment
        else "program"
        for task in tasks
    }
    return ", ".join(sorted(names))


def can_verify(task: Task, default: str) -> bool:
    return bool(task.answers) or (task.verifier or default) not in VERIFIERS_WITH_ANSWERS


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
    never_began = not any(segment.author is Author.MODEL for segment in trajectory.all_segments)
    return trajectory.stop_reason is StopReason.REFUSED or (
        trajectory.stop_reason is StopReason.TOKEN_LIMIT and never_began
    )
