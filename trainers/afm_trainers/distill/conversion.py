"""Turns a teacher run into one trajectory, by replaying its rendered turns through the agent loop.

So the student is shown results and warnings exactly as it will meet them, and the format check is the loop's.
"""

import json
from collections import deque

from afm.agent.dialects.base import ToolResult
from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.toolbox import REQUIRED_ARGUMENTS
from afm.core.habits import Habits
from afm.core.teacher_run import TeacherRun, ToolExchange
from afm.core.trajectory import Author, Segment, Source, StopReason, ToolCall, Trajectory
from afm.ports.model import FinishReason, GenerateResponse
from afm.ports.policy import TurnRequest
from afm_trainers.distill.rendering import RenderedRun, escaper_of, render


class Unconvertible(Exception):
    """Its arguments are a reason and a detail."""


async def convert(run: TeacherRun, habits: Habits) -> tuple[Trajectory, int]:
    """A trajectory that passes the dialect's format check, and how many stock sentences that took."""
    rendered = render(run, habits)
    replay = _Replay(run.origin, habits, rendered)
    trajectory = await run_episode(run.question, replay, replay, EpisodeOptions())
    if trajectory.stop_reason is not StopReason.ANSWERED:
        raise Unconvertible(trajectory.stop_reason.value, trajectory.stop_detail)
    if not trajectory.well_formed:
        raise Unconvertible("ill_formed", f"It breaks a rule of the {habits.dialect} dialect, such as a length.")
    if trajectory.answer != run.answer.strip():
        raise Unconvertible("holds_tags", "Its answer holds a tag of the dialect.")
    carried = {"task_id": run.task_id, "verdict": run.verdict, "score": run.score, "seconds": run.seconds}
    return trajectory.model_copy(update=carried), rendered.stock_sentences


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
        return ToolResult(made.result or (made.error and f"Error: {made.error}"), sources, made.hits)


def _call_key(tool: str, arguments_json: str) -> tuple[str, object]:
    """What decides a call's result."""
    arguments = json.loads(arguments_json or "{}")
    if tool not in REQUIRED_ARGUMENTS:
        return tool, arguments
    return tool, [str(arguments.get(name, "")).strip() for name in (REQUIRED_ARGUMENTS[tool], "stdin")]
