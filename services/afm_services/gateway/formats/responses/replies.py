"""An episode as a response, and as the events that build it."""

import time
from collections.abc import Iterator
from itertools import count

from afm.core.errors import AfmError, InvalidInput
from afm.core.messages import ToolCall
from afm.core.trajectory import StopReason
from afm.ports.agent import AskResponse
from afm_services.gateway.endpoints import openai_error
from afm_services.gateway.formats.blocks import BlockWriter
from afm_services.gateway.formats.replies import LIMITS, Json, Part, ReplyOptions, afm_object, is_filtered, logprobs_of
from afm_services.gateway.formats.responses.requests import ResponsesBody

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "model",
    "parallel_tool_calls",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
}
_PART_TYPES = {"reasoning": "reasoning_text", "content": "output_text", "refusal": "refusal"}


class ResponseWriter(BlockWriter):
    """Each block is an item of the output, and one with text has a single part."""

    def __init__(self, body: ResponsesBody, response_id: str, options: ReplyOptions) -> None:
        super().__init__(options)
        self._id, self._sequence = response_id, count()
        self._wants_summary = bool(body.reasoning.summary)
        self._head = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "text": body.text.model_dump(by_alias=True, exclude_none=True),
            **body.model_dump(include=_ECHOED),
        }

    def start(self) -> Iterator[Json]:
        for name in ("response.created", "response.in_progress"):
            yield {"type": name, "response": self._head | {"output": []}}

    def open_text(self, part: Part) -> Iterator[Json]:
        yield self._item_event("added", self._item(part, [], "in_progress"))
        yield self._part_event("added", part, self._content_part(part, "", []))

    def add_text(self, part: Part, text: str) -> Iterator[Json]:
        yield self._text_event("delta", part, {"delta": text}, [])

    def close_text(self, part: Part, text: str, result: AskResponse | None) -> Iterator[Json]:
        logprobs = logprobs_of(result) if result else []
        content = self._content_part(part, text, logprobs)
        item = self._item(part, [content], _status(result) if result else "completed")
        yield self._text_event("done", part, {_text_field(part): text}, logprobs)
        yield self._part_event("done", part, content)
        yield self._item_event("done", item)
        self.blocks.append(item)

    def write_call(self, call: ToolCall) -> Iterator[Json]:
        item = {"id": self._item_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        place, arguments = {"item_id": item["id"], "output_index": len(self.blocks)}, call.arguments_json
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield {"type": "response.function_call_arguments.delta", **place, "delta": arguments}
        yield {"type": "response.function_call_arguments.done", **place, "name": call.name, "arguments": arguments}
        item |= {"arguments": arguments, "status": "completed"}
        yield self._item_event("done", item)
        self.blocks.append(item)

    def end(self, result: AskResponse) -> Iterator[Json]:
        yield {"type": f"response.{_status(result)}", "response": self.reply(result)}

    def fail(self, error: AfmError) -> Iterator[Json]:
        """OpenAI's client raises on the nested `error`. Others read the fields beside it, or wait for the response."""
        body = openai_error(error)
        yield {**body["error"], **body, "type": "error"}
        cause = {"code": "invalid_prompt" if isinstance(error, InvalidInput) else "server_error", "message": str(error)}
        failed = self._head | {"status": "failed", "error": cause, "output": self.blocks}
        yield {"type": "response.failed", "response": failed}

    def reply(self, result: AskResponse) -> Json:
        read, written = result.usage.input_tokens, result.usage.output_tokens
        reason = "max_output_tokens" if result.stop_reason in LIMITS else is_filtered(result) and "content_filter"
        return self._head | {
            "model": result.model,
            "status": _status(result),
            "incomplete_details": {"reason": reason} if reason else None,
            "output": self.blocks,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
            "afm": afm_object(result, self.options),
        }

    def spell(self, event: Json) -> str:
        return super().spell(event | {"sequence_number": next(self._sequence)})

    def _is_summary(self, part: Part) -> bool:
        return part == "reasoning" and self._wants_summary

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._id.removeprefix('resp_')}{len(self.blocks):04x}"

    def _item(self, part: Part, content: list[Json], status: str) -> Json:
        if part == "reasoning":
            texts = {"summary": content} if self._wants_summary else {"summary": [], "content": content}
            return {"id": self._item_id("rs"), "type": "reasoning", **texts}
        return {
            "id": self._item_id("msg"),
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def _content_part(self, part: Part, text: str, logprobs: list[Json]) -> Json:
        more = {"annotations": [], "logprobs": logprobs} if part == "content" else {}
        return {
            "type": "summary_text" if self._is_summary(part) else _PART_TYPES[part],
            _text_field(part): text,
            **more,
        }

    def _item_event(self, step: str, item: Json) -> Json:
        return {"type": f"response.output_item.{step}", "output_index": len(self.blocks), "item": item}

    def _part_event(self, step: str, part: Part, content: Json) -> Json:
        name = "reasoning_summary_part" if self._is_summary(part) else "content_part"
        return {"type": f"response.{name}.{step}", **self._place(part), "part": content}

    def _text_event(self, step: str, part: Part, text: Json, logprobs: list[Json]) -> Json:
        name = "reasoning_summary_text" if self._is_summary(part) else _PART_TYPES[part]
        more = {"logprobs": logprobs} if part == "content" else {}
        return {"type": f"response.{name}.{step}", **self._place(part), **text, **more}

    def _place(self, part: Part) -> Json:
        return {
            "item_id": self._item_id("rs" if part == "reasoning" else "msg"),
            "output_index": len(self.blocks),
            "summary_index" if self._is_summary(part) else "content_index": 0,
        }


def _text_field(part: Part) -> str:
    return "refusal" if part == "refusal" else "text"


def _status(result: AskResponse) -> str:
    return "completed" if result.stop_reason is StopReason.ANSWERED else "incomplete"
