"""Turns a teacher run into one trajectory.

In a tag dialect, its rendered turns are replayed through the agent loop. So the student is shown results and warnings
exactly as it will meet them, and the format check is the loop's.
"""

import json
from collections import deque

from pydantic import ValidationError

from afm.agent.dialects.base import ToolResult
from afm.agent.environment import EpisodeEnvironment
from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.toolbox import REQUIRED_ARGUMENTS
from afm.agent.transcript import mode_of
from afm.core.habits import NATIVE, Habits
from afm.core.messages import SUMMARISE, SUMMARISED, Conversation, Role, question_in
from afm.core.records import describe_problems
from afm.core.teacher_run import StepKind, TeacherRun, ToolExchange
from afm.core.trajectory import Author, Branch, Mode, Segment, Source, StopReason, ToolCall, Trajectory
from afm.ports.model import FinishReason, GenerateResponse
from afm.ports.policy import TurnRequest
from afm_trainers.distill.conversations import messages_of, tools_of
from afm_trainers.distill.rendering import RenderedRun, environment_tools, escaper_of, render


class Unconvertible(Exception):
    """Its arguments are a reason and a detail."""


async def convert(run: TeacherRun, habits: Habits) -> tuple[Trajectory, int]:
    """A trajectory that the student can be trained on, and how many stock sentences that took."""
    trajectory, stock_sentences = (
        (_in_native(run, habits), 0) if habits.dialect == NATIVE else await _in_tags(run, habits)
    )
    carried = {"task_id": run.task_id, "verdict": run.verdict, "score": run.score, "seconds": run.seconds}
    return trajectory.model_copy(update=carried), stock_sentences


def rows_of(trajectory: Trajectory, run: TeacherRun) -> list[Trajectory]:
    """The data set's rows for a converted run: one for each conversation of a program's agents, or else just one."""
    carried = trajectory.model_dump(include={"task_id", "verdict", "score", "seconds"})
    others = (_native_trajectory(run, *_kept_conversation(branch)) for branch in run.conversations[:-1])
    rows = [row.model_copy(update=carried | {"id": f"{run.id}-{number}"}) for number, row in enumerate(others, 1)]
    return [*rows, trajectory.model_copy(update={"id": run.id})]


def _in_native(run: TeacherRun, habits: Habits) -> Trajectory:
    if run.conversations:
        return _native_trajectory(run, *_kept_conversation(run.conversations[-1]))
    return _native_trajectory(run, *_conversation_of(run, habits))


def _kept_conversation(branch: Branch) -> tuple[Conversation, int]:
    return Conversation.model_construct(messages=branch.messages, tools=branch.tools), branch.given_messages


def _native_trajectory(run: TeacherRun, conversation: Conversation, given: int) -> Trajectory:
    """It has no segments: SFT makes them with the student's chat template."""
    replies = [message for message in conversation.messages[given:] if message.role is Role.ASSISTANT]
    calls = tuple(call for reply in replies for call in reply.tool_calls)
    return Trajectory(
        question=conversation.question,
        model=run.origin[-512:],
        dialect=NATIVE,
        mode=mode_of(replies),
        tool_calls=calls,
        answer=run.answer,
        stop_reason=StopReason.ANSWERED,
        well_formed=True,
        messages=conversation.messages,
        given_messages=given,
        tools=conversation.tools,
    )


