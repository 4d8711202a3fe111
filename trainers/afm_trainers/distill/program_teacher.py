"""The teacher that is a team's own system of agents, with a large model answering its calls."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from afm.agent.loop import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.client.chat.client import with_defaults_marked_unset
from afm.client.rollout import Rollout
from afm.core.cost import Prices, Usage
from afm.core.habits import NATIVE, Habits, ToolHabits
from afm.core.records import CHAT
from afm.core.rollouts import MAX_RECORDED_TOKENS
from afm.core.tasks import Task
from afm.core.teacher_run import MAX_STEPS, StepKind, TeacherRun, TeacherStep, TeacherTurn
from afm.core.trajectory import Mode, StopReason, Trajectory, Verdict
from afm.ports.policy import Policy
from afm.readers.runs.builder import RunBuilder
from afm.recipe.distill import TeamSpec
from afm_trainers.core.episodes import run_task
from afm_trainers.core.programs.program import NO_CALL, Program
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.distill.folding import agent_names, folded_steps

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProgramTeacher:
    program: Program
    folds: bool
    team: TeamSpec
    habits: Habits
    """The student's."""
    tools: Toolbox
    scorer: EpisodeScorer
    _missed_tools: set[str] = field(default_factory=set)

    async def solve(self, name: str, policy: Policy, prices: Prices, task: Task, seed: int) -> TeacherRun:
        habits, rollouts = self._habits_of(name, policy), list[Rollout]()
        tools, options = (
            replace(self.tools, habits=habits.tools),
            EpisodeOptions(seed=seed, habits=habits, prices=prices),
        )
        episode = await run_task(
            task, policy, tools, self.scorer, options, program=self.program, on_rollout=rollouts.append
        )
        calls = [call for rollout in rollouts for call in rollout.calls]
        steps = folded_steps(calls, episode.answer, self.habits.tools.offered)
        stop_reason, stop_detail = self._ending(episode, steps) if calls else _without_calls(episode)
        # What failed or was asked twice is paid for too.
        paid = defaultdict[str, Usage](Usage)
        for agent, call in zip(agent_names(calls), calls, strict=True):
            paid[agent] += call.usage
        unrecorded = _difference(sum((rollout.usage for rollout in rollouts), Usage()), sum(paid.values(), Usage()))
        paid["agent 1"] += unrecorded
        steps = [step.model_copy(update={"model": name, "usage": paid.pop(step.agent, Usage())}) for step in steps]
        unheard = [TeacherStep(act=StepKind.MISFIRE, agent=agent, model=name, usage=paid[agent]) for agent in paid]
        kept = [branch.model_copy(update={"segments": ()}) for branch in episode.branches if branch.messages]
        return TeacherRun(
            id=f"{seed:016x}",
            origin=name,
            task_id=task.id,
            question=episode.question or task.id,
            mode=Mode.AGENTIC,
            steps=(*unheard, *steps)[:MAX_STEPS],
            stop_reason=stop_reason,
            stop_detail=stop_detail,
            verdict=episode.verdict,
            score=episode.score,
            seconds=episode.seconds,
            turns=(TeacherTurn(asked=task.messages),) if task.messages else (),
            environment=episode.environment,
            is_folded=self.folds,
            conversations=() if self.folds else tuple(kept),
        )

    def _habits_of(self, name: str, policy: Policy) -> Habits:
        """Where its calls are kept, the teacher is shown what the student will be. Otherwise nothing is added."""
        own, reply_tokens = policy.habits, self.team.reply_tokens
        most = min(self.program.spec.limits.calls * reply_tokens, MAX_RECORDED_TOKENS)
        shown = {field: getattr(self.habits, field) for field in ("instructions", "tools", "own_tools")}
        if self.folds:
            shown = {"instructions": "", "tools": ToolHabits(offered=()), "own_tools": ()}
        spoken = {"dialect": NATIVE} if name.startswith(CHAT) else {"instructions": own.instructions}
        limits = own.limits.model_copy(update={"turn_tokens": reply_tokens, "output_tokens": most})
        sampling = with_defaults_marked_unset(self.team.sampling, TeamSpec.model_fields["sampling"].default)
        return own.model_copy(update=shown | spoken | {"limits": limits, "sampling": sampling})

    def _ending(self, episode: Trajectory, steps: Sequence[TeacherStep]) -> tuple[StopReason, str]:
        if episode.verdict is Verdict.UNSCORED:
            return StopReason.OUTAGE, episode.stop_detail
        if episode.stop_reason is not StopReason.ANSWERED or not self.folds:
            return episode.stop_reason, episode.stop_detail
        if len(steps) > MAX_STEPS - self.program.spec.limits.calls:
            return StopReason.STEP_LIMIT, "Its agents took more steps than one teacher run holds."
        self._warn_of_missed_tools(steps)
        folded = RunBuilder(steps=list(steps)).outcome()
        return folded["stop_reason"], folded["stop_detail"]

    def _warn_of_missed_tools(self, steps: Sequence[TeacherStep]) -> None:
        """At once, since the filter report comes only when the teacher has been paid for every task."""
        called = {made.tool for step in steps for made in step.exchanges if not made.error}
        for tool in sorted(called - {*self.habits.tools.offered} - self._missed_tools):
            self._missed_tools.add(tool)
            logger.warning("spec.agent.tools.offered lacks %r, so teacher runs that call it will be dropped.", tool)


def _without_calls(episode: Trajectory) -> tuple[StopReason, str]:
    if episode.verdict is Verdict.UNSCORED:
        return StopReason.OUTAGE, episode.stop_detail
    is_answered = episode.stop_reason is StopReason.ANSWERED
    return (StopReason.NO_ANSWER, NO_CALL) if is_answered else (episode.stop_reason, episode.stop_detail)


def _difference(whole: Usage, part: Usage) -> Usage:
    return Usage(**{name: value - getattr(part, name) for name, value in whole})
