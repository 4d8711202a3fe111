"""An episode as a message, and as the events that build it."""

import json
import re
from collections.abc import Iterator, Sequence

from afm.core.errors import AfmError
from afm.core.messages import ToolCall
from afm.core.trajectory import StopReason, model_text
from afm.ports.agent import AskResponse
from afm_services.gateway.endpoints import anthropic_error
from afm_services.gateway.formats.blocks import BlockWriter
from afm_services.gateway.formats.messages.requests import MessagesBody
from afm_services.gateway.formats.replies import LIMITS, Json, Part, ReplyOptions, afm_object, reply_in

_SIGNATURE = "unsigned"  # Clients keep only the thinking that has one. It is never checked.
_COMPARED_CHARACTERS = 200


class MessageWriter(BlockWriter):
    def __init__(self, body: MessagesBody, message_id: str, options: ReplyOptions) -> None:
        super().__init__(options)
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": body.model}
        self._stop_sequences = body.stop_sequences
        self._block_types = {"content": "text", **({"reasoning": "thinking"} if body.shows_thinking else {})}

    def start(self) -> Iterator[Json]:
        unknown = {"stop_reason": None, "stop_sequence": None, "usage": {"input_tokens": 0, "output_tokens": 0}}
        yield {"type": "message_start", "message": {**self._head, "content": [], **unknown}}

    def open_text(self, part: Part) -> Iterator[Json]:
        if kind := self._block_types.get(part):
            signature = {"signature": ""} if kind == "thinking" else {}
            yield self._event("start", content_block={"type": kind, kind: "", **signature})

    def add_text(self, part: Part, text: str) -> Iterator[Json]:
        """A ping stands for text that is not shown, so that a long silence closes no connection."""
        kind = self._block_types.get(part)
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text}) if kind else {"type": "ping"}

    def close_text(self, part: Part, text: str, result: AskResponse | None) -> Iterator[Json]:
        if not (kind := self._block_types.get(part)):
            return
        block = {"type": kind, kind: text}
        if kind == "thinking":
            block["signature"] = _SIGNATURE
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")
        self.blocks.append(block)

    def write_call(self, call: ToolCall) -> Iterator[Json]:
        block = {"type": "tool_use", "id": call.id, "name": call.name}
        yield self._event("start", content_block={**block, "input": {}})
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments_json})
        yield self._event("stop")
        self.blocks.append({**block, "input": json.loads(call.arguments_json)})

    def end(self, result: AskResponse) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(result), **self._outcome(result)}
        yield {"type": "message_stop"}

    def fail(self, error: AfmError) -> Iterator[Json]:
        yield anthropic_error(error)

    def reply(self, result: AskResponse) -> Json:
        return {**self._head, "content": self.blocks, **self._ending(result), **self._outcome(result)}

    def _event(self, step: str, **fields: object) -> Json:
        return {"type": f"content_block_{step}", "index": len(self.blocks), **fields}

    def _ending(self, result: AskResponse) -> Json:
        reason, sequence, details = "max_tokens", None, None
        if result.trajectory.pending_calls:
            reason = "tool_use"
        elif result.stop_reason is StopReason.ANSWERED:
            sequence = _stop_sequence_in(result, reply_in(result, self.options).content, self._stop_sequences)
            reason = "stop_sequence" if sequence else "end_turn"
        elif result.stop_reason not in LIMITS:
            reason, details = "refusal", {"type": "refusal", "explanation": result.trajectory.stop_detail}
        return {"stop_reason": reason, "stop_sequence": sequence, "stop_details": details}

    def _outcome(self, result: AskResponse) -> Json:
        usage = {"input_tokens": result.usage.input_tokens, "output_tokens": result.usage.output_tokens}
        return {"model": result.model, "usage": usage, "afm": afm_object(result, self.options)}


def _stop_sequence_in(result: AskResponse, answer: str, sequences: Sequence[str]) -> str | None:
    """The one that the model wrote straight after the answer. Its record keeps what the answer leaves out."""
    if not sequences:
        return None
    written = model_text(result.trajectory.segments).replace(result.message.reasoning, "", 1)
    end = re.escape(answer[-_COMPARED_CHARACTERS:])
    found = re.search(rf"{end}\s*?({'|'.join(map(re.escape, sequences))})", written)
    return found[1] if found else None
