"""Answers one rollout's calls, holds it to its limits, and knows whose fault it was if it went wrong."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from afm.agent.asking import check_schemas, options_for, prompt_count, response_to
from afm.agent.context_shortening import size_of
from afm.agent.environment import EpisodeEnvironment, ToolExecutor
from afm.agent.options import EpisodeOptions, Event
from afm.agent.recording.attempts import Attempt, Attempts
from afm.agent.recording.branches import branches_of
from afm.agent.recording.call_environment import CallEnvironment
from afm.agent.recording.exchanges import Exchange, run_exchange
from afm.agent.recording.matching import digests_of
from afm.core.cost import Usage, billed_usage, usage_of
from afm.core.errors import Forbidden, InvalidInput, Outage
from afm.core.messages import Conversation, Message, Role
from afm.core.offload import offloaded
from afm.core.records import CHAT, seed_of
from afm.core.rollouts import MAX_RECORDED_ITEMS, MAX_RECORDED_TOKENS, RolloutLimits
from afm.core.trajectory import Author, Branch, Mode, SamplingChanges, Segment, StopReason, Trajectory
from afm.ports.agent import AskRequest, AskResponse
from afm.ports.policy import Policy

MAX_FAILED_CALLS = 20
"""Of ours. The program's clock stops during a call, so nothing else would end one that tries again for ever."""

_ASKED_OTHERWISE = {
    *("mode", "sampling", "seed", "max_output_tokens", "max_thinking_tokens"),
    *("tool_choice", "json_schema", "stop", "prefill"),
}
_UNRECORDED_STEPS = (
    "One of the program's calls acted on the environment, and was then given up or made again, so the record lacks "
    "those actions. Give its client more time. To repeat a call on purpose, send the header X-Stainless-Retry-Count: 0."
)


@dataclass(frozen=True)
class RecordedCall:
    conversation: Conversation
    """As the program sent it, with an environment's tools before its own."""
    reply: Message
    usage: Usage
    branch: int


_Answered = tuple[Attempt, Exchange, Conversation, Usage]


