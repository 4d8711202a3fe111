"""The agent loop. Serving, evaluation, RL rollouts and teachers all run this one function.

An episode only ever appends segments. Unless it may be shortened, each turn's token ids extend the last turn's. Where a
chat template rewrites what came before, a new branch starts, and the old one stays as it was sampled.

Only the time that the model's code runs counts against an episode. How long a turn, a search or a page takes depends
on the load, so turns are bounded by their tokens, and a service that hangs is an outage.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from afm.agent.context_shortening import shortened, size_of, without_older_results
from afm.agent.dialects.base import ParsedTurn, Round, ToolResult
from afm.agent.formats import TurnStart
from afm.agent.native.format import NativeFormat
from afm.agent.native.replies import Reply
from afm.agent.native.streaming import Part, ReplyStream, before_stop
from afm.agent.prompt import prompt_for
from afm.agent.rendering import format_for, template_of
from afm.agent.tag_format import ANSWER_TAG, TagFormat
from afm.agent.telemetry import traced_turn
from afm.agent.toolbox import CODE_SECONDS_LEFT
from afm.agent.transcript import results_of, thoughts_in, with_ids
from afm.agent.watchdog import watchdog
from afm.core.concurrency import gather_or_cancel
from afm.core.cost import Prices, usage_so_far
from afm.core.errors import InvalidInput, Outage, Refused
from afm.core.habits import NATIVE, Habits, ToolName
from afm.core.messages import Conversation, Message, Role, why_no_reply_is_due
from afm.core.offload import offloaded
from afm.core.records import CHAT, seed_of
from afm.core.trajectory import Author, Branch, Mode, Sampling, Segment, Source, StopReason, ToolCall, Trajectory
from afm.ports.model import MAX_STOP_STRINGS, FinishReason, GenerateResponse
from afm.ports.policy import NAMED_TOOL, ChatReply, Policy, TurnRequest

STEPS_WITHOUT_TOOLS = 6

_RESERVED_SHARE = 8  # A context is shortened when less than an eighth of it is free.
_MODE_WITHIN_CHARACTERS = 4000
_JAIL_START_SECONDS = 10


@dataclass(frozen=True)
class TextDelta:
    """A piece of the turn that the model is writing."""

    text: str
    part: Part = "raw"
    """A tag dialect's text is raw. The native dialect's is thinking or content, with no markup."""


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
    tool_choice: str = "auto"
    """`none` hides the caller's tools. `required` forces a call, and `function:NAME` a call of that tool."""
    json_schema: str = ""
    """If set, the answer is JSON that fits this schema."""
    stop: tuple[str, ...] = ()
    """The answer ends before the first of these. They never cut thinking or a call."""
    top_logprobs: int = 0
    check_call: Callable[[ToolCall], str] | None = None
    """Says what is wrong with a call to the caller's tools. The model is shown that, in place of a result."""


def check_mode(habits: Habits, mode: Mode | None) -> None:
    if mode and mode not in habits.forced_prefixes:
        if habits.dialect == NATIVE:
            raise InvalidInput(f"mode: this model cannot be forced into {mode} mode")
        raise InvalidInput(f"mode: the {habits.dialect} dialect has no {mode} mode")


def check_options(question: str | Conversation, policy: Policy, options: EpisodeOptions) -> None:
    """Raises InvalidInput for what cannot be honoured."""
    conversation, habits, mode = Conversation.of(question), options.habits or policy.habits, options.forced_mode
    check_mode(habits, mode)
    if reason := why_no_reply_is_due(conversation.messages):
        raise InvalidInput(f"messages: {reason}")
    choice = options.tool_choice
    tools = [*habits.tools.offered, *(tool.name for tool in conversation.tools if choice != "none")]
    if choice not in ("auto", "none"):
        if choice != "required" and choice not in (NAMED_TOOL + name for name in tools):
            raise InvalidInput("tool_choice: Must be auto, none, required, or one of the tools on offer")
        if not tools:
            raise InvalidInput("tool_choice: There is no tool to call")
        if mode not in (None, Mode.AGENTIC):
            raise InvalidInput(f"tool_choice: No tool can be called in {mode} mode")
    if habits.dialect == NATIVE and mode is Mode.AGENTIC and not tools:
        raise InvalidInput("mode: The agentic mode needs a tool to call")
    if policy.name.startswith(CHAT) and options.top_logprobs:
        raise InvalidInput("top_logprobs: A chat model gives no log-probs")
    if policy.name.startswith(CHAT) and options.json_schema and habits.dialect != NATIVE:
        raise InvalidInput("response_format: A chat model takes one only in the native dialect")


