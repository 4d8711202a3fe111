"""The agent loop. Serving, evaluation, RL rollouts and teachers all run this one function.

An episode only ever appends segments. Unless it may be shortened, each turn's token ids extend the last turn's.

Only the time that the model's code runs counts against an episode. How long a turn, a search or a page takes depends
on the load, so turns are bounded by their tokens, and a service that hangs is an outage.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from afm.agent.context_shortening import shortened, size_of
from afm.agent.dialects import dialect_named
from afm.agent.dialects.base import Round, ToolResult
from afm.agent.prompt import prompt_for
from afm.agent.telemetry import traced_turn
from afm.agent.toolbox import CODE_SECONDS_LEFT
from afm.agent.watchdog import watchdog
from afm.core.concurrency import gather_or_cancel
from afm.core.cost import Prices, usage_so_far
from afm.core.errors import InvalidInput, Outage, Refused
from afm.core.habits import Habits, ToolName
from afm.core.offload import offloaded
from afm.core.records import seed_of
from afm.core.trajectory import Author, Mode, Sampling, Segment, Source, StopReason, ToolCall, Trajectory
from afm.ports.model import FinishReason, GenerateResponse
from afm.ports.policy import ChatReply, Policy, TurnRequest

STEPS_WITHOUT_TOOLS = 6

_RESERVED_SHARE = 8  # A context is shortened when less than an eighth of it is free.
_MODE_WITHIN_CHARACTERS = 4000
_JAIL_START_SECONDS = 10


@dataclass(frozen=True)
class TextDelta:
    """A piece of the turn that the model is writing."""

    text: str


Event = Mode | TextDelta | Segment | ToolCall


class ToolExecutor(Protocol):
    """The tools of an episode: a Toolbox, or the recorded results of a teacher run."""

    def check(self, call: ToolCall) -> ToolCall: ...

    async def result_of(self, checked_call: ToolCall) -> ToolResult: ...


@dataclass(frozen=True)
class EpisodeOptions:
    forced_mode: Mode | None = None
    sampling: Sampling | None = None
    """Replaces the checkpoint's own, as `habits` does."""
    seed: int | None = None
    on_event: Callable[[Event], None] | None = None
    habits: Habits | None = None
    shorten: bool = False
    """Whether a full context may be shortened. Never in training, which must see what the sampler saw."""
    max_cost: float | None = None
    prices: Prices = field(default_factory=Prices)
    steps: Mapping[Mode, int] = field(default_factory=dict)
    """Lowers the limit on steps in a mode."""
    prompt: Segment | None = None
    """From `prompt_for`, where several episodes share a question."""
    wall_seconds: float | None = None
    """For a caller who cannot wait longer. Queues count towards it, so past it the episode is an outage."""


def check_mode(habits: Habits, mode: Mode | None) -> None:
    if mode and mode not in habits.forced_prefixes:
        raise InvalidInput(f"mode: the {habits.dialect} dialect has no {mode} mode")


async def run_episode(question: str, policy: Policy, tools: ToolExecutor, options: EpisodeOptions) -> Trajectory:
    """Always ends with a stop reason: neither the model's failures nor an outage raise."""
    episode = _Episode(policy, tools, options)
    check_mode(episode.habits, options.forced_mode)
    started = time.monotonic()
    answer, stop_reason, stop_detail = "", StopReason.ANSWERED, ""
    try:
        async with asyncio.timeout(options.wall_seconds):
            answer = await episode.run(question)
    except _Stop as stop:
        stop_reason, stop_detail = stop.args
    except Refused as refusal:
        stop_reason, stop_detail = StopReason.REFUSED, str(refusal)
    except TimeoutError:
        waited = time.monotonic() - started
        stop_reason, stop_detail = StopReason.OUTAGE, f"The services were too slow: no answer in {waited:.0f} seconds"
    except Outage as outage:
        stop_reason, stop_detail = StopReason.OUTAGE, str(outage)
    return Trajectory(
        question=question,
        model=policy.name,
        dialect=episode.habits.dialect,
        tokenizer_fingerprint=policy.tokenizer_fingerprint,
        sampling=episode.sampling,
        forced_mode=options.forced_mode,
        mode=episode.mode,
        segments=tuple(episode.segments),
        tool_calls=episode.calls,
        answer=answer,
        stop_reason=stop_reason,
        stop_detail=stop_detail,
        well_formed=bool(answer) and await offloaded(_characters_in(episode.segments[1:]), episode.is_well_formed),
        seconds=time.monotonic() - started,
        sources=tuple(episode.sources.values()),
        shortened=episode.shortened,
    )


def _characters_in(segments: Iterable[Segment]) -> int:
    return sum(len(segment.text) for segment in segments)


class _Stop(Exception):
    """Ends an episode without an answer. Its arguments are the stop reason and the detail."""


