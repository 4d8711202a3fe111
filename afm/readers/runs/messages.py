"""Reads a log of OpenAI-style chat messages: one question, and the work on it."""

from collections import defaultdict, deque
from itertools import takewhile
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from afm.core.errors import InvalidInput
from afm.core.records import validated
from afm.core.teacher_run import MAX_STEPS, StepKind
from afm.core.trajectory import StopReason
from afm.readers.row import Row, normalised_key, parse_if_json
from afm.readers.runs.builder import LoggedText, LogRecord, RunBuilder, TokenCounts, text_of
from afm.readers.runs.calls import LoggedCall, split_results
from afm.readers.runs.tagged import (
    Block,
    blocks_in,
    ends_in_a_call,
    has_calls,
    is_tagged,
    question_in,
    read_blocks,
    results_in,
)

KEYS = ("messages", "conversations", "conversation", "request.messages", "request.body.messages", "body.messages")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("toolresponse", "toolresult", "functionresponse"), "tool"),
}
_CALLING_ROLES = ("functioncall", "toolcall", "toolcalls")
_CUT_SHORT = {"length": StopReason.TOKEN_LIMIT, "content_filter": StopReason.REFUSED}


def _role_of(name: Any) -> str:
    if not (role := _ROLES.get(normalised_key(str(name)))):
        raise ValueError("Must be system, user, assistant or tool")
    return role


class _LoggedMessage(LogRecord):
    role: Annotated[str, BeforeValidator(_role_of)] = Field(validation_alias=AliasChoices("role", "from"))
    content: Any = Field(None, validation_alias=AliasChoices("content", "value"))
    name: LoggedText = ""
    reasoning_content: LoggedText = ""
    reasoning: LoggedText = ""
    refusal: LoggedText = ""
    tool_calls: Annotated[list[LoggedCall] | None, BeforeValidator(parse_if_json)] = None
    function_call: LoggedCall | None = None
    tool_call_id: LoggedText = ""
    finish_reason: LoggedText = ""
    model: LoggedText = ""
    usage: TokenCounts | None = None

    @model_validator(mode="before")
    @classmethod
    def _out_of_a_completion(cls, item: Any) -> Any:
        match item:
            case {"choices": [{"message": dict() as message} as choice, *_]}:
                about = {"model": item.get("model"), "usage": item.get("usage")}
                return {**message, **about, "role": "assistant", "finish_reason": choice.get("finish_reason")}
        return item

    @property
    def calls(self) -> list[LoggedCall]:
        return self.tool_calls or ([self.function_call] if self.function_call else [])

    @property
    def thoughts(self) -> list[str]:
        return [self.reasoning_content or self.reasoning, *self.parts("thinking")]

    @property
    def stopped(self) -> tuple[StopReason, str] | None:
        if refusal := self.refusal or "".join(self.parts("refusal")):
            return StopReason.REFUSED, refusal
        reason = _CUT_SHORT.get(self.finish_reason)
        return (reason, f"The reply ended with {self.finish_reason}.") if reason else None

    def parts(self, kind: str) -> list[str]:
        parts = self.content if isinstance(self.content, list) else [{"type": "text", "text": self.content}]
        return [text_of(part.get(kind)) for part in parts if isinstance(part, dict) and part.get("type") == kind]

    @property
    def text(self) -> str:
        if self.role == "tool":
            return text_of(self.content)
        if isinstance(self.content, list) and len(self.content) > sum(
            len(self.parts(kind)) for kind in ("text", "refusal", "thinking")
        ):
            raise InvalidInput(f"a message of the {self.role} has a part that is not text, such as an image")
        return "\n".join(self.parts("text"))


class _Log(LogRecord):
    messages: list[_LoggedMessage] = Field(max_length=MAX_STEPS)
    model: LoggedText = ""
    usage: TokenCounts | None = None


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or {"from", "value"} <= item.keys()) and "messages" not in item


def read_messages(row: Row) -> RunBuilder:
    items = parse_if_json(row.required(*KEYS))
    reply = parse_if_json(row.first_of("response.body", "response", "completion")) or row.values
    if isinstance(items, list) and isinstance(reply, dict) and reply.get("choices"):
        items = [*items, reply]
    if isinstance(items, list) and len(items) <= MAX_STEPS:
        items = _with_calls_as_fields(items)
    log = validated(
        _Log, {"messages": items, "model": row.first_of("model"), "usage": parse_if_json(row.first_of("usage"))}
    )
    messages = [message for message in log.messages if message.role != "system"]
    asked = [message.text for message in takewhile(lambda message: message.role == "user", messages)]
    work = messages[len(asked) :]
    if len(work) > 1 and _is_logged_twice(*work[-2:]):
        del work[-2]
    builder = _read_dialect(work) if _is_in_a_dialect(work) else _read_turns(work)
    builder.question = question_in("\n\n".join(asked))
    builder.attribute_steps(0, None if builder.has_tokens else log.usage, log.model)
    return builder


def _with_calls_as_fields(items: list[Any]) -> list[Any]:
    """In ShareGPT's layout a call is a message with a role of its own, and those in a row are made side by side."""
    messages: list[Any] = []
    calls: list[Any] = []
    for index, item in enumerate(items):
        role, content = _role_and_content(item)
        if role in _CALLING_ROLES:
            thought, made = _calls_in(content)
            if not calls:
                messages.append({"role": "assistant", "content": thought, "tool_calls": calls})
            calls += made
            continue
        following = _role_and_content(items[index + 1])[0] if index + 1 < len(items) else ""
        is_result = bool(calls) and _ROLES.get(role) == "tool"
        if is_result and isinstance(content, str) and content.lstrip().startswith("<tool_response>"):
            messages += [{"role": "tool", "content": body} for _, body in results_in(content, is_from_a_tool=True)]
            if _ROLES.get(following) == "tool":
                continue
        elif is_result and len(calls) > 1 and _ROLES.get(following) != "tool" and messages[-1].get("role") != "tool":
            # One result for all.
            parts = list(map(text_of, listed)) if isinstance(listed := parse_if_json(content), list) else []
            messages += [
                {"role": "tool", "content": part} for part in split_results(text_of(content), parts, len(calls))
            ]
        else:
            messages.append(item)
        calls = []
    return messages


