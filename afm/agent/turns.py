"""How one episode's turns are asked for and read: in tags, in a checkpoint's template, or through a provider."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from afm.agent.context_shortening import shortened, without_older_results
from afm.agent.dialects.base import ParsedTurn, Round
from afm.agent.formats import Format, TurnStart
from afm.agent.native.format import NativeFormat
from afm.agent.native.replies import split_thinking, with_prefill
from afm.agent.native.streaming import ReplyStream
from afm.agent.options import EpisodeOptions, TextDelta
from afm.agent.rendering import template_of
from afm.agent.tag_format import TagFormat
from afm.agent.transcript import thoughts_in
from afm.core.errors import InvalidInput
from afm.core.habits import NATIVE, Habits
from afm.core.messages import Conversation, Message, Role, without_replaced
from afm.core.records import CHAT
from afm.core.trajectory import Author, Mode, Segment
from afm.ports.model import MAX_STOP_STRINGS, GenerateResponse
from afm.ports.policy import NAMED_TOOL, ChatReply, Policy, TurnRequest


class Turns(Protocol):
    messages: list[Message]
    """As the model is shown them."""
    goes_on: bool
    """Whether the episode continues a reply that has already named its mode."""
    after_json: str
    shortens_by_branching: bool

    @property
    def format(self) -> Format: ...

    def start(self, mode: Mode | None, call: str | None, is_first: bool) -> TurnStart:
        """Forces a call of the named tool, or of any if the name is empty. Otherwise it forces the mode, if any."""

    def after_thinking(self, sample: GenerateResponse, start: TurnStart) -> TurnStart | None:
        """How the turn goes on, if only its thinking has been sampled."""

    def json_start(self, sample: GenerateResponse, turn: ParsedTurn) -> TurnStart | None:
        """How to go on under the caller's schema, if this free turn has shown that the answer comes next."""

    def begin_reply(self) -> None:
        """Called once the user's next message is among the messages."""

    def begin_branch(self, written: Sequence[Segment]) -> None:
        """Called once a summary and its result are among the messages. The reply goes on from what was written."""

    def stop_strings(self, start: TurnStart) -> tuple[str, ...]: ...

    def completed(self, request: TurnRequest, start: TurnStart) -> TurnRequest: ...

    def stream(self, start: TurnStart) -> ReplyStream | None:
        """None if the text is passed on raw, or to no one."""

    def read(self, sample: GenerateResponse, start: TurnStart) -> ParsedTurn: ...

    def reasoning_in(self, sample: GenerateResponse, turn: ParsedTurn) -> str: ...

    def recorded_text(self, sample: GenerateResponse, turn: ParsedTurn) -> str: ...

    def shortened(self, segments: Sequence[Segment], most_tokens: int) -> list[Segment]:
        """Empty if nothing more can be left out."""

    def is_well_formed(self, mode: Mode, segments: Sequence[Segment], calls: Round) -> bool: ...


def turns_for(conversation: Conversation, policy: Policy, habits: Habits, options: EpisodeOptions) -> Turns:
    if habits.dialect != NATIVE:
        return _TagTurns(conversation, policy, habits, options)
    return (_ProviderTurns if policy.name.startswith(CHAT) else _NativeTurns)(conversation, policy, habits, options)


def _constrained(request: TurnRequest, start: TurnStart, options: EpisodeOptions) -> TurnRequest:
    return replace(request, json_schema=options.json_schema if start.is_json else "", top_logprobs=options.top_logprobs)


def _json_answer(sample: GenerateResponse) -> ParsedTurn:
    return ParsedTurn(Mode.INSTANT, answer=sample.text.strip(), content=sample.text.strip())