async def _in_tags(run: TeacherRun, habits: Habits) -> tuple[Trajectory, int]:
    """The reply to each of the user's turns is an episode of its own, and so a branch. A summary starts another."""
    summarises = any((made.tool, made.result) == (SUMMARISE, SUMMARISED) for made in run.exchanges)
    if summarises and not habits.tools.can_summarise:
        raise Unconvertible("tool_not_offered", f"{SUMMARISE}: The student is not offered it.")
    turns = run.steps_by_turn()
    if len(turns) > 1 and not turns[-1][1]:  # Such as a "Thanks" that got no reply.
        turns.pop()
    episodes, stock_sentences = [], 0
    for number, (turn, steps) in enumerate(turns, 1):
        if len(turns) > 1 and not any(step.act is StepKind.ANSWER for step in steps):
            raise Unconvertible(
                "no_answer", f"The {habits.dialect} dialect needs an answer in the user's turn {number}."
            )
        question = run.question if number == 1 else question_in(turn.asked)
        episode, stock = await _replayed(run.model_copy(update={"question": question, "steps": steps}), habits)
        episodes.append(episode)
        stock_sentences += stock
    if len(run.turns) <= 1 and len(turns[0][0].asked) == 1 and not tools_of(run, habits):
        return episodes[0], stock_sentences
    conversation, given = _conversation_of(run, habits)
    whole = {
        "mode": max((episode.mode or run.mode for episode in episodes), key=list(Mode).index),
        "tool_calls": tuple(call for episode in episodes for call in episode.tool_calls),
        "messages": conversation.messages,
        "given_messages": given,
        "tools": conversation.tools,
        "earlier_branches": tuple(branch for episode in episodes for branch in episode.branches)[:-1],
    }
    return episodes[-1].model_copy(update=whole), stock_sentences


def _conversation_of(run: TeacherRun, habits: Habits) -> tuple[Conversation, int]:
    try:
        messages, given = messages_of(run, habits)
        return Conversation(messages=tuple(messages), tools=tuple(tools_of(run, habits))), given
    except ValidationError as error:
        raise Unconvertible("bad_conversation", describe_problems(error)) from None


async def _replayed(run: TeacherRun, habits: Habits) -> tuple[Trajectory, int]:
    rendered = render(run, habits)
    replay = _Replay(run.origin, habits, rendered)
    environment = EpisodeEnvironment(replay)
    environment.tool_names = environment_tools(run)
    trajectory = await run_episode(run.question, replay, environment, EpisodeOptions())
    if trajectory.stop_reason is not StopReason.ANSWERED:
        raise Unconvertible(trajectory.stop_reason.value, trajectory.stop_detail)
    if not trajectory.well_formed:
        raise Unconvertible("ill_formed", f"It breaks a rule of the {habits.dialect} dialect, such as a length.")
    if trajectory.answer != run.answer.strip():
        raise Unconvertible("holds_tags", "Its answer holds a tag of the dialect.")
    return trajectory, rendered.stock_sentences


class _Replay:
    """The loop's policy and its tools at once. It has no tokenizer, so its segments are text alone."""

    tokenizer_fingerprint = ""

    def __init__(self, name: str, habits: Habits, rendered: RenderedRun) -> None:
        self.name = name[-512:]
        self.habits = habits
        self._escape = escaper_of(habits.dialect)
        self._turns = iter(rendered.turns)
        self._unchecked: deque[ToolExchange] = deque()
        self._unanswered: deque[ToolExchange] = deque()

    def escape(self, text: str) -> str:
        return self._escape(text)

    def segment(self, author: Author, text: str) -> Segment:
        return Segment(author=author, text=text)

    async def write_turn(self, request: TurnRequest) -> GenerateResponse:
        turn = next(self._turns)
        self._unchecked, self._unanswered = deque(turn.exchanges), deque(turn.exchanges)
        return GenerateResponse(text=turn.text, finish_reason=FinishReason.END_OF_TEXT)

    def check(self, call: ToolCall) -> ToolCall:
        """A recorded result may only follow the very call that gave it."""
        made = self._unchecked.popleft() if self._unchecked else None
        if made and call.error and not made.error:
            raise Unconvertible("call_refused", f"The dialect would not run a call of {made.tool}. {call.error}")
        if made is None or _call_key(made.tool, made.arguments_json) != _call_key(call.name, call.arguments_json):
            raise Unconvertible("call_changed", "A call cannot be written in the dialect as it was made.")
        return call

    async def result_of(self, checked_call: ToolCall) -> ToolResult:
        made = self._unanswered.popleft()
        sources = tuple(Source(url=hit.url, title=hit.title) for hit in made.hits)
        return ToolResult(made.shown, sources, made.hits)


def _call_key(tool: str, arguments_json: str) -> tuple[str, object]:
    """What decides a call's result."""
    arguments = json.loads(arguments_json or "{}")
    if tool not in REQUIRED_ARGUMENTS:
        return tool, arguments
    return tool, [str(arguments.get(name, "")).strip() for name in (REQUIRED_ARGUMENTS[tool], "stdin")]
