"""The agent loop. Serving, evaluation, RL rollouts and teachers all run this one function.

An episode only ever appends segments, so each turn's token ids extend the last turn's.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from afm.concurrency import gather_or_cancel
from afm.dialects import dialect_named
from afm.errors import Outage
from afm.habits import ToolName
from afm.ports.model import FinishReason, GenerateResponse
from afm.ports.policy import Policy, TurnRequest
from afm.records import seed_of
from afm.tools import Toolbox
from afm.trajectory import Author, Mode, Sampling, Segment, StopReason, ToolCall, Trajectory

Event = Mode | Segment | ToolCall


@dataclass(frozen=True)
class EpisodeOptions:
    forced_mode: Mode | None = None
    sampling: Sampling | None = None
    """Replaces the checkpoint's own."""
    seed: int | None = None
    on_event: Callable[[Event], None] = lambda event: None


async def run_episode(question: str, policy: Policy, tools: Toolbox, options: EpisodeOptions) -> Trajectory:
    """Always ends with a stop reason: neither the model's failures nor an outage raise."""
    episode = _Episode(policy, tools, options)
    started = time.monotonic()
    try:
        async with asyncio.timeout(policy.habits.limits.seconds):
            stop_reason, stop_detail = await episode.play(question)
    except TimeoutError:
        stop_reason, stop_detail = StopReason.TIME_LIMIT, f"No answer in {policy.habits.limits.seconds:g} seconds."
        # The model decides how long its code runs, but not how long a search or a page takes.
        if slow := [name for name in episode.awaited_tools if name != ToolName.CODE]:
            stop_reason, stop_detail = StopReason.OUTAGE, f"{slow[0]}: no reply before the episode's time ran out"
    except Outage as outage:
        stop_reason, stop_detail = StopReason.OUTAGE, str(outage)
    return Trajectory(
        question=question,
        model=policy.name,
        dialect=policy.habits.dialect,
        tokenizer_fingerprint=policy.tokenizer_fingerprint,
        sampling=episode.sampling,
        forced_mode=options.forced_mode,
        mode=episode.mode,
        segments=tuple(episode.segments),
        tool_calls=tuple(episode.calls),
        answer=episode.answer,
        stop_reason=stop_reason,
        stop_detail=stop_detail,
        well_formed=stop_reason is StopReason.ANSWERED and episode.is_well_formed(),
        seconds=time.monotonic() - started,
    )


class _Episode:
    def __init__(self, policy: Policy, tools: Toolbox, options: EpisodeOptions) -> None:
        self.policy = policy
        self.tools = tools
        self.options = options
        self.habits = policy.habits
        self.dialect = dialect_named(self.habits.dialect)
        self.sampling = options.sampling or self.habits.sampling
        self.mode: Mode | None = None
        self.segments: list[Segment] = []
        self.calls: list[ToolCall] = []
        self.awaited_tools: list[str] = []
        self.answer = ""

    async def play(self, question: str) -> tuple[StopReason, str]:
        self._append_text(Author.PROMPT, self.habits.prompt(self.policy.escape(question)))
        if self.options.forced_mode:
            self._settle_mode(self.options.forced_mode)
            self._append_text(Author.FORCED, self.habits.forced_prefixes[self.options.forced_mode])

        limits = self.habits.limits
        sampled = 0
        for step in range(1, limits.steps + 1):
            used = sum(len(segment.token_ids) for segment in self.segments)
            room = min(limits.context_length - used, limits.output_tokens - sampled)
            if room <= 0:
                return StopReason.TOKEN_LIMIT, self._token_limit_detail(used, sampled)
            sample = await self._sample(room, step)
            sampled += len(sample.token_ids)

            turn = self.dialect.read_turn(sample.text)
            self._settle_mode(turn.mode)
            self._append_sample(sample)
            if sample.finish_reason is FinishReason.LENGTH:
                return StopReason.TOKEN_LIMIT, self._token_limit_detail(used + len(sample.token_ids), sampled)
            if self.mode is None:
                return StopReason.BAD_FORMAT, "The model named no mode."
            if turn.answer:
                self.answer = turn.answer
                return StopReason.ANSWERED, ""
            if not turn.calls:
                return StopReason.NO_ANSWER, "The model stopped without an answer or a tool call."
            if self.mode is not Mode.AGENTIC:
                return StopReason.BAD_FORMAT, f"The model called a tool in {self.mode} mode."
            if step < limits.steps:
                await self._call_tools(turn.calls)
        return StopReason.STEP_LIMIT, f"No answer in {limits.steps} steps."

    def is_well_formed(self) -> bool:
        return self.mode is not None and self.dialect.is_well_formed(self.mode, self.segments)

    async def _sample(self, max_tokens: int, step: int) -> GenerateResponse:
        seed = None if self.options.seed is None else seed_of(self.options.seed, step)
        request = TurnRequest(tuple(self.segments), max_tokens, self.sampling, self.dialect.stop_strings, seed)
        return await self.policy.write_turn(request)

    async def _call_tools(self, written: tuple[ToolCall, ...]) -> None:
        calls = [self.tools.check(call) for call in written]
        self.calls += calls
        for call in calls:
            self.options.on_event(call)
        results = await gather_or_cancel(map(self._result_of, calls))
        self._append_text(Author.TOOL, self.dialect.render_results([self.policy.escape(text) for text in results]))

    async def _result_of(self, call: ToolCall) -> str:
        self.awaited_tools.append(call.name)
        result = await self.tools.result_of(call)
        self.awaited_tools.remove(call.name)
        return result

    def _settle_mode(self, mode: Mode | None) -> None:
        """The first mode stands, so a forced run cannot classify its way to the tools."""
        if mode and not self.mode:
            self.mode = mode
            self.options.on_event(mode)

    def _append_text(self, author: Author, text: str) -> None:
        self._append(Segment(author=author, text=text, token_ids=self.policy.encode(text)))

    def _append_sample(self, sample: GenerateResponse) -> None:
        segment = Segment(
            author=Author.MODEL,
            text=sample.text,
            token_ids=sample.token_ids,
            logprobs=sample.logprobs,
            weight_version=sample.weight_version if sample.token_ids else None,
        )
        self._append(segment)

    def _append(self, segment: Segment) -> None:
        self.segments.append(segment)
        if segment.author is not Author.PROMPT:
            self.options.on_event(segment)

    def _token_limit_detail(self, used: int, sampled: int) -> str:
        limits = self.habits.limits
        if sampled >= limits.output_tokens:
            return f"No answer in {limits.output_tokens} sampled tokens."
        subject = "episode" if sampled else "prompt"
        return f"The {subject} takes {used} tokens, and the context holds {limits.context_length}."
