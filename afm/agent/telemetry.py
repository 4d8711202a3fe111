"""An episode, its turns and its tool calls, as metrics and as spans under OpenTelemetry's GenAI conventions."""

import json
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

from afm.agent.dialects.base import ToolResult
from afm.core.cost import Prices, usage_of
from afm.core.errors import Outage
from afm.core.records import CHAT
from afm.core.teacher_run import TeacherRun
from afm.core.trajectory import StopReason, ToolCall, Trajectory
from afm.ports.model import FinishReason, GenerateResponse
from afm.ports.policy import ChatReply, Policy, TurnRequest
from afm.telemetry import metrics, spans
from afm.telemetry.metrics import COST, EPISODE_SECONDS, EPISODES, TOKENS, TOOL_CALLS

MAX_CONTENT_CHARACTERS = 8000

EpisodeT = TypeVar("EpisodeT", bound=Trajectory | TeacherRun)

logger = logging.getLogger(__name__)


class _EpisodeRecorder(Protocol):
    def __call__(self, episode: EpisodeT) -> EpisodeT: ...


@dataclass(frozen=True)
class EpisodeTelemetry:
    purpose: Literal["serve", "infer", "evaluate", "rl", "distill"]
    project: str
    model: str
    prices: Prices = field(default_factory=Prices)

    @contextmanager
    def episode(self, question: str) -> Iterator["_EpisodeRecorder"]:
        """Yields a function that records the finished episode and returns it. Score inside the block, to trace it."""
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": "afm",
            "gen_ai.agent.name": self.model,
            "gen_ai.request.model": self.model,
            "afm.project": self.project,
            "afm.purpose": self.purpose,
        }
        with spans.span(f"invoke_agent {self.model}", "INTERNAL", attributes, traceparent="") as span:
            if span and span.takes_content:
                span.note({"gen_ai.input.messages": _messages(question, role="user")})

            def ended(episode: EpisodeT) -> EpisodeT:
                if span or metrics.sink:
                    self._report(span, episode)
                return episode

            yield ended

    def _report(self, span: spans.Span | None, episode: Trajectory | TeacherRun) -> None:
        usage = usage_of(episode, self.prices) if isinstance(episode, Trajectory) else episode.usage
        mode, reason = str(episode.mode or "none"), str(episode.stop_reason)
        labels = (self.purpose, self.project, self.model, mode)
        EPISODES.record(1, *labels, reason)
        EPISODE_SECONDS.record(episode.seconds, *labels)
        TOKENS.record(usage.input_tokens, *labels, "input")
        TOKENS.record(usage.output_tokens, *labels, "output")
        COST.record(usage.full_cost, *labels)
        if not span:
            return
        span.note(
            {
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.response.finish_reasons": (reason,),
                "afm.mode": mode,
                "afm.cost": usage.full_cost,
                "afm.verdict": None if self.purpose in ("serve", "infer") else str(episode.verdict),
            }
        )
        if span.takes_content:
            span.note({"gen_ai.output.messages": _messages(episode.answer, role="assistant", finish_reason=reason)})
        fields = dict(zip(COST.labels, labels, strict=True), stop_reason=reason)
        extra = {"afm_fields": {**fields, "seconds": round(episode.seconds, 3), "cost": usage.full_cost}}
        if episode.stop_reason is StopReason.OUTAGE:
            span.fail(reason)
            logger.info("An outage ended an episode: %s", episode.stop_detail, extra=extra)
        elif self.purpose == "serve":
            logger.info("An episode ended", extra=extra)


async def traced_turn(policy: Policy, request: TurnRequest) -> GenerateResponse:
    if spans.current_span() is None:
        return await policy.write_turn(request)
    model, is_chat = policy.name, policy.name.startswith(CHAT)
    operation, sampling = "chat" if is_chat else "text_completion", request.sampling
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "openai" if is_chat else "afm",  # The conventions go by the protocol.
        "gen_ai.request.model": model,
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
    }
    with spans.span(f"{operation} {model}", "CLIENT", attributes) as span:
        reply = await policy.write_turn(request)
        if span:
            read, wrote = sum(segment.size for segment in request.context), len(reply.token_ids)
            if isinstance(reply, ChatReply):
                read, wrote = reply.input_tokens or read, reply.output_tokens
            finish = "length" if reply.finish_reason is FinishReason.LENGTH else "stop"
            usage = {"gen_ai.usage.input_tokens": read, "gen_ai.usage.output_tokens": wrote}
            span.note({**usage, "gen_ai.response.finish_reasons": (finish,)})
        return reply


async def traced_tool_call(run: Callable[[ToolCall], Awaitable[ToolResult]], call: ToolCall) -> ToolResult:
    tool = "(invalid)" if call.error else call.name  # The name of a call that cannot run is any text of the model's.
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool,
    }
    with spans.span(f"execute_tool {tool}", "INTERNAL", attributes) as span:
        try:
            result = await run(call)
        except Outage:
            TOOL_CALLS.record(1, tool, "outage")
            raise
        TOOL_CALLS.record(1, tool, "refused" if call.error else "ran")
        if span and span.takes_content:
            content = {"arguments": call.arguments_json, "result": result.text}
            span.note({f"gen_ai.tool.call.{name}": text[:MAX_CONTENT_CHARACTERS] for name, text in content.items()})
        return result


def _messages(text: str, **fields: str) -> str:
    return json.dumps([{**fields, "parts": [{"type": "text", "content": text[:MAX_CONTENT_CHARACTERS]}]}])
