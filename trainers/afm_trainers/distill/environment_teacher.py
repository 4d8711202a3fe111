"""The teacher of a task that has an environment: one model, or the environment's own solution, in the agent loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from afm.agent.loop import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.client.chat.client import with_defaults_marked_unset
from afm.client.environment import RemoteEnvironment
from afm.client.scripted_policy import ScriptedActions
from afm.core.cost import Prices, Usage, billed_usage
from afm.core.habits import NATIVE, Habits
from afm.core.messages import Message, Role
from afm.core.records import CHAT
from afm.core.tasks import Task
from afm.core.teacher_run import StepKind, TeacherRun, TeacherStep, TeacherTurn, ToolExchange
from afm.core.trajectory import Mode, StopReason, Trajectory, Verdict
from afm.ports.environment import LAST_WORDS
from afm.ports.policy import Policy
from afm.recipe.distill import TeamSpec
from afm.recipe.environments import SOLUTION_TEACHER
from afm_trainers.core.episodes import run_task
from afm_trainers.core.scoring import EpisodeScorer


@dataclass(frozen=True)
class EnvironmentTeacher:
    habits: Habits
    """The student's."""
    tools: Toolbox
    scorer: EpisodeScorer

    async def by_solution(self, task: Task, seed: int) -> TeacherRun:
        script = ScriptedActions(self.habits.limits.steps, self.habits.tools)

        def follow(environment: RemoteEnvironment) -> None:
            script.next_action = environment.solve

        trajectory = await run_task(task, script, self.tools, self.scorer, EpisodeOptions(), on_start=follow)
        return _as_run(task, trajectory, seed, SOLUTION_TEACHER, Usage())

    async def by_model(
        self, name: str, policy: Policy, team: TeamSpec, prices: Prices, task: Task, seed: int
    ) -> TeacherRun:
        """It has the student's tools. A chat model calls them as its provider does, whatever the student's dialect."""
        steps, own = min(team.max_rounds, self.habits.limits.steps), policy.habits
        limits = {"steps": steps, "turn_tokens": team.reply_tokens, "output_tokens": steps * team.reply_tokens}
        if self.habits.tools.can_summarise:  # It then summarises where the student will have to.
            limits["context_length"] = min(own.limits.context_length, self.habits.limits.context_length)
        changes = {"tools": self.habits.tools, "own_tools": self.habits.own_tools}
        spoken = {"dialect": NATIVE, "instructions": self.habits.instructions * (self.habits.dialect == NATIVE)}
        habits = own.model_copy(
            update={
                **changes,
                "limits": own.limits.model_copy(update=limits),
                **(spoken if name.startswith(CHAT) else {}),
            }
        )
        sampling = with_defaults_marked_unset(team.sampling, TeamSpec.model_fields["sampling"].default)
        options = EpisodeOptions(sampling=sampling, seed=seed, habits=habits)
        trajectory = await run_task(task, policy, self.tools, self.scorer, options)
        return _as_run(task, trajectory, seed, name, billed_usage(trajectory, prices))


def _as_run(task: Task, trajectory: Trajectory, seed: int, teacher: str, usage: Usage) -> TeacherRun:
    """With its messages, for a student in the native dialect, and its steps, for the filters and the tag dialects."""
    asked, turns, steps = trajectory.messages[: trajectory.given_messages], [], list[TeacherStep]()
    for is_users, group in groupby(trajectory.messages[len(asked) :], lambda message: message.role is Role.USER):
        if is_users:
            asked = tuple(group)
        else:
            turns.append(TeacherTurn(asked=asked, logged=tuple(group), first_step=len(steps)))
            steps += _steps_of(turns[-1].logged, teacher)
    if trajectory.stop_reason is StopReason.ANSWERED and not trajectory.answer:
        # The environment ended the episode. A tag dialect's grammar needs an answer, which is then never asked for.
        steps.append(TeacherStep(act=StepKind.ANSWER, text=LAST_WORDS))
    if steps:
        steps[0] = steps[0].model_copy(update={"usage": usage})
    return TeacherRun(
        id=f"{seed:016x}",
        origin=teacher,
        task_id=task.id,
        question=trajectory.question or task.id,
        mode=Mode.AGENTIC,
        steps=tuple(steps),
        stop_reason=StopReason.OUTAGE if trajectory.verdict is Verdict.UNSCORED else trajectory.stop_reason,
        stop_detail=trajectory.stop_detail,
        verdict=trajectory.verdict,
        score=trajectory.score,
        seconds=trajectory.seconds,
        turns=tuple(turns),
        tools=trajectory.tools,
        environment=trajectory.environment,
    )


def _steps_of(work: Sequence[Message], teacher: str) -> Iterator[TeacherStep]:
    results = {message.tool_call_id: message.content for message in work if message.role is Role.TOOL}
    for message in (one for one in work if one.role is Role.ASSISTANT):
        if thought := "\n\n".join(filter(None, (message.reasoning, message.content if message.tool_calls else ""))):
            yield TeacherStep(act=StepKind.THINK, model=teacher, text=thought)
        exchanges = tuple(
            ToolExchange(
                tool=call.name, arguments_json=call.arguments_json, error=call.error, result=results.get(call.id, "")
            )
            for call in message.tool_calls
        )
        if exchanges:
            yield TeacherStep(act=StepKind.CALL, model=teacher, exchanges=exchanges)
        else:
            yield TeacherStep(act=StepKind.ANSWER, model=teacher, text=message.content)
