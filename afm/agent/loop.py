"""The agent loop. Serving, evaluation, RL rollouts and teachers all run this one function.

An episode acts on an environment, which runs its calls and may answer its replies. Tools that keep no state are the
simplest one.

An episode only ever appends segments. Unless it may be shortened, each turn's token ids extend the last turn's. Where a
chat template or the model's own summary rewrites what came before, a new branch starts, and the old one stays as it was
sampled.

Only the time that the model's code runs counts against an episode. How long a turn, a search or a page takes depends
on the load, so turns are bounded by their tokens, and a service that hangs is an outage.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from afm.agent.caller_tools import as_answer, with_call_errors
from afm.agent.context_shortening import fullest_context, size_of
from afm.agent.dialects.base import ParsedTurn, Round, ToolResult
from afm.agent.environment import EpisodeEnvironment, ToolExecutor
from afm.agent.episode_log import EpisodeLog, Stop
from afm.agent.formats import NextContext, TurnStart
from afm.agent.native.replies import Reply
from afm.agent.native.streaming import before_stop
from afm.agent.options import EpisodeOptions, Event, TextDelta, check_mode, check_options
from afm.agent.prompt import prompt_for
from afm.agent.strict_tools import check_strict_tools
from afm.agent.summarising import Summaries
from afm.agent.telemetry import traced_turn
from afm.agent.toolbox import CODE_SECONDS_LEFT
from afm.agent.transcript import results_of, with_ids
from afm.agent.turns import turns_for
from afm.agent.watchdog import watchdog
from afm.core.concurrency import gather_or_cancel, in_thread
from afm.core.errors import AgentFault, InvalidInput, Outage, Refused
from afm.core.habits import BUILT_IN_TOOLS, NATIVE, ToolName
from afm.core.messages import MAX_CONVERSATION_CHARACTERS, SUMMARISE, TOO_LONG, Conversation, Message, Role
from afm.core.offload import offloaded
from afm.core.records import seed_of
from afm.core.trajectory import Author, Mode, Segment, Source, StopReason, ToolCall, Trajectory
from afm.ports.model import FinishReason, GenerateResponse
from afm.ports.policy import NAMED_TOOL, ChatReply, Policy, TurnRequest

__all__ = ["EpisodeOptions", "Event", "TextDelta", "ToolExecutor", "check_mode", "check_options", "run_episode"]

STEPS_WITHOUT_TOOLS = 6

_MODE_WITHIN_CHARACTERS = 4000
_JAIL_START_SECONDS = 10

_Input = tuple[Segment, bool]
"""What the model reads next, and whether that is the whole context of a new branch."""


async def run_episode(
    question: str | Conversation, policy: Policy, tools: ToolExecutor, options: EpisodeOptions
) -> Trajectory:
    """Always ends with a stop reason: neither the model's failures nor an outage raise.

    A turn that calls the caller's tools ends the episode, as an answer does.
    """
    conversation = Conversation.of(question)
    check_options(conversation, policy, options)
    environment = EpisodeEnvironment.of(tools)
    episode = await offloaded(
        conversation.characters if conversation.tools else 0, _Episode, conversation, policy, environment, options
    )
    started = time.monotonic()
    answer, stop_reason, stop_detail = "", StopReason.ANSWERED, ""
    try:
        async with asyncio.timeout(options.wall_seconds):
            answer = await episode.run()
    except Stop as stop:
        stop_reason, stop_detail = stop.args
    except Refused as refusal:
        stop_reason, stop_detail = StopReason.REFUSED, str(refusal)
    except AgentFault as fault:
        stop_reason, stop_detail = StopReason.CRASHED, str(fault)
    except TimeoutError:
        waited = time.monotonic() - started
        stop_reason, stop_detail = StopReason.OUTAGE, f"The services were too slow: no answer in {waited:.0f} seconds"
    except Outage as outage:
        stop_reason, stop_detail = StopReason.OUTAGE, str(outage)
    has_ended = stop_reason is StopReason.ANSWERED
    return Trajectory(
        question=conversation.question,
        model=policy.name,
        dialect=episode.habits.dialect,
        tokenizer_fingerprint=policy.tokenizer_fingerprint,
        sampling=episode.sampling,
        forced_mode=options.forced_mode,
        mode=max(filter(None, (episode.mode, *episode.earlier_modes)), key=list(Mode).index, default=None),
        segments=tuple(episode.log.segments),
        tool_calls=episode.log.calls,
        answer=answer,
        stop_reason=stop_reason,
        stop_detail=stop_detail,
        well_formed=has_ended and await offloaded(_characters_in(episode.log.segments[1:]), episode.is_well_formed),
        seconds=time.monotonic() - started,
        sources=tuple(episode.sources.values()),
        shortened=episode.shortened,
        messages=tuple(episode.messages) if episode.keeps_messages else (),
        given_messages=len(conversation.messages) if episode.keeps_messages else 0,
        tools=conversation.tools,
        earlier_branches=tuple(episode.log.earlier_branches),
        environment=environment.name,
    )


def _characters_in(segments: Iterable[Segment]) -> int:
    return sum(len(segment.text) for segment in segments)


def _renamed(calls: Round, names: Mapping[str, str]) -> Round:
    return tuple(call.model_copy(update={"name": names[call.name]}) if call.name in names else call for call in calls)


class _Episode:
    def __init__(
        self, conversation: Conversation, policy: Policy, environment: EpisodeEnvironment, options: EpisodeOptions
    ) -> None:
        self.policy = policy
        self.environment = environment
        self.options = options
        self.habits = options.habits or policy.habits
        self.limits = self.habits.limits
        self.conversation = conversation
        self.caller_tools = {tool.name: tool for tool in conversation.tools if tool.name not in environment.tool_names}
        self.has_strict_tools = any(tool.strict for tool in self.caller_tools.values())
        self.log = EpisodeLog(self.limits, options)
        self.turns = turns_for(self.conversation, policy, self.habits, options)
        self.format = self.turns.format
        self.summaries = Summaries(conversation, policy, self.habits, self.turns, self.log)
        self.renders_messages = self.habits.dialect == NATIVE or self.summaries.are_offered
        self.keeps_messages = self.renders_messages or not conversation.is_bare or bool(environment.name)
        self.messages = list(conversation.messages)
        self.required_call = options.tool_choice.partition(NAMED_TOOL)[2] if options.forces_call else None
        """The tool that must be called next. An empty name allows any."""
        self.hands_back = False
        self.sampling = options.sampling or self.habits.sampling
        self.emit = options.on_event or (lambda event: None)
        self.mode: Mode | None = None
        self.earlier_modes: list[Mode] = []
        """Those of the replies that the user has answered. Each reply chooses its own."""
        self.was_well_formed = True
        self.shortened = False
        self.rounds_in_a_row = 0
        self.sources: dict[str, Source] = {}
        self.code_seconds = 0.0
        self.errors = 0

    async def run(self) -> str:
        start = await self._open()
        step = 0
        while (step := step + 1) <= self._max_steps():
            sample, turn = await self._take_turn(step, start)
            if self.mode is None:
                raise Stop(StopReason.BAD_FORMAT, "The model named no mode.")
            if turn.answer:
                if (said := await self.environment.reply(turn.answer)) is None:
                    return turn.answer
                if step < self.limits.steps:
                    await self._hear(said)
                    start = await self._start_turn(step + 1, is_first=True)
                continue
            if turn.plans_or_reflects:
                self.rounds_in_a_row = 0
            if turn.calls:
                if self.mode is not Mode.AGENTIC:
                    raise Stop(StopReason.BAD_FORMAT, f"The model called a tool in {self.mode} mode.")
                if all(call.name in self.caller_tools and not call.error for call in turn.calls):
                    self.log.rounds.append(turn.calls)
                    self.hands_back = True
                    return as_answer(turn.calls)
                # No one reads the last step's results, but in an environment its calls may still finish the task.
                if step < self._max_steps() or self.environment.name:
                    await self._call_tools(turn.calls)
                if self.environment.is_done:
                    return ""
            elif isinstance(sample, ChatReply) and sample.text.strip() and turn.answer is None:
                self._count_error()  # A chat model may end its message after any block, and go on in the next.
            else:
                raise Stop(StopReason.NO_ANSWER, "The model stopped without an answer or a tool call.")
            if step < self._max_steps():
                start = await self._start_turn(step + 1, is_first=False)
        raise Stop(StopReason.STEP_LIMIT, f"No answer in {self._max_steps()} steps.")

    async def _open(self) -> TurnStart:
        """A prompt that cannot fit is left out of the record, since no model reads it."""
        try:
            if self.has_strict_tools:
                await in_thread(check_strict_tools, self.conversation.tools)
            opening = [self.options.prompt or await prompt_for(self.conversation, self.policy, self.habits)]
        except InvalidInput as error:
            raise Refused(str(error)) from None
        forced, goes_on = self.options.forced_mode, self.turns.goes_on
        self._set_mode_once(forced or (Mode.AGENTIC if goes_on or self.options.forces_call else None))
        start = self.turns.start(None if goes_on else forced, self.required_call, is_first=not goes_on)
        if start.text:
            opening.append(self.policy.segment(Author.FORCED, start.text))
        if (size := size_of(opening)) >= (most := self.limits.context_length):
            taken = f"{size} tokens" + (" or more" if len(opening[0].text) < self.conversation.characters else "")
            raise Stop(StopReason.TOKEN_LIMIT, f"The prompt takes {taken}, and the context holds {most}.")
        for segment in opening:
            self.log.add_input(segment)
        return start

    async def _hear(self, text: str) -> None:
        """Shows the user's next message. A mode that forbids calls stays forced, and a forced call has been made."""
        assert self.mode is not None
        self.was_well_formed = await offloaded(_characters_in(self.log.segments[1:]), self.is_well_formed)
        said = Message(role=Role.USER, content=text)
        following = partial(self.format.after_reply, self.turns.messages, said)
        self._show(*await offloaded(_characters_in(self.log.segments), self._next_input, Author.PROMPT, following))
        self._add_messages([said])
        self.turns.begin_reply()
        self.earlier_modes.append(self.mode)
        self.mode = None if self.options.forced_mode is Mode.AGENTIC else self.options.forced_mode
        self.required_call = None

    async def _start_turn(self, step: int, is_first: bool) -> TurnStart:
        """A summary takes a step, so none is forced where no other would follow it."""
        may_force = (
            self.summaries.are_possible_in(self.mode) and self.required_call is None and step < self._max_steps()
        )
        if may_force and await offloaded(_characters_in(self.log.context), self.summaries.is_one_due):
            self.required_call = SUMMARISE
        self.summaries.begin_turn(self.required_call, is_first)
        start = self.turns.start(self.mode if is_first else None, self.required_call, is_first)
        self._force(start.text)
        return start

    async def _take_turn(self, step: int, start: TurnStart) -> tuple[GenerateResponse, ParsedTurn]:
        """Samples one turn and records it. Raises if it was cut off."""
        self._require_storable()
        if self.options.shorten and step > 1 and not self.summaries.are_possible_in(self.mode):
            await self._shorten(start)
        sample, turn = await self._sample(step, start)
        reasoning = self.turns.reasoning_in(sample, turn) if self.keeps_messages else ""
        if rest := self.turns.after_thinking(sample, start):
            self._force(rest.text)
            sample, turn = await self._sample(step, start := rest)
        if self.options.json_schema and not start.is_json and (json_start := self.turns.json_start(sample, turn)):
            if json_start.replaces_turn:
                self.log.take_back_turn(was_forced=bool(start.text))
            self._force(json_start.text)
            sample, turn = await self._sample(step, json_start)
            self._force("" if sample.finish_reason is FinishReason.LENGTH else self.turns.after_json)
        said = turn.content or turn.answer or ""
        content = before_stop(said, self.options.stop, len(start.prefill)).rstrip()
        is_cut_off = sample.finish_reason is FinishReason.LENGTH and (content == said or bool(turn.calls))
        calls = () if is_cut_off else turn.calls
        if calls and (self.caller_tools or self.required_call):
            offered = (*self.habits.tools.offered, *self.environment.tool_names)
            check = partial(with_call_errors, calls, offered, [*self.caller_tools.values()], self.required_call)
            calls = await in_thread(check) if self.has_strict_tools else check()
        if self.keeps_messages:
            calls = with_ids(calls, len(self.messages))
            self._add_messages([Message(role=Role.ASSISTANT, content=content, reasoning=reasoning, tool_calls=calls)])
        if is_cut_off:
            raise self.log.out_of_tokens()
        return sample, replace(turn, answer=turn.answer and content, calls=calls)

    def _require_storable(self) -> None:
        """Where observations replace one another, the context stays small while the record grows at every turn."""
        most = self.environment.max_earlier_tokens
        if sum(size_of(branch.segments) for branch in self.log.earlier_branches) > most:
            raise Stop(StopReason.TOKEN_LIMIT, f"The episode's earlier branches hold over {most:,} tokens.")
        if self.environment.name and sum(one.characters for one in self.messages) > MAX_CONVERSATION_CHARACTERS:
            raise Stop(StopReason.TOKEN_LIMIT, f"{TOO_LONG}.")

    def is_well_formed(self) -> bool:
        if not self.was_well_formed:
            return False
        if self.hands_back or (self.messages[-1].role is Role.TOOL and self.environment.is_done):
            return not any(call.error for call in self.log.calls)
        return self.mode is not None and self.turns.is_well_formed(self.mode, self.log.segments, self.log.calls)

    def _max_steps(self) -> int:
        if self.mode is None or self.earlier_modes:
            return self.limits.steps
        usual = self.limits.steps if self.mode is Mode.AGENTIC else STEPS_WITHOUT_TOOLS
        return min(self.limits.steps, self.options.steps.get(self.mode, usual))

    async def _sample(self, step: int, start: TurnStart) -> tuple[GenerateResponse, ParsedTurn]:
        room = self.log.room_for_a_turn()
        written, stream = "", self.turns.stream(start)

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
        request = TurnRequest(
            tuple(self.log.context), room, self.sampling, self.turns.stop_strings(start), seed, listener
        )
        async with watchdog(f"model {self.policy.name}", self.limits.seconds) as heard:
            sample = await traced_turn(self.policy, self.turns.completed(request, start))
        if listener and (rest := sample.text[len(written) :]):
            listener(rest)
        turn = await offloaded(len(sample.text), self.turns.read, sample, start)
        if stream:
            stream.send_up_to(Reply(turn.reasoning, turn.content))
        self._set_mode_once(turn.mode)
        self.log.add_sample(sample, self.turns.recorded_text(sample, turn))
        return sample, turn

    async def _shorten(self, start: TurnStart) -> None:
        if size_of(self.log.context) <= (most_tokens := fullest_context(self.limits.context_length)):
            return
        shorter = await offloaded(
            _characters_in(self.log.segments[1:]), self.turns.shortened, self.log.segments, most_tokens
        )
        if shorter and self.turns.shortens_by_branching:
            self.log.start_branch(shorter)
            self._force(start.text)
        elif shorter:
            self.log.context = shorter
        self.shortened = self.shortened or bool(shorter)

    async def _call_tools(self, written: Round) -> None:
        characters = sum(len(call.arguments_json) for call in (*self.log.calls, *written))
        calls = await offloaded(characters, self._checked, written)
        self.log.require_budget_for(calls=calls)
        self.log.rounds.append(calls)
        self.rounds_in_a_row += 1
        # A caller who brings tools and requires a call expects one to run, so the platform's do not count.
        if not all(call.error for call in calls) and (self.required_call or not self.caller_tools):
            self.required_call = None
        if self.keeps_messages:
            self.messages[-1] = self.messages[-1].model_copy(update={"tool_calls": calls})
        for call in calls:
            self.emit(call)
        if all(call.error for call in calls):
            self._count_error()
        results = await gather_or_cancel(map(self._result_of, calls))
        self.code_seconds += sum(result.code_seconds for result in results)
        if self.code_seconds >= self.limits.seconds:
            raise Stop(StopReason.TIME_LIMIT, f"The model's code ran for its {self.limits.seconds:g} seconds.")
        characters = sum(len(result.text) for result in results)
        characters += _characters_in(self.log.segments) if self.renders_messages else 0
        answers, shown = await offloaded(characters, self._shown_results, calls, results)
        written_so_far = self.summaries.reply_so_far()
        if shown:
            self._show(*shown)
        if self.keeps_messages:
            has_summarised = self.summaries.is_one_answered_by(answers)
            self._add_messages(answers)
            if shown and has_summarised:
                self.turns.begin_branch(written_so_far)
            for answer in answers if self.habits.dialect == NATIVE else ():
                self.emit(answer)
        for source in (source for result in results for source in result.sources):
            self.sources.setdefault(source.url, source)

    def _checked(self, written: Round) -> Round:
        # A call whose result the model no longer sees may be made again.
        shown = sum(segment.author is Author.TOOL for segment in self.log.context)
        earlier = self.log.rounds[len(self.log.rounds) - shown :]
        # A dialect's rules are for the built-in tools, so it must not take an environment's for one by its name.
        hidden = {name: f"environment/{name}" for name in self.environment.tool_names if name in BUILT_IN_TOOLS}
        now, *before = (_renamed(calls, hidden) for calls in (written, *earlier))
        settled = self.format.settle_calls(now, before, self.rounds_in_a_row)
        return tuple(map(self.environment.check, _renamed(settled, {new: old for old, new in hidden.items()})))

    async def _result_of(self, call: ToolCall) -> ToolResult:
        """Runs in a task of its own."""
        # One with an error reaches no service, so it is no sign that one is alive. An environment times its own.
        if call.error or call.name in self.environment.tool_names:
            return await self.environment.result_of(call)
        timeout, left = self.limits.seconds, self.limits.seconds - self.code_seconds
        if call.name == ToolName.CODE:
            CODE_SECONDS_LEFT.set(left)
            timeout += left + _JAIL_START_SECONDS
        async with watchdog(call.name, timeout):
            return await self.environment.result_of(call)

    def _shown_results(self, calls: Round, results: Sequence[ToolResult]) -> tuple[list[Message], _Input | None]:
        """The results as messages, if those are kept, and what the model reads next, unless the episode is over."""
        show = partial(self._show_as, calls, results)

        def size_with(texts: Sequence[str]) -> int:
            _, shown = show(texts)
            return 0 if shown is None else shown[0].size + (0 if shown[1] else size_of(self.log.context))

        texts = list(map(self.format.text_of, calls, results))
        return show(self.summaries.cut_to_fit(texts, size_with) if self.summaries.are_possible_in(self.mode) else texts)

    def _show_as(
        self, calls: Round, results: Sequence[ToolResult], texts: Sequence[str]
    ) -> tuple[list[Message], _Input | None]:
        messages = self.turns.messages
        answers = results_of(calls, texts) if self.keeps_messages else []
        for index in (index for index, result in enumerate(results) if result.transient):
            answers[index] = answers[index].model_copy(update={"transient": True})

        def following() -> NextContext:
            replaces = any(one.transient for one in answers) and sum(one.transient for one in (*messages, *answers)) > 1
            if replaces or self.summaries.is_one_answered_by(answers):
                return NextContext(self.format.prompt([*messages, *answers]), is_new_branch=True)
            return self.format.after_results(messages, texts)

        return answers, None if self.environment.is_done else self._next_input(Author.TOOL, following)

    def _next_input(self, author: Author, following: Callable[[], NextContext]) -> _Input:
        try:
            text, is_new_branch = following()
        except InvalidInput as error:
            raise Refused(str(error)) from None
        return self.policy.segment(Author.PROMPT if is_new_branch else author, text), is_new_branch

    def _show(self, segment: Segment, is_new_branch: bool) -> None:
        if is_new_branch:
            self.log.require_budget_for(segment)
            self.log.start_branch([segment])
        else:
            self.log.add_input(segment)

    def _add_messages(self, messages: Sequence[Message]) -> None:
        self.messages += messages
        self.turns.messages += messages

    def _count_error(self) -> None:
        self.errors += 1
        if self.errors >= self.limits.errors:
            raise Stop(StopReason.BAD_FORMAT, f"In {self.errors} turns the model made no call that could be run.")

    def _set_mode_once(self, mode: Mode | None) -> None:
        """The first mode stands, so a forced episode cannot classify its way to the tools."""
        if mode and not self.mode:
            self.mode = mode
            self.emit(mode)

    def _force(self, text: str) -> None:
        if text:
            self.log.add_input(self.policy.segment(Author.FORCED, text))
