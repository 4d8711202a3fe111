"""Folds the calls of a system of agents into one agent's steps, as Chain-of-Agents does (arXiv 2508.13167).

The agents' outputs follow one another in the order in which they were written. Work that one agent handed to another
stands in place of the call that handed it over, and only the calls of real tools remain as calls.
"""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

from afm.agent.recording.recorder import RecordedCall
from afm.core.messages import Message, Role, ToolCall, is_json_object
from afm.core.teacher_run import StepKind, TeacherStep, ToolExchange
from afm.readers.runs.builder import NO_RESULT
from afm.readers.runs.calls import FINAL_ANSWER, as_built_in

_OBSERVATION = "Observation:"


def folded_steps(calls: Sequence[RecordedCall], answer: str, offered: Collection[str]) -> list[TeacherStep]:
    """A tool that the student is `offered` is a real one, even if it calls the model itself."""
    folding = _Folding(calls, offered)
    for index in range(len(calls)):
        folding.add(index)
    return folding.finish(answer)


def agent_names(calls: Sequence[RecordedCall]) -> list[str]:
    """For each call. An agent is known by its instructions and its tools, and numbered as it first speaks."""
    numbers: dict[object, int] = {}
    return [f"agent {numbers.setdefault(_agent_of(call), len(numbers) + 1)}" for call in calls]


def _agent_of(call: RecordedCall) -> tuple[str, frozenset[str]]:
    first = call.conversation.messages[0]
    return first.content * (first.role is Role.SYSTEM), frozenset(tool.name for tool in call.conversation.tools)


def _unanswered(call: RecordedCall) -> Iterator[Message]:
    """What a request has after the assistant's last message."""
    return takewhile(lambda message: message.role is not Role.ASSISTANT, reversed(call.conversation.messages))


def _texts_in(call: ToolCall) -> list[str]:
    arguments = json.loads(call.arguments_json) if is_json_object(call.arguments_json) else {}
    return [text.strip() for text in arguments.values() if isinstance(text, str) and text.strip()]


class _Folding:
    def __init__(self, calls: Sequence[RecordedCall], offered: Collection[str]) -> None:
        self._calls, self._offered = calls, offered
        self._agents = agent_names(calls)
        self._steps: list[TeacherStep] = []
        self._inside_tools: set[int] = set()
        self._has_called = False
        self._bearers: defaultdict[str, list[int]] = defaultdict(list)
        """By a tool call's id, the requests that bring its result. Two agents may give their calls the same id."""
        for index, call in enumerate(calls):
            for message in _unanswered(call):
                self._bearers[message.tool_call_id].append(index)

    def add(self, index: int) -> None:
        if index in self._inside_tools:
            return
        reply = self._calls[index].reply
        self._say(index, StepKind.THINK, reply.reasoning)
        self._say(index, StepKind.THINK if reply.tool_calls else self._kind_of_report(), reply.content)
        exchanges = []
        for call in reply.tool_calls:
            end, result = self._result_of(call, index)
            if call.name == FINAL_ANSWER and call.name not in self._offered:
                self._say(index, self._kind_of_report(), "\n".join(_texts_in(call)))
            elif call.name not in self._offered and self._hands_over(call, index, end):
                self._say(index, StepKind.THINK if self._has_called else StepKind.PLAN, "\n".join(_texts_in(call)))
            else:
                exchanges.append(self._exchange(call, result))
                asked = self._given_arguments(call, index, end)  # Such as the summariser of a page.
                self._inside_tools.update(one for one in asked if not self._calls[one].conversation.tools)
        if exchanges:
            self._steps.append(TeacherStep(act=StepKind.CALL, agent=self._agents[index], exchanges=tuple(exchanges)))
            self._has_called = True
        elif not reply.tool_calls and self._observation_after(index):
            unread = ToolExchange(tool="", error=NO_RESULT)  # It called a tool in words of its own.
            self._steps.append(TeacherStep(act=StepKind.CALL, agent=self._agents[index], exchanges=(unread,)))

    def finish(self, answer: str) -> list[TeacherStep]:
        """A program that gives only a reward has its agents' last words for an answer."""
        answer = answer or (self._steps[-1].text if self._steps else "")
        while self._steps and answer and self._steps[-1].text == answer:
            self._steps.pop()
        agent = self._agents[-1] if self._agents else ""
        return [*self._steps, *[TeacherStep(act=StepKind.ANSWER, agent=agent, text=answer)] * bool(answer)]

    def _kind_of_report(self) -> StepKind:
        return StepKind.REFLECT if self._has_called else StepKind.THINK if self._steps else StepKind.PLAN

    def _say(self, index: int, act: StepKind, text: str) -> None:
        if text.strip():
            self._steps.append(TeacherStep(act=act, agent=self._agents[index], text=text.strip()))

    def _result_of(self, call: ToolCall, index: int) -> tuple[int, str | None]:
        """With the index of the request that brings it."""
        bearers = self._bearers[call.id]
        if (place := bisect_right(bearers, index)) < len(bearers):
            found = (one for one in _unanswered(self._calls[bearers[place]]) if one.tool_call_id == call.id)
            return bearers[place], next(found).content
        is_alone = len(self._calls[index].reply.tool_calls) == 1
        return (is_alone and self._observation_after(index)) or (len(self._calls), None)

    def _observation_after(self, index: int) -> tuple[int, str] | None:
        """Some frameworks, such as smolagents, give a result in the user's name."""
        later = range(index + 1, len(self._calls))
        if (following := next((one for one in later if self._agents[one] == self._agents[index]), None)) is None:
            return None
        messages = self._calls[following].conversation.messages
        goes_on = messages[-1].role is Role.USER and len(messages) > len(self._calls[index].conversation.messages)
        before, found, result = messages[-1].content.partition(_OBSERVATION)
        return (following, result.strip()) if goes_on and found and before.count("\n") <= 1 else None

    def _hands_over(self, call: ToolCall, index: int, end: int) -> bool:
        """Whether another agent was asked what the call says, or took the conversation over."""
        if self._given_arguments(call, index, end):
            return True
        is_taken_over = end < len(self._calls) and _agent_of(self._calls[end])[0] != _agent_of(self._calls[index])[0]
        return is_taken_over and call.name not in _agent_of(self._calls[end])[1]

    def _given_arguments(self, call: ToolCall, index: int, end: int) -> list[int]:
        """The calls that other agents made while the tool ran, having been asked its longest argument."""
        if not (wording := max(_texts_in(call), key=len, default="")):
            return []
        spellings = (wording, json.dumps(wording, ensure_ascii=False)[1:-1], json.dumps(wording)[1:-1])
        return [
            inner
            for inner in range(index + 1, end)
            if self._agents[inner] != self._agents[index] and self._was_asked(inner, spellings)
        ]

    def _was_asked(self, index: int, spellings: Sequence[str]) -> bool:
        asked = takewhile(lambda one: one.role is not Role.ASSISTANT, self._calls[index].conversation.messages)
        return any(spelling in message.content for message in asked for spelling in spellings)

    def _exchange(self, call: ToolCall, result: str | None) -> ToolExchange:
        name, arguments = call.name, call.arguments_json if is_json_object(call.arguments_json) else "{}"
        if name not in self._offered and (ours := as_built_in(name, arguments)) and ours[0] in self._offered:
            name, arguments = ours[0], json.dumps(ours[1], ensure_ascii=False)
        error = NO_RESULT if result is None else call.error
        return ToolExchange(tool=name, arguments_json=arguments, result=result or "", error=error)
