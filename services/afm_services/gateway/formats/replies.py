"""What a caller is told of an episode, whole or as it is written, before a format spells it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from afm.client.chat.errors import content_filter_refusal
from afm.core.habits import NATIVE
from afm.core.messages import Role, ToolCall
from afm.core.records import CHAT
from afm.core.trajectory import Author, Segment, StopReason
from afm.ports.agent import AskResponse, AskStreamResponse, TextPart, TokenLogprob
from afm_services.gateway.endpoints import ContextLengthExceeded

Json = dict[str, Any]
Part = Literal["reasoning", "content", "refusal"]

LIMITS = (StopReason.TOKEN_LIMIT, StopReason.STEP_LIMIT, StopReason.TIME_LIMIT, StopReason.COST_LIMIT)


@dataclass(frozen=True)
class ReplyOptions:
    logprobs: bool = False
    parallel_calls: bool = True
    """Otherwise only the first call of a turn is handed back."""
    tool_results: bool = True
    """Whether the reasoning has those of the tools that the platform ran."""
    ignored: Sequence[str] = ()
    """The request's fields that would change the reply, and were taken without being honoured."""
    prefill: str = ""
    """The start of the reply that the caller wrote, and is not given back."""


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: tuple[ToolCall, ...] = ()
    refusal: str = ""
    """Why there is no answer, unless a limit was reached."""


class Text(NamedTuple):
    part: Part
    text: str
    after_turn: bool = False
    """Whether a turn has ended since the last text of this part."""


Delta = Text | ToolCall


def reply_in(result: AskResponse, options: ReplyOptions) -> Reply:
    _require_prompt_fitted(result)
    trajectory = result.trajectory
    # Once the platform has run a tool, the last message is not the one that was prefilled.
    begun = options.prefill if len(trajectory.messages) == trajectory.given_messages + 1 else ""
    reasoning, calls = _reasoning(result, options), trajectory.pending_calls
    content = result.message.content.removeprefix(begun)
    if calls:
        return Reply(reasoning, content, calls if options.parallel_calls else calls[:1])
    if result.stop_reason is StopReason.ANSWERED:
        return Reply(reasoning, result.answer.removeprefix(begun))
    if result.stop_reason in LIMITS:
        return Reply(reasoning, content)
    return Reply(reasoning, "", refusal=trajectory.stop_detail)


def deltas_of(reply: Reply) -> list[Delta]:
    deltas: list[Delta] = [Text("reasoning", reply.reasoning), Text("content", reply.content), *reply.calls]
    return [one for one in (*deltas, Text("refusal", reply.refusal)) if not isinstance(one, Text) or one.text]


class DeltaStream:
    """Turns the events of one episode into what its reply gains."""

    def __init__(self, options: ReplyOptions) -> None:
        self._options = options
        self._content: list[str] = []
        """What has been sent of the present turn's."""
        self._has_turn_ended: dict[Part, bool] = {}
        """For each part that has had text."""
        self._segments: list[Segment] = []
        """Forced text and tools' results. They wait for a sign that the dialect is one that shows them."""

    def deltas(self, event: AskStreamResponse) -> Iterator[Delta]:
        """Nothing comes before the model has written something, so an earlier failure can still be a status."""
        if event.result:
            yield from self._last_deltas(event.result)
        elif event.segment and event.segment.author is not Author.MODEL:
            self._segments.append(event.segment)
        elif event.tool_call:
            self._content = []
            self._has_turn_ended = dict.fromkeys(self._has_turn_ended, True)
        elif event.text and event.part is TextPart.REASONING:
            yield self._text("reasoning", event.text)
        elif event.text and event.part is None:
            yield Text("reasoning", self._take_segments() + event.text)
        elif event.text:
            self._content.append(event.text)
            yield self._text("content", event.text)

    def _last_deltas(self, result: AskResponse) -> Iterator[Delta]:
        reply, sent = reply_in(result, self._options), "".join(self._content).lstrip()
        if result.trajectory.dialect != NATIVE and (text := self._take_segments()):
            yield Text("reasoning", text)
        content = reply.content.lstrip() if sent else reply.content
        if content.startswith(sent) and (rest := content.removeprefix(sent)):
            yield self._text("content", rest)
        yield from deltas_of(reply._replace(reasoning="", content=""))

    def _text(self, part: Part, text: str) -> Text:
        after_turn, self._has_turn_ended[part] = self._has_turn_ended.get(part, False), False
        return Text(part, text, after_turn)

    def _take_segments(self) -> str:
        segments, self._segments = self._segments, []
        return _shown(segments, self._options)


def afm_object(result: AskResponse, options: ReplyOptions) -> Json:
    """What the providers' replies have no place for."""
    own = result.model_dump(mode="json", include={"mode", "stop_reason", "sources", "candidates", "usage"})
    ignored = {"ignored": options.ignored} if options.ignored else {}
    return {**own, "stop_detail": result.trajectory.stop_detail, "stored": bool(result.id), **ignored}


def logprobs_of(result: AskResponse) -> list[Json]:
    """As both of OpenAI's formats spell them."""
    return [_logprob(one) | {"top_logprobs": list(map(_logprob, one.likeliest))} for one in result.answer_tokens]


def is_filtered(result: AskResponse) -> bool:
    return result.trajectory.stop_detail == str(content_filter_refusal())


def _require_prompt_fitted(result: AskResponse) -> None:
    trajectory = result.trajectory
    if result.stop_reason is StopReason.TOKEN_LIMIT and not trajectory.all_segments:
        raise ContextLengthExceeded(f"messages: {trajectory.stop_detail}")
    # A provider refuses a question only for its length or by a content filter.
    is_refused = result.stop_reason is StopReason.REFUSED and result.model.startswith(CHAT)
    has_written = any(segment.author is Author.MODEL for segment in trajectory.all_segments)
    if is_refused and not (has_written or is_filtered(result)):
        raise ContextLengthExceeded(f"messages: {trajectory.stop_detail}")


def _reasoning(result: AskResponse, options: ReplyOptions) -> str:
    """Clients send it back, so in the native dialect it is the model's thinking and nothing else."""
    trajectory = result.trajectory
    if trajectory.dialect != NATIVE:
        return _shown(trajectory.all_segments, options)
    own = trajectory.messages[trajectory.given_messages :]
    return "\n\n".join(one.reasoning for one in own if one.role is Role.ASSISTANT and one.reasoning)


def _shown(segments: Iterable[Segment], options: ReplyOptions) -> str:
    hidden = (Author.PROMPT,) if options.tool_results else (Author.PROMPT, Author.TOOL)
    return "".join(segment.text for segment in segments if segment.author not in hidden)


def _logprob(token: TokenLogprob) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