class _Episode:
    def __init__(self, policy: Policy, tools: ToolExecutor, options: EpisodeOptions) -> None:
        self.policy = policy
        self.tools = tools
        self.options = options
        self.habits = options.habits or policy.habits
        self.limits = self.habits.limits
        self.dialect = dialect_named(self.habits.dialect)
        self.sampling = options.sampling or self.habits.sampling
        self.emit = options.on_event or (lambda event: None)
        self.mode: Mode | None = None
        self.segments: list[Segment] = []
        self.context: list[Segment] = []
        """What the model is shown."""
        self.shortened = False
        self.rounds: list[Round] = []
        self.rounds_in_a_row = 0
        self.sources: dict[str, Source] = {}
        self.code_seconds = 0.0
        self.sampled = 0
        self.errors = 0

    @property
    def calls(self) -> Round:
        return tuple(call for calls in self.rounds for call in calls)

    async def run(self, question: str) -> str:
        await self._open(question)
        step = 0
        while (step := step + 1) <= self._max_steps():
            sample = await self._sample(step)
            turn = await offloaded(len(sample.text), self.dialect.read_turn, sample.text)
            self._set_mode_once(turn.mode)
            self._append_sample(sample)
            if sample.finish_reason is FinishReason.LENGTH:
                raise self._out_of_tokens()
            if self.mode is None:
                raise _Stop(StopReason.BAD_FORMAT, "The model named no mode.")
            if turn.answer:
                return turn.answer
            if turn.plans_or_reflects:
                self.rounds_in_a_row = 0
            if turn.calls:
                if self.mode is not Mode.AGENTIC:
                    raise _Stop(StopReason.BAD_FORMAT, f"The model called a tool in {self.mode} mode.")
                if step < self._max_steps():
                    await self._call_tools(turn.calls)
            elif isinstance(sample, ChatReply) and sample.text.strip() and turn.answer is None:
                self._count_error()  # A chat model may end its message after any block, and go on in the next.
            else:
                raise _Stop(StopReason.NO_ANSWER, "The model stopped without an answer or a tool call.")
        raise _Stop(StopReason.STEP_LIMIT, f"No answer in {self._max_steps()} steps.")

    async def _open(self, question: str) -> None:
        """A prompt that cannot fit is left out of the record, since no model reads it."""
        forced = self.options.forced_mode
        opening = [self.options.prompt or await prompt_for(question, self.policy, self.habits)]
        if forced:
            self._set_mode_once(forced)
            if prefix := self.habits.forced_prefixes[forced]:
                opening.append(self.policy.segment(Author.FORCED, prefix))
        if (size := size_of(opening)) >= (most := self.limits.context_length):
            taken = f"{size} tokens" + (" or more" if len(opening[0].text) < len(question) else "")
            raise _Stop(StopReason.TOKEN_LIMIT, f"The prompt takes {taken}, and the context holds {most}.")
        for segment in opening:
            self._append_paid(segment)

    def is_well_formed(self) -> bool:
        return self.mode is not None and self.dialect.is_well_formed(self.mode, self.segments)

    def _max_steps(self) -> int:
        if self.mode is None:
            return self.limits.steps
        usual = self.limits.steps if self.mode is Mode.AGENTIC else STEPS_WITHOUT_TOOLS
        return min(self.limits.steps, self.options.steps.get(self.mode, usual))

    async def _sample(self, step: int) -> GenerateResponse:
        limits = self.limits
        fullest = limits.context_length - limits.context_length // _RESERVED_SHARE
        if self.options.shorten and step > 1 and size_of(self.context) > fullest:
            characters, self.shortened = _characters_in(self.segments[1:]), True
            self.context = await offloaded(characters, shortened, self.segments, self.dialect, self.policy, fullest)
        free, unspent = limits.context_length - size_of(self.context), limits.output_tokens - self.sampled
        room = min(free, unspent, limits.turn_tokens or free, self._affordable_tokens())
        if room <= 0:
            raise self._out_of_tokens()

        written = ""

        def on_text(text: str) -> None:
            nonlocal written
            written += text
            heard()
            self.emit(TextDelta(text))
            if self.mode is None and len(written) < _MODE_WITHIN_CHARACTERS:
                self._set_mode_once(self.dialect.read_turn(written).mode)

        seed = None if self.options.seed is None else seed_of(self.options.seed, step)
        listener = on_text if self.options.on_event else None
        request = TurnRequest(tuple(self.context), room, self.sampling, self.dialect.stop_strings, seed, listener)
        async with watchdog(f"model {self.policy.name}", limits.seconds) as heard:
            sample = await traced_turn(self.policy, request)
        if listener and (rest := sample.text[len(written) :]):
            listener(rest)
        return sample

    async def _call_tools(self, written: Round) -> None:
        characters = sum(len(call.arguments_json) for call in (*self.calls, *written))
        calls = await offloaded(characters, self._checked, written)
        self._require_budget_for(calls=calls)
        self.rounds.append(calls)
        self.rounds_in_a_row += 1
        for call in calls:
            self.emit(call)
        if all(call.error for call in calls):
            self._count_error()
        results = await gather_or_cancel(map(self._result_of, calls))
        self.code_seconds += sum(result.code_seconds for result in results)
        if self.code_seconds >= self.limits.seconds:
            raise _Stop(StopReason.TIME_LIMIT, f"The model's code ran for its {self.limits.seconds:g} seconds.")
        characters = sum(len(result.text) for result in results)
        self._append_paid(await offloaded(characters, self._segment_of, calls, results))
        for source in (source for result in results for source in result.sources):
            self.sources.setdefault(source.url, source)

    def _checked(self, written: Round) -> Round:
        # A call whose result the model no longer sees may be made again.
        shown = sum(segment.author is Author.TOOL for segment in self.context)
        earlier = self.rounds[len(self.rounds) - shown :]
        return tuple(map(self.tools.check, self.dialect.settle_calls(written, earlier, self.rounds_in_a_row)))

    async def _result_of(self, call: ToolCall) -> ToolResult:
        """Runs in a task of its own."""
        if call.error:  # It reaches no service, so it is no sign that one is alive.
            return await self.tools.result_of(call)
        timeout, left = self.limits.seconds, self.limits.seconds - self.code_seconds
        if call.name == ToolName.CODE:
            CODE_SECONDS_LEFT.set(left)
            timeout += left + _JAIL_START_SECONDS
        async with watchdog(call.name, timeout):
            return await self.tools.result_of(call)

    def _segment_of(self, calls: Round, results: Iterable[ToolResult]) -> Segment:
        texts = [self.policy.escape(text) for text in map(self.dialect.text_of, calls, results)]
        return self.policy.segment(Author.TOOL, self.dialect.render_results(texts))

    def _count_error(self) -> None:
        self.errors += 1
        if self.errors >= self.limits.errors:
            raise _Stop(StopReason.BAD_FORMAT, f"In {self.errors} turns the model made no call that could be run.")

    def _set_mode_once(self, mode: Mode | None) -> None:
        """The first mode stands, so a forced episode cannot classify its way to the tools."""
        if mode and not self.mode:
            self.mode = mode
            self.emit(mode)

    def _append_paid(self, segment: Segment) -> None:
        self._require_budget_for(segment)
        self._append(segment)

    def _append_sample(self, sample: GenerateResponse) -> None:
        if isinstance(sample, ChatReply):
            self._correct_estimate(sample.input_tokens)
            segment = Segment(author=Author.MODEL, text=sample.text, token_count=sample.output_tokens)
        else:
            segment = Segment(
                author=Author.MODEL,
                text=sample.text,
                token_ids=sample.token_ids,
                logprobs=sample.logprobs,
                weight_version=sample.weight_version if sample.token_ids else None,
            )
        self.sampled += segment.size
        self._append(segment)

    def _correct_estimate(self, counted: int | None) -> None:
        """The server has counted the whole context. What the estimates missed goes to the latest prompt or result."""
        latest = self.context[-2 if self.context[-1].author is Author.FORCED else -1]
        if counted and latest.author is not Author.MODEL:
            corrected = latest.model_copy(update={"token_count": max(1, latest.size + counted - size_of(self.context))})
            for segments in (self.segments, self.context):
                segments[:] = [corrected if segment is latest else segment for segment in segments]

    def _append(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.context.append(segment)
        if segment.author is not Author.PROMPT:
            self.emit(segment)

    def _budget_left(self, *segments: Segment, calls: Round = ()) -> float:
        if self.options.max_cost is None:
            return float("inf")
        usage = usage_so_far([*self.segments, *segments], [*self.calls, *calls], self.options.prices)
        return self.options.max_cost - usage.full_cost

    def _require_budget_for(self, *segments: Segment, calls: Round = ()) -> None:
        """Text that is over the cap is never shown to the model, and so costs nothing."""
        if self._budget_left(*segments, calls=calls) < 0:
            raise self._out_of_budget()

    def _affordable_tokens(self) -> int:
        price, most = self.options.prices.output_per_thousand / 1000, self.limits.output_tokens
        return int(min(most, self._budget_left() / price)) if price else most

    def _out_of_budget(self) -> _Stop:
        return _Stop(StopReason.COST_LIMIT, f"No answer for ${self.options.max_cost:g}.")

    def _out_of_tokens(self) -> _Stop:
        limits, used = self.limits, size_of(self.context)
        if self._affordable_tokens() <= 0:
            return self._out_of_budget()
        if self.sampled >= limits.output_tokens:
            return _Stop(StopReason.TOKEN_LIMIT, f"No answer in {limits.output_tokens} sampled tokens.")
        if used < limits.context_length:
            return _Stop(StopReason.TOKEN_LIMIT, f"A turn was cut off after {self.segments[-1].size} tokens.")
        return _Stop(
            StopReason.TOKEN_LIMIT, f"The episode takes {used} tokens, and the context holds {limits.context_length}."
        )
