"""The agent service's responses and events, as a chat completion and as its chunks."""

from collections.abc import Iterator, Sequence
from itertools import count

from afm.core.cost import Usage
from afm.core.messages import ToolCall
from afm.core.openai_format import write_call
from afm.core.trajectory import StopReason
from afm.ports.agent import AskResponse, AskStreamResponse
from afm_services.gateway.formats.replies import (
    Delta,
    DeltaStream,
    Json,
    Reply,
    ReplyOptions,
    afm_object,
    is_filtered,
    logprobs_of,
    reply_in,
)


def completion(results: Sequence[AskResponse], options: ReplyOptions) -> Json:
    choices = [
        {"index": index, "message": _message(reply_in(result, options)), **_ending(result, options, len(results))}
        for index, result in enumerate(results)
    ]
    return {"object": "chat.completion", "choices": choices, "usage": usage(results), **outcome(results, options)}


class ChoiceStream:
    """Turns the events of one episode into the pieces of its choice."""

    def __init__(self, index: int, choice_count: int, options: ReplyOptions) -> None:
        self._index, self._choice_count, self._options = index, choice_count, options
        self._stream, self._calls = DeltaStream(options), count()

    def opening(self) -> Json:
        return self._piece({"role": "assistant", "content": ""})

    def pieces(self, event: AskStreamResponse) -> Iterator[Json]:
        yield from (self._piece(self._spelled(delta)) for delta in self._stream.deltas(event))
        if event.result:
            yield self._piece({}) | _ending(event.result, self._options, self._choice_count)

    def _piece(self, delta: Json) -> Json:
        return {"index": self._index, "delta": delta, "finish_reason": None}

    def _spelled(self, delta: Delta) -> Json:
        if isinstance(delta, ToolCall):
            return {"tool_calls": [{"index": next(self._calls), **write_call(delta)}]}
        field = "reasoning_content" if delta.part == "reasoning" else delta.part
        return {field: "\n\n" * delta.after_turn + delta.text}


def usage(results: Sequence[AskResponse]) -> Json:
    total = _total(results)
    read, written = total.input_tokens, total.output_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def outcome(results: Sequence[AskResponse], options: ReplyOptions) -> Json:
    """That of the first choice, with the usage of all."""
    return {"model": results[0].model, "afm": afm_object(results[0], options) | {"usage": _total(results).model_dump()}}


def _total(results: Sequence[AskResponse]) -> Usage:
    return sum((result.usage for result in results), Usage())


def _message(reply: Reply) -> Json:
    calls = {"content": reply.content or None, "tool_calls": list(map(write_call, reply.calls))} if reply.calls else {}
    said = {"content": reply.content, "refusal": reply.refusal or None, "reasoning_content": reply.reasoning}
    return {"role": "assistant", **said, **calls}


def _ending(result: AskResponse, options: ReplyOptions, choice_count: int) -> Json:
    return {
        "finish_reason": _finish_reason(result),
        "logprobs": {"content": logprobs_of(result), "refusal": None} if options.logprobs else None,
        **({"afm": afm_object(result, options) | {"id": result.id, "model": result.model}} if choice_count > 1 else {}),
    }


def _finish_reason(result: AskResponse) -> str:
    """Typed clients take only OpenAI's values, and of those only `length` says that a reply is unfinished."""
    if result.stop_reason is StopReason.ANSWERED:
        return "tool_calls" if result.trajectory.pending_calls else "stop"
    return "content_filter" if is_filtered(result) else "length"