class _TagTurns:
    after_json = "</answer>"
    shortens_by_branching = False

    def __init__(self, conversation: Conversation, policy: Policy, habits: Habits, options: EpisodeOptions) -> None:
        self.format = TagFormat(habits, template_of(policy), policy.escape, conversation.tools)
        self.messages = list(conversation.messages)
        self.goes_on = self.messages[-1].role is Role.TOOL
        self._conversation = conversation
        self._before_summary: list[Segment] = []
        self._policy = policy
        self._options = options

    def start(self, mode: Mode | None, call: str | None, is_first: bool) -> TurnStart:
        return self.format.start(mode) if call is None else self.format.call_start(call, is_first)

    def after_thinking(self, sample: GenerateResponse, start: TurnStart) -> None:
        return None

    def json_start(self, sample: GenerateResponse, turn: ParsedTurn) -> TurnStart | None:
        return TurnStart(is_json=True) if "<answer>" in sample.text and not turn.calls else None

    def begin_reply(self) -> None:
        self._conversation = self._conversation.model_copy(update={"messages": tuple(self.messages)})
        self.goes_on, self._before_summary = False, []

    def begin_branch(self, written: Sequence[Segment]) -> None:
        so_far = [*self._begun(), *written]
        self.begin_reply()
        self._before_summary = so_far

    def stop_strings(self, start: TurnStart) -> tuple[str, ...]:
        if start.is_json:
            return self._options.stop
        return (*self.format.dialect.stop_strings, *(["<answer>"] if self._options.json_schema else []))

    def completed(self, request: TurnRequest, start: TurnStart) -> TurnRequest:
        if self._conversation.is_bare or not self._policy.name.startswith(CHAT):
            return _constrained(request, start, self._options)
        closed, begun = self.format.spelled(self._conversation.messages)
        turns = [Message(role=Role.USER if by is Author.TOOL else Role.ASSISTANT, content=text) for by, text in begun]
        return replace(request, opening=[*closed, *turns])

    def stream(self, start: TurnStart) -> None:
        return None

    def read(self, sample: GenerateResponse, start: TurnStart) -> ParsedTurn:
        if start.is_json:
            return replace(_json_answer(sample), mode=None)
        return self.format.read_turn(start.markup + sample.text)

    def reasoning_in(self, sample: GenerateResponse, turn: ParsedTurn) -> str:
        return thoughts_in(sample.text)

    def recorded_text(self, sample: GenerateResponse, turn: ParsedTurn) -> str:
        return sample.text

    def shortened(self, segments: Sequence[Segment], most_tokens: int) -> list[Segment]:
        return shortened(segments, self.format.dialect, self._policy, most_tokens)

    def is_well_formed(self, mode: Mode, segments: Sequence[Segment], calls: Round) -> bool:
        return self.format.dialect.is_well_formed(mode, [*self._begun(), *segments])

    def _begun(self) -> list[Segment]:
        """The part of this reply that lies before the present branch."""
        if not self.goes_on:
            return self._before_summary
        return [Segment(author=by, text=text) for by, text in self.format.spelled(self._conversation.messages)[1]]