def _role_and_content(item: Any) -> tuple[str, Any]:
    if not isinstance(item, dict):
        return "", None
    return normalised_key(str(item.get("role") or item.get("from"))), item.get("content", item.get("value"))


def _calls_in(content: Any) -> tuple[str, list[Any]]:
    """One call or a list of them, and the thought that may stand before."""
    thought = ""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        thought, closing, content = content.partition("</think>")
        thought += closing
    if isinstance(content, str) and content.lstrip().startswith("<tool_call>"):
        calls = [parse_if_json(body) for name, body in blocks_in(content) if name == "tool_call"]
    else:
        calls = found if isinstance(found := parse_if_json(content), list) else [found]
    if not (calls and all(isinstance(call, dict) for call in calls)):
        raise InvalidInput("a call's message is not a JSON object with a name and arguments, or a list of those")
    return thought, calls


def _is_logged_twice(earlier: _LoggedMessage, last: _LoggedMessage) -> bool:
    """The reply may have been added to the messages as well."""
    return earlier.role == last.role == "assistant" and (earlier.text, earlier.calls) == (last.text, last.calls)


def _is_in_a_dialect(work: list[_LoggedMessage]) -> bool:
    if any(message.calls for message in work):
        return False
    return any(
        is_tagged(message.text) or has_calls(message.text) or (message is not work[-1] and ends_in_a_call(message.text))
        for message in work
        if message.role == "assistant"
    )


def _read_dialect(work: list[_LoggedMessage]) -> RunBuilder:
    """A conversation in which the calls are tagged text. No tag reaches from one message into the next."""
    tags_its_answer = any(is_tagged(message.text) for message in work if message.role == "assistant")
    blocks: list[Block] = []
    for message in work:
        if message.role == "assistant":
            blocks += [("think", thought) for thought in message.thoughts if thought.strip()]
            text = message.text
            # A chat template may have opened the thought.
            opening = "<think>" if "</think>" in text and "<think>" not in text else ""
            blocks += blocks_in(opening + text, rest="answer" if message is work[-1] and not tags_its_answer else "")
        elif results := results_in(message.text, is_from_a_tool=message.role == "tool"):
            blocks += results
        else:
            raise _second_question()
    builder = RunBuilder()
    read_blocks(blocks, builder)
    for message in work:
        builder.attribute_steps(len(builder.steps), message.usage)
        builder.stopped = message.stopped or builder.stopped
    builder.attribute_steps(0, None, work[-1].model)
    return builder


def _read_turns(work: list[_LoggedMessage]) -> RunBuilder:
    if any(message.role == "user" for message in work):
        raise _second_question()
    builder, results = RunBuilder(), _results_by_call(work)
    for index, message in enumerate(work):
        if message.role != "assistant":
            continue
        since = len(builder.steps)
        thought, closed, said = message.text.rpartition("</think>")
        if not closed and said.lstrip().startswith("<think>"):
            thought, said = said, ""
        thoughts = [*message.thoughts, thought.lstrip().removeprefix("<think>")]
        answer = message.calls[0].final_answer if len(message.calls) == 1 else None
        is_last = not message.calls and index == len(work) - 1
        blocks: list[Block] = []
        if not message.stopped and (is_tagged(said) or has_calls(said)):
            blocks, said = list(blocks_in(said, rest="answer")) if is_last else _beside_calls(said), ""
        elif is_last:
            answer, said = said, ""
        builder.add_text(StepKind.THINK, "\n\n".join(filter(None, map(str.strip, [*thoughts, said]))))
        read_blocks(blocks, builder)
        if message.stopped:
            builder.stopped = message.stopped
            builder.add_text(StepKind.MISFIRE, answer or "")
        elif answer is not None:
            builder.add_text(StepKind.ANSWER, answer)
        elif message.calls:
            builder.call([call.exchange(results.get((index, number))) for number, call in enumerate(message.calls)])
        builder.attribute_steps(since, message.usage, message.model, message.name)
        if answer or builder.stopped:
            break
    return builder


def _beside_calls(text: str) -> list[Block]:
    """Some servers leave a call in the text that they took it from, and an answer is none while the work goes on."""
    return [("" if name == "answer" else name, body) for name, body in blocks_in(text) if name != "tool_call"]


def _results_by_call(work: list[_LoggedMessage]) -> dict[tuple[int, int], str]:
    """By the call's message and its place there. Some servers use the same ids in every turn, and some use none."""
    results: dict[tuple[int, int], str] = {}
    waiting: dict[tuple[str, str], deque[tuple[int, int]]] = defaultdict(deque)
    for index, message in enumerate(work):
        for number, call in reversed(list(enumerate(message.calls))):
            for key in (("id", call.id), ("name", call.name), ("name", "")):
                waiting[key].appendleft((index, number))
        if message.role == "tool":
            places = waiting[("id", message.tool_call_id) if message.tool_call_id else ("name", message.name)]
            while places and places[0] in results:
                places.popleft()
            if not places:
                raise InvalidInput(f"a tool's result answers no call: {(message.tool_call_id or message.name)[:60]!r}")
            results[places[0]] = message.text
    return results


def _second_question() -> InvalidInput:
    return InvalidInput("the user speaks again after the work has begun; a run has one question")