class Recorder:
    def __init__(
        self, policy: Policy, tools: ToolExecutor, options: EpisodeOptions, limits: RolloutLimits, *, trains: bool
    ) -> None:
        """`tools` run within the calls, and may be an environment.

        The options' sampling, if they have any, replaces the program's. With `trains` the model's own does if they
        have none, and tokens whose log-probs a trainer could not compute are recorded as forced.
        """
        self.requests = 0
        self.refusal = ""
        self.had_invalid_call = False
        self.usage = Usage()
        self.calls: tuple[RecordedCall, ...] = ()
        self.stopped = asyncio.Event()
        self.recorded_tokens = 0
        self._policy, self._options, self._limits, self._trains = policy, options, limits, trains
        self._replaces_sampling = trains or options.sampling is not None
        self._environment = EpisodeEnvironment.of(tools)
        self._has_environment_ended = False
        self._environments: dict[Attempt, CallEnvironment] = {}
        self._habits = options.habits or policy.habits
        self._most_tokens = limits.output_tokens or self._habits.limits.output_tokens
        self._attempts = Attempts()
        self._answered: list[_Answered] = []
        self._by_request: defaultdict[bytes, list[Exchange]] = defaultdict(list)
        self._sent: dict[bytes, Conversation] = {}
        self._extended: set[Exchange] = set()
        self._counted_calls = self._recorded_items = 0
        self._stop: tuple[StopReason, str] | None = None
        self._outage = ""
        self._started = time.monotonic()
        self.clock = _Clock(limits.seconds, self._run_out_of_time)

    async def answer(
        self, request: AskRequest, on_event: Callable[[Event], None] | None, retries: int | None = None, choice: int = 0
    ) -> AskResponse:
        """Raises InvalidInput for a bad request, Forbidden past a limit, and Outage. To cancel it gives the call up."""
        self.requests += 1
        try:
            with self.clock.paused():
                return await self._answer(request, on_event, retries, choice)
        except InvalidInput as error:
            self.refusal, self.had_invalid_call = str(error), True
            raise

    def note_refusal(self, detail: str) -> None:
        """Of a call that was refused before it came here."""
        self.requests += 1
        self.refusal, self.had_invalid_call = detail, True

    def note_outage(self, detail: str) -> None:
        """Of a failure that no later call can make good, since it is not known which call it hit."""
        self._outage = self._outage or detail
        self.stop(StopReason.OUTAGE, detail)

    def stop(self, reason: StopReason, detail: str = "") -> None:
        """No further call is answered. The first reason stands.

        Once the environment has ended the episode, nothing that the program then does is held against the model.
        """
        if not self._stop:
            is_over = self._has_environment_ended and reason is not StopReason.OUTAGE
            self._stop = (StopReason.ANSWERED, "") if is_over else (reason, detail)
            self._outage = self._outage or self._attempts.outage(reason)
            self.clock.end()
            self.stopped.set()

    def trajectory(self, question: str, answer: str) -> Trajectory:
        """Call it after `stop`."""
        assert self._stop is not None
        kept = [one for one in self._answered if not one[0].is_replaced or one[1] in self._extended]
        outage = self._outage or self._unrecorded_steps({attempt for attempt, *_ in kept}, self._stop[0])
        reason, detail = (StopReason.OUTAGE, outage) if outage else self._stop
        branches, places = branches_of([exchange for _, exchange, _, _ in kept])
        self.calls = tuple(
            RecordedCall(conversation, _given_to_the_program(exchange.reply), usage, place)
            for (_, exchange, conversation, usage), place in zip(kept, places, strict=True)
        )
        episodes = [exchange.episode for _, exchange, _, _ in kept]
        last = branches.pop() if branches else Branch()
        return Trajectory(
            question=question or (episodes[0].question if episodes else ""),
            model=self._policy.name,
            dialect=self._habits.dialect,
            tokenizer_fingerprint=self._policy.tokenizer_fingerprint,
            sampling=episodes[-1].sampling if episodes else self._options.sampling or self._habits.sampling,
            forced_mode=self._options.forced_mode,
            mode=max((one.mode for one in episodes if one.mode), key=list(Mode).index, default=None),
            **dict(last),
            earlier_branches=tuple(branches),
            tool_calls=tuple(call for one in episodes for call in one.tool_calls),
            answer=answer if reason is StopReason.ANSWERED else "",
            stop_reason=reason,
            stop_detail=detail,
            well_formed=reason is StopReason.ANSWERED and all(one.well_formed for one in episodes),
            seconds=time.monotonic() - self._started,
            sources=tuple({source.url: source for one in episodes for source in one.sources}.values()),
            shortened=any(one.shortened for one in episodes),
            environment=self._environment.name,
            program_tools=self._program_tools(kept),
        )

    def _unrecorded_steps(self, kept: set[Attempt], ending: StopReason) -> str:
        """A call that the model's own failure has cut short leaves it wrong."""
        lost = (one for one, environment in self._environments.items() if environment.has_stepped and one not in kept)
        return _UNRECORDED_STEPS if any(one.is_repeated or ending is StopReason.ANSWERED for one in lost) else ""

    def _program_tools(self, kept: Sequence[_Answered]) -> tuple[str, ...]:
        names = (
            tool.name
            for attempt, _, conversation, _ in kept
            for tool in conversation.tools
            if tool.name not in self._environments[attempt].tool_names
        )
        return tuple(dict.fromkeys(names))[:MAX_RECORDED_ITEMS] if self._environment.name else ()

    async def _answer(
        self, request: AskRequest, on_event: Callable[[Event], None] | None, retries: int | None, choice: int
    ) -> AskResponse:
        if request.samples > 1 or request.tools or request.corpus:
            raise InvalidInput("afm: A rollout's call takes none of samples, tools and corpus")
        environment = CallEnvironment(self._environment, request, MAX_RECORDED_TOKENS - self.recorded_tokens)
        request = environment.offered_in(request)
        conversation, policy = request.conversation, self._policy
        if request.count_only:
            self._refuse_if_stopped()
            return await prompt_count(request, policy.name, policy, self._habits)
        await check_schemas(request, policy.name.startswith(CHAT))
        digests = await offloaded(conversation.characters, digests_of, conversation)
        if before := self._sent.get(digests.before_reply or b""):
            conversation = _sharing(conversation, before)
        self._require_room_for_a_call()
        options = self._options_for(request)
        asked = (digests.whole.hex(), request.model_dump_json(include=_ASKED_OTHERWISE), choice)
        with self._counted(), self._attempts.attempt(asked, retries) as attempt:
            self._environments[attempt] = environment
            # The seed follows from what is asked, so that the order in which parallel calls arrive changes nothing.
            seed = request.seed if options.seed is None and not self._replaces_sampling else options.seed
            seed = None if seed is None else seed_of(seed, asked, attempt.repetition)
            earlier = self._by_request.get(digests.before_reply or b"", [])[::-1]
            earlier.sort(key=self._extended.__contains__)
            options = replace(options, seed=seed, on_event=on_event)
            exchange, episode = await run_exchange(
                conversation, digests, earlier, policy, environment, options, trains=self._trains
            )
            self.usage += (billed := billed_usage(episode, options.prices))
            if episode.stop_reason is StopReason.OUTAGE:
                if environment.has_stepped:  # A retry would start on another state.
                    self.note_outage(episode.stop_detail)
                raise Outage(episode.stop_detail)
            response = await response_to(request, policy.name, policy, episode, usage_of(episode, options.prices))
            self._refuse_if_stopped()
        if any(segment.author is Author.MODEL for segment in episode.all_segments):
            self._answered.append((attempt, exchange, conversation, billed))
            self._sent[digests.whole] = conversation
            self._keep(exchange, digests.whole)
        else:  # The prompt did not fit, or was refused. The program may go on with another.
            self._counted_calls -= 1
            self.refusal = episode.stop_detail
        if episode.stop_reason is StopReason.CRASHED:  # The model has broken its environment.
            self.stop(StopReason.CRASHED, episode.stop_detail)
        self._has_environment_ended |= environment.is_done and episode.stop_reason is StopReason.ANSWERED
        self._stop_if_over_a_limit(episode)
        return response.model_copy(update={"trajectory": _for_the_reply(response.trajectory)})

    def _options_for(self, request: AskRequest) -> EpisodeOptions:
        """Each call is given what is left of the rollout's tokens and dollars."""
        usual, limits = self._options, self._habits.limits
        left = limits.model_copy(update={"output_tokens": self._tokens_left()})
        changed = replace(
            usual,
            forced_mode=self._forced_mode(request),
            habits=self._habits.model_copy(update={"limits": left}),
            max_cost=None if usual.max_cost is None else usual.max_cost - self.usage.full_cost,
        )
        request = request.model_copy(update={"sampling": SamplingChanges()}) if self._replaces_sampling else request
        return options_for(request, self._policy, changed)

    def _tokens_left(self) -> int:
        return self._most_tokens - self.usage.output_tokens

    def _forced_mode(self, request: AskRequest) -> Mode | None:
        """As in the agent loop, a call is forced once, and the other modes at each reply to the user."""
        mode, conversation = self._options.forced_mode, request.conversation
        if mode is Mode.AGENTIC:
            return mode if (conversation.tools or self._habits.tools.offered) and not self._answered else None
        is_free = request.tool_choice in ("auto", "none") and conversation.messages[-1].role is not Role.TOOL
        return mode if is_free else None

    def _keep(self, exchange: Exchange, request: bytes) -> None:
        parent, episode = exchange.parent, exchange.episode
        goes_on = parent is not None and parent not in self._extended
        self.recorded_tokens += size_of(episode.all_segments) + (
            size_of(parent.context) if parent and not goes_on else 0
        )
        if goes_on and not episode.earlier_branches:
            added, tools = (*exchange.asked, *episode.messages), 0
        else:
            added, tools = exchange.messages, len(episode.tools)
        self._recorded_items += tools + sum(1 + len(message.tool_calls) for message in added)
        if parent:
            self._extended.add(parent)
        if exchange.can_be_extended:
            self._by_request[request].append(exchange)

    def _require_room_for_a_call(self) -> None:
        if self._has_environment_ended:
            self.stop(StopReason.ANSWERED)
        elif self._counted_calls >= self._limits.calls:
            self.stop(StopReason.STEP_LIMIT, f"No answer in {self._limits.calls:,} calls.")
        elif self._tokens_left() <= 0:
            self._run_out_of_tokens()
        self._refuse_if_stopped()

    def _stop_if_over_a_limit(self, episode: Trajectory) -> None:
        left, most_dollars = self._tokens_left(), self._options.max_cost
        if left < 0 or (not left and episode.stop_reason is StopReason.TOKEN_LIMIT):
            self._run_out_of_tokens()
        elif most_dollars is not None and (
            self.usage.full_cost > most_dollars or episode.stop_reason is StopReason.COST_LIMIT
        ):
            self.stop(StopReason.COST_LIMIT, f"No answer for ${most_dollars:g}.")
        elif self.recorded_tokens > MAX_RECORDED_TOKENS or self._recorded_items > MAX_RECORDED_ITEMS:
            most = f"{MAX_RECORDED_TOKENS:,} tokens, and {MAX_RECORDED_ITEMS:,} messages, calls and tools"
            self.stop(StopReason.TOKEN_LIMIT, f"A rollout's branches hold at most {most}.")

    def _run_out_of_tokens(self) -> None:
        self.stop(StopReason.TOKEN_LIMIT, f"No answer in {self._most_tokens:,} sampled tokens.")

    def _run_out_of_time(self) -> None:
        self.stop(StopReason.TIME_LIMIT, f"The program ran for its {self._limits.seconds:g} seconds.")

    def _refuse_if_stopped(self) -> None:
        if self._stop:
            raise Forbidden(f"This rollout has ended. {self._stop[1]}".rstrip())

    @contextmanager
    def _counted(self) -> Iterator[None]:
        """A call that gets no reply does not count against the program."""
        self._counted_calls += 1
        try:
            yield
        except BaseException:
            self._counted_calls -= 1
            if self._attempts.outages >= MAX_FAILED_CALLS:
                self.stop(StopReason.OUTAGE, f"{MAX_FAILED_CALLS} of the program's calls got no reply.")
            raise