async def run_episode(
    question: str | Conversation, policy: Policy, tools: ToolExecutor, options: EpisodeOptions
) -> Trajectory:
    """Always ends with a stop reason: neither the model's failures nor an outage raise.

    A turn that calls the caller's tools ends the episode, as an answer does.
    """
    conversation = Conversation.of(question)
    check_options(conversation, policy, options)
    episode = await offloaded(
        conversation.characters * bool(conversation.tools), _Episode, conversation, policy, tools, options
    )
    started = time.monotonic()
    answer, stop_reason, stop_detail = "", StopReason.ANSWERED, ""
    try:
        async with asyncio.timeout(options.wall_seconds):
            answer = await episode.run()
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
        question=conversation.question,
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
        messages=tuple(episode.messages) if episode.keeps_messages else (),
        given_messages=len(conversation.messages) if episode.keeps_messages else 0,
        tools=conversation.tools,
        earlier_branches=tuple(episode.earlier_branches),
    )


def _characters_in(segments: Iterable[Segment]) -> int:
    return sum(len(segment.text) for segment in segments)


def _as_prompt(segment: Segment) -> Segment:
    return Segment(author=Author.PROMPT, text=segment.text, token_ids=segment.token_ids)


class _Stop(Exception):
    """Ends an episode without an answer. Its arguments are the stop reason and the detail."""