class _NativeTurns:
    after_json = ""
    shortens_by_branching = True
    goes_on = False

    def __init__(self, conversation: Conversation, policy: Policy, habits: Habits, options: EpisodeOptions) -> None:
        self.format = NativeFormat(habits, template_of(policy), policy.escape, conversation.tools)
        self.messages = list(conversation.messages)
        self._policy = policy
        self._options = options
        self._prefill = options.prefill
        self._most_thinking = options.max_thinking_tokens if self.format.thinks else None
        if self._most_thinking is not None and not self.format.can_call_without_thinking:
            raise InvalidInput("max_thinking_tokens: This model's chat template cannot be held to this")
        is_told_not_to = bool(options.prefill) or (self._most_thinking == 0 and not options.forced_mode)
        may_think = self.format.thinks and not is_told_not_to
        self._only_answers = options.forced_mode is Mode.INSTANT or not (self.format.tools or may_think)
        self._after_thinking: TurnStart | None = None
        """How the present turn went on, if its thinking was sampled apart."""

    def start(self, mode: Mode | None, call: str | None, is_first: bool) -> TurnStart:
        prefill, self._prefill, self._after_thinking = self._prefill, "", None
        if prefill:
            return self.format.prefilled_start(prefill)
        if self._options.json_schema and self._only_answers:
            return TurnStart(self.format.answer_start(""), is_json=True)
        if call is not None:
            return self.format.call_start(call)
        if self._most_thinking == 0 and mode is None:
            return self.format.start_without_thinking()
        if self._most_thinking and mode in (None, Mode.REASONING):
            start = self.format.start(mode) if mode else self.format.start_with_thinking()
            return replace(start, thinking_tokens=self._most_thinking)
        return self.format.start(mode)

    def after_thinking(self, sample: GenerateResponse, start: TurnStart) -> TurnStart | None:
        if not self._goes_on_after(sample, start):
            return None
        is_json = bool(self._options.json_schema) and not self.format.tools
        self._after_thinking = replace(self.format.after_thinking(sample.text), is_json=is_json)
        return self._after_thinking

    def _goes_on_after(self, sample: GenerateResponse, start: TurnStart) -> bool:
        """Not if the model ended its turn in its thinking, or met another limit first."""
        has_thought = any(end in sample.text for end in self.format.thinking_ends)
        return bool(start.thinking_tokens) and (has_thought or len(sample.token_ids) >= start.thinking_tokens)

    def json_start(self, sample: GenerateResponse, turn: ParsedTurn) -> TurnStart | None:
        """The thinking is kept. A free answer only shows that the model calls no tool, and is written again."""
        if self._after_thinking:
            return replace(self._after_thinking, is_json=True, replaces_turn=True) if turn.answer else None
        has_thought = not self.format.tools and any(end in sample.text for end in self.format.thinking_ends)
        if not (turn.answer or has_thought):
            return None
        return TurnStart(self.format.answer_start(turn.reasoning), is_json=True, replaces_turn=True)

    def begin_reply(self) -> None:
        pass

    def begin_branch(self, written: Sequence[Segment]) -> None:
        pass

    def stop_strings(self, start: TurnStart) -> tuple[str, ...]:
        """The caller's reach the model only where all that it writes is the answer."""
        if start.is_json:
            return self._options.stop
        if self._only_answers or (self._after_thinking and not self.format.tools):
            return (*self.format.stop_strings, *self._options.stop)[:MAX_STOP_STRINGS]
        thinks_only = start.thinking_tokens or (self._options.json_schema and not self.format.tools)
        return (*self.format.stop_strings, *(self.format.thinking_ends if thinks_only else ()))

    def completed(self, request: TurnRequest, start: TurnStart) -> TurnRequest:
        most = min(request.max_tokens, start.thinking_tokens or request.max_tokens)
        return _constrained(replace(request, max_tokens=most), start, self._options)

    def stream(self, start: TurnStart) -> ReplyStream | None:
        if not (emit := self._options.on_event):
            return None
        return ReplyStream(
            None if start.is_json else self.format,
            start.markup,
            self._options.stop,
            lambda text, part: emit(TextDelta(text, part)),
            parts=("reasoning", "content") if start.is_json or not self._options.json_schema else ("reasoning",),
            prefill=start.prefill,
        )

    def read(self, sample: GenerateResponse, start: TurnStart) -> ParsedTurn:
        turn = _json_answer(sample) if start.is_json else self.format.read_turn(start.markup + sample.text)
        if start.prefill:
            return self.format.turn_of("", with_prefill(turn.content, start.prefill), turn.calls)
        if self._goes_on_after(sample, start):
            return replace(turn, mode=None)  # A call may yet follow.
        return replace(turn, mode=Mode.REASONING) if self._after_thinking and not turn.calls else turn

    def reasoning_in(self, sample: GenerateResponse, turn: ParsedTurn) -> str:
        return turn.reasoning

    def recorded_text(self, sample: GenerateResponse, turn: ParsedTurn) -> str:
        return sample.text

    def shortened(self, segments: Sequence[Segment], most_tokens: int) -> list[Segment]:
        if (fewer := without_older_results(self.messages)) == self.messages:
            return []
        self.messages = fewer
        return [self._policy.segment(Author.PROMPT, self.format.prompt(fewer))]

    def is_well_formed(self, mode: Mode, segments: Sequence[Segment], calls: Round) -> bool:
        return not any(call.error for call in calls)


class _ProviderTurns(_NativeTurns):
    """The provider renders the messages and reads the calls. The segments only record them, in a plain format."""

    def start(self, mode: Mode | None, call: str | None, is_first: bool) -> TurnStart:
        forced = "none" if mode is Mode.INSTANT else "required" if mode is Mode.AGENTIC else "auto"
        choice = forced if call is None else NAMED_TOOL + call if call else "required"
        return TurnStart(is_json=bool(self._options.json_schema), tool_choice=choice)

    def stop_strings(self, start: TurnStart) -> tuple[str, ...]:
        return () if self.format.tools else self._options.stop

    def completed(self, request: TurnRequest, start: TurnStart) -> TurnRequest:
        messages = tuple(self.format.with_instructions(without_replaced(self.messages)))
        conversation = Conversation.model_construct(messages=messages, tools=self.format.tools)
        return replace(super().completed(request, start), conversation=conversation, tool_choice=start.tool_choice)

    def read(self, sample: GenerateResponse, start: TurnStart) -> ParsedTurn:
        assert isinstance(sample, ChatReply)
        inline, content = split_thinking(sample.text)
        return self.format.turn_of(inline or sample.thinking.strip(), content.strip(), sample.tool_calls)

    def recorded_text(self, sample: GenerateResponse, turn: ParsedTurn) -> str:
        said = Message(role=Role.ASSISTANT, content=turn.content, reasoning=turn.reasoning, tool_calls=turn.calls)
        return self.format.reply_text(said)