class _Clock:
    """Runs while no call is being answered."""

    def __init__(self, seconds: float, on_timeout: Callable[[], None]) -> None:
        self._loop, self._on_timeout = asyncio.get_running_loop(), on_timeout
        self._timer = self._loop.call_later(seconds, on_timeout)
        self._seconds_left, self._pauses = seconds, 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._pauses:
            self._seconds_left = self._timer.when() - self._loop.time()
            self._timer.cancel()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._timer = self._loop.call_later(self._seconds_left, self._on_timeout)

    def end(self) -> None:
        self._timer.cancel()
        self._pauses += 1


def _sharing(conversation: Conversation, before: Conversation) -> Conversation:
    """Each call repeats the conversation so far, of which one copy is kept."""
    start = before.messages
    if conversation.messages[: len(start)] != start or conversation.tools != before.tools:
        return conversation
    return before.model_copy(update={"messages": start + conversation.messages[len(start) :]})


def _given_to_the_program(last: Message) -> Message:
    """A call that ends on a tool's result has an empty reply."""
    return last if last.role is Role.ASSISTANT else Message(role=Role.ASSISTANT)


def _for_the_reply(episode: Trajectory) -> Trajectory:
    """Only what a route reads, so that the way back costs the same however long the conversation is."""

    def plain(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
        return tuple(
            Segment(author=one.author, text="" if one.author is Author.PROMPT else one.text) for one in segments
        )

    return episode.model_copy(
        update={
            "question": "",
            "segments": plain(episode.all_segments),
            "earlier_branches": (),
            "messages": episode.messages[episode.given_messages :],
            "given_messages": 0,
            "tools": (),
        }
    )