class _Episode:
    def __init__(
        self, conversation: Conversation, policy: Policy, tools: ToolExecutor, options: EpisodeOptions
    ) -> None:
        self.policy = policy
        self.tools = tools
        self.options = options
        self.habits = options.habits or policy.habits
        self.limits = self.habits.limits
        hides_tools = options.tool_choice == "none" and conversation.tools
        self.conversation = conversation.model_copy(update={"tools": ()}) if hides_tools else conversation
        self.shared_prompt = None if hides_tools else options.prompt
        self.caller_tools = [tool.name for tool in self.conversation.tools]
        self.format = format_for(self.habits, template_of(policy), policy.escape, self.conversation.tools)
        self.is_chat = policy.name.startswith(CHAT)
        self.keeps_messages = self.habits.dialect == NATIVE or not conversation.is_bare
        self.messages = list(conversation.messages)
        self.shown_messages = list(conversation.messages)
        self.earlier_branches: list[Branch] = []
        self.must_call = options.tool_choice not in ("auto", "none")
        self.required_tool = options.tool_choice.partition(NAMED_TOOL)[2]
        self.hands_back = False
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

    async def run(self) -> str:
        start = await self._open()
        step = 0
        while (step := step + 1) <= self._max_steps():
            sample, turn = await self._take_turn(step, start)
            if self.mode is None:
                raise _Stop(StopReason.BAD_FORMAT, "The model named no mode.")
            if turn.answer:
                return turn.answer
            if turn.plans_or_reflects:
                self.rounds_in_a_row = 0
            if turn.calls:
                if self.mode is not Mode.AGENTIC:
                    raise _Stop(StopReason.BAD_FORMAT, f"The model called a tool in {self.mode} mode.")
                if all(call.name in self.caller_tools and not call.error for call in turn.calls):
                    return self._hand_back(turn.calls)
                if step < self._max_steps():
                    await self._call_tools(turn.calls)
            elif isinstance(sample, ChatReply) and sample.text.strip() and turn.answer is None:
                self._count_error()  # A chat model may end its message after any block, and go on in the next.
            else:
                raise _Stop(StopReason.NO_ANSWER, "The model stopped without an answer or a tool call.")
            start = self._start_of_turn(None, is_first=False)
            if start.text and step < self._max_steps():
                self._append_paid(self.policy.segment(Author.FORCED, start.text))
        raise _Stop(StopReason.STEP_LIMIT, f"No answer in {self._max_steps()} steps.")

    async def _open(self) -> TurnStart:
        """A prompt that cannot fit is left out of the record, since no model reads it."""
        try:
            opening = [self.shared_prompt or await prompt_for(self.conversation, self.policy, self.habits)]
        except InvalidInput as error:
            raise Refused(str(error)) from None
        # In a tag dialect, the reply that made the calls goes on, in the mode that it has named.
        goes_on = isinstance(self.format, TagFormat) and self.messages[-1].role is Role.TOOL
        forced = self.options.forced_mode
        self._set_mode_once(forced or (Mode.AGENTIC if goes_on or self.must_call else None))
        start = self._start_of_turn(None if goes_on else forced, is_first=not goes_on)
        if start.text:
            opening.append(self.policy.segment(Author.FORCED, start.text))
        if (size := size_of(opening)) >= (most := self.limits.context_length):
            taken = f"{size} tokens" + (" or more" if len(opening[0].text) < self.conversation.characters else "")
            raise _Stop(StopReason.TOKEN_LIMIT, f"The prompt takes {taken}, and the context holds {most}.")
        for segment in opening:
            self._append_paid(segment)
        return start

    def _start_of_turn(self, mode: Mode | None, is_first: bool) -> TurnStart:
        if isinstance(self.format, NativeFormat):
            if self.is_chat:  # Its provider is told, in place of a prefix.
                return TurnStart()
            if self._is_json_at_once():
                return TurnStart(self.format.answer_start(""))
        return self.format.call_start(self.required_tool, is_first) if self.must_call else self.format.start(mode)

    def _is_json_at_once(self) -> bool:
        """Whether the schema holds from a turn's first token, since no thinking or call can come before the answer."""
        if not (self.options.json_schema and isinstance(self.format, NativeFormat)):
            return False
        return self.is_chat or self.options.forced_mode is Mode.INSTANT or not (self.format.tools or self.format.thinks)

    async def _take_turn(self, step: int, start: TurnStart) -> tuple[GenerateResponse, ParsedTurn]:
        """Samples one turn and records it. Raises if it was cut off."""
        schema, at_once = self.options.json_schema, self._is_json_at_once()
        sample, turn = await self._sample(step, start, as_json=at_once)
        if isinstance(self.format, TagFormat):
            is_answer_next = ANSWER_TAG in sample.text and not turn.calls
        else:
            is_answer_next = bool(turn.answer) and not at_once
        if schema and is_answer_next:
            if isinstance(self.format, NativeFormat):  # The free answer only showed that the model calls no tool.
                kept = self.context[: -2 if start.text else -1]
                lead = self.policy.segment(Author.FORCED, self.format.answer_start(turn.reasoning))
                self._start_branch([*map(_as_prompt, kept), *([lead] if lead.text else [])])
            sample, final = await self._sample(step, TurnStart(), as_json=True)
            turn = replace(turn, answer=final.answer, content=final.content)
        said = turn.content or turn.answer or ""
        content = before_stop(said, self.options.stop).rstrip()
        is_cut_off = sample.finish_reason is FinishReason.LENGTH and (content == said or bool(turn.calls))
        calls = () if is_cut_off else turn.calls
        if self.keeps_messages:
            calls = with_ids(self._with_call_errors(calls), len(self.messages))
            reasoning = turn.reasoning if isinstance(self.format, NativeFormat) else thoughts_in(sample.text)
            self._add_messages([Message(role=Role.ASSISTANT, content=content, reasoning=reasoning, tool_calls=calls)])
        elif self.must_call:
            calls = self._with_call_errors(calls)
        if is_cut_off:
            raise self._out_of_tokens()
        return sample, replace(turn, answer=turn.answer and content, calls=calls)

    def _with_call_errors(self, calls: Round) -> Round:
        """A turn is handed back whole or not at all, so a call to the caller waits for a turn with no other kind."""
        known = [*self.habits.tools.offered, *self.caller_tools]

        def error_in(call: ToolCall) -> str:
            if self.must_call and self.required_tool not in ("", call.name):
                return f"Call {self.required_tool}, and no other tool."
            if self.options.check_call and call.name in self.caller_tools:
                return self.options.check_call(call)
            return "" if call.name in known else f"There is no such tool. The tools are: {', '.join(known) or 'none'}."

        errors = [call.error or error_in(call) for call in calls]
        if any(errors) or any(call.name not in self.caller_tools for call in calls):
            again = "This call was not run. Make it again, in a turn without the calls that failed or have a result."
            waits = (again if call.name in self.caller_tools else "" for call in calls)
            errors = [error or wait for error, wait in zip(errors, waits, strict=True)]
        return tuple(call.model_copy(update={"error": error}) for call, error in zip(calls, errors, strict=True))

    def _hand_back(self, calls: Round) -> str:
        self.rounds.append(calls)
        self.hands_back = True
        listed = [{"name": call.name, "arguments": json.loads(call.arguments_json)} for call in calls]
        return json.dumps(listed, ensure_ascii=False)

    def is_well_formed(self) -> bool:
        if self.hands_back:
            return not any(call.error for call in self.calls)
        segments = self.segments
        if isinstance(self.format, TagFormat) and not self.conversation.is_bare:
            begun = self.format.spelled(self.conversation.messages)[1]
            segments = [*(Segment(author=author, text=text) for author, text in begun), *segments]
        return self.mode is not None and self.format.is_well_formed(self.mode, segments, self.calls)

    def _max_steps(self) -> int:
        if self.mode is None:
            return self.limits.steps
        usual = self.limits.steps if self.mode is Mode.AGENTIC else STEPS_WITHOUT_TOOLS
        return min(self.limits.steps, self.options.steps.get(self.mode, usual))

    async def _sample(self, step: int, start: TurnStart, as_json: bool) -> tuple[GenerateResponse, ParsedTurn]:
        limits = self.limits
        fullest = limits.context_length - limits.context_length // _RESERVED_SHARE
        if (
            self.options.shorten
            and step > 1
            and size_of(self.context) > fullest
            and (not as_json or self._is_json_at_once())
        ):
            await self._shorten(fullest, start)
        free, unspent = limits.context_length - size_of(self.context), limits.output_tokens - self.sampled
        room = min(free, unspent, limits.turn_tokens or free, self._affordable_tokens())
        if room <= 0:
            raise self._out_of_tokens()

        written, stream = "", self._stream(start, as_json)

        def on_text(text: str) -> None:
            nonlocal written
            written += text
            heard()
            if stream:
                stream.take(text)
                return
            self.emit(TextDelta(text))
            if self.mode is None and len(written) < _MODE_WITHIN_CHARACTERS:
                self._set_mode_once(self.format.read_turn(written).mode)

        seed = None if self.options.seed is None else seed_of(self.options.seed, step)
        listener = on_text if self.options.on_event else None
        request = TurnRequest(tuple(self.context), room, self.sampling, self._stop_strings(as_json), seed, listener)
        async with watchdog(f"model {self.policy.name}", limits.seconds) as heard:
            sample = await traced_turn(self.policy, self._with_options(request, step, as_json))
        if listener and (rest := sample.text[len(written) :]):
            listener(rest)
        turn = await offloaded(len(sample.text), self._read, sample, start, as_json)
        if stream:
            stream.send_up_to(Reply(turn.reasoning, turn.content))
        self._set_mode_once(turn.mode)
        self._append_sample(sample, turn)
        if as_json and isinstance(self.format, TagFormat) and sample.finish_reason is not FinishReason.LENGTH:
            self._append(self.policy.segment(Author.FORCED, "</answer>"))
        return sample, turn

    def _read(self, sample: GenerateResponse, start: TurnStart, as_json: bool) -> ParsedTurn:
        if isinstance(sample, ChatReply) and isinstance(self.format, NativeFormat):
            inline = self.format.read_so_far(sample.text, ()) if sample.text.lstrip().startswith("<think>") else None
            reasoning, content = (inline.reasoning, inline.content) if inline else (sample.thinking, sample.text)
            return self.format.turn_of(reasoning.strip(), content.strip(), sample.tool_calls)
        if as_json:
            return ParsedTurn(Mode.INSTANT, answer=sample.text.strip(), content=sample.text.strip())
        return self.format.read_turn(start.markup + sample.text)

    def _stream(self, start: TurnStart, as_json: bool) -> ReplyStream | None:
        if not (self.options.on_event and isinstance(self.format, NativeFormat)):
            return None
        is_content_final = as_json or not self.options.json_schema
        return ReplyStream(
            None if as_json else self.format,
            start.markup,
            self.options.stop,
            lambda text, part: self.emit(TextDelta(text, part)),
            parts=("reasoning", "content") if is_content_final else ("reasoning",),
        )

    def _stop_strings(self, as_json: bool) -> tuple[str, ...]:
        """The caller's reach the model only where all that it writes is the answer."""
        if isinstance(self.format, NativeFormat):
            only_answers = as_json or not (self.format.tools or self.format.thinks)
            own = () if self.is_chat or as_json else self.format.stop_strings
            return (*own, *(self.options.stop if only_answers else ()))[:MAX_STOP_STRINGS]
        if as_json:
            return self.options.stop
        return (*self.format.stop_strings, *([ANSWER_TAG] if self.options.json_schema else []))

    def _with_options(self, request: TurnRequest, step: int, as_json: bool) -> TurnRequest:
        schema = self.options.json_schema if as_json else ""
        request = replace(request, json_schema=schema, top_logprobs=self.options.top_logprobs)
        if self.is_chat and isinstance(self.format, NativeFormat):
            forced, messages = self.options.forced_mode, self.format.with_instructions(self.shown_messages)
            usual = "none" if forced is Mode.INSTANT else "required" if forced and step == 1 else "auto"
            conversation = Conversation.model_construct(messages=tuple(messages), tools=self.format.tools)
            choice = self.options.tool_choice if self.must_call else usual
            return replace(request, conversation=conversation, tool_choice=choice)
        if self.is_chat and isinstance(self.format, TagFormat) and not self.conversation.is_bare:
            closed, begun = self.format.spelled(self.conversation.messages)
            turns = [
                Message(role=Role.USER if by is Author.TOOL else Role.ASSISTANT, content=text) for by, text in begun
            ]
            return replace(request, opening=[*closed, *turns])
        return request

    async def _shorten(self, fullest: int, start: TurnStart) -> None:
        characters = _characters_in(self.segments[1:])
        if isinstance(self.format, TagFormat):
            self.shortened = True
            self.context = await offloaded(
                characters, shortened, self.segments, self.format.dialect, self.policy, fullest
            )
        elif (fewer := without_older_results(self.shown_messages)) != self.shown_messages:
            self.shown_messages, self.shortened = fewer, True
            text = await offloaded(characters, self.format.prompt, fewer)
            prompt = await offloaded(len(text), self.policy.segment, Author.PROMPT, text)
            self._start_branch([prompt, *(self.context[-1:] if start.text else [])])

    async def _call_tools(self, written: Round) -> None:
        characters = sum(len(call.arguments_json) for call in (*self.calls, *written))
        calls = await offloaded(characters, self._checked, written)
        self._require_budget_for(calls=calls)
        self.rounds.append(calls)
        self.rounds_in_a_row += 1
        self.must_call = self.must_call and all(call.error for call in calls)
        if self.keeps_messages:
            self.messages[-1] = self.messages[-1].model_copy(update={"tool_calls": calls})
        for call in calls:
            self.emit(call)
        if all(call.error for call in calls):
            self._count_error()
        results = await gather_or_cancel(map(self._result_of, calls))
        self.code_seconds += sum(result.code_seconds for result in results)
        if self.code_seconds >= self.limits.seconds:
            raise _Stop(StopReason.TIME_LIMIT, f"The model's code ran for its {self.limits.seconds:g} seconds.")
        characters = sum(len(result.text) for result in results)
        characters += _characters_in(self.segments) if isinstance(self.format, NativeFormat) else 0
        texts, segment = await offloaded(characters, self._shown_results, calls, results)
        if segment.author is Author.PROMPT:
            self._require_budget_for(segment)
            self._start_branch([segment])
        else:
            self._append_paid(segment)
        if self.keeps_messages:
            self._add_messages(results_of(calls, texts))
        for source in (source for result in results for source in result.sources):
            self.sources.setdefault(source.url, source)

    def _checked(self, written: Round) -> Round:
        # A call whose result the model no longer sees may be made again.
        shown = sum(segment.author is Author.TOOL for segment in self.context)
        earlier = self.rounds[len(self.rounds) - shown :]
        return tuple(map(self.tools.check, self.format.settle_calls(written, earlier, self.rounds_in_a_row)))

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

    def _shown_results(self, calls: Round, results: Iterable[ToolResult]) -> tuple[list[str], Segment]:
        """Each result's text, and the segment to append, or else the prompt of a new branch."""
        texts = list(map(self.format.text_of, calls, results))
        try:
            text, is_new_branch = self.format.after_results(self.shown_messages, texts)
        except InvalidInput as error:
            raise Refused(str(error)) from None
        return texts, self.policy.segment(Author.PROMPT if is_new_branch else Author.TOOL, text)

    def _add_messages(self, messages: Sequence[Message]) -> None:
        self.messages += messages
        self.shown_messages += messages

    def _start_branch(self, segments: list[Segment]) -> None:
        self.earlier_branches.append(Branch(segments=tuple(self.segments)))
        self.segments, self.context = segments, list(segments)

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

    def _append_sample(self, sample: GenerateResponse, turn: ParsedTurn) -> None:
        if isinstance(sample, ChatReply):
            self._correct_estimate(sample.input_tokens)
            text = sample.text
            if isinstance(self.format, NativeFormat):
                said = Message(
                    role=Role.ASSISTANT, content=turn.content, reasoning=turn.reasoning, tool_calls=turn.calls
                )
                text = self.format.reply_text(said)
            segment = Segment(author=Author.MODEL, text=text, token_count=sample.output_tokens)
        else:
            segment = Segment(
                author=Author.MODEL,
                text=sample.text,
                token_ids=sample.token_ids,
                logprobs=sample.logprobs,
                top_logprobs=sample.top_logprobs,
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
        earlier = (segment for branch in self.earlier_branches for segment in branch.segments)
        usage = usage_so_far([*earlier, *self.segments, *segments], [*self.calls, *calls], self.options.prices)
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
