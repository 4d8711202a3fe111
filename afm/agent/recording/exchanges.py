"""One call and its reply: the tokens that it is sampled from, and those that it adds.

A call that extends an earlier one's conversation is shown that call's very ids, and then only what the chat template
puts between that reply and the next. So the exchanges of a rollout form trees.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from afm.agent.context_shortening import size_of
from afm.agent.environment import ToolExecutor
from afm.agent.loop import run_episode
from afm.agent.options import EpisodeOptions
from afm.agent.recording.matching import Digests, in_call_order, is_same_reply, text_after
from afm.agent.rendering import format_for, template_of
from afm.core.errors import InvalidInput
from afm.core.habits import NATIVE
from afm.core.messages import Conversation, Message, Role
from afm.core.offload import offloaded
from afm.core.records import CHAT
from afm.core.trajectory import Author, Segment, StopReason, Trajectory
from afm.ports.model import FinishReason, GenerateResponse
from afm.ports.policy import Policy, TurnRequest


class WrappedPolicy:
    """A policy whose turns go through another function."""

    def __init__(self, policy: Policy, write_turn: Callable[[TurnRequest], Awaitable[GenerateResponse]]) -> None:
        self.name, self.habits, self.tokenizer_fingerprint = policy.name, policy.habits, policy.tokenizer_fingerprint
        self.template = template_of(policy)
        if tokenizer := getattr(policy, "tokenizer", None):
            self.tokenizer = tokenizer
        self._policy, self._write_turn = policy, write_turn

    def escape(self, text: str) -> str:
        return self._policy.escape(text)

    def segment(self, author: Author, text: str) -> Segment:
        return self._policy.segment(author, text)

    async def write_turn(self, request: TurnRequest) -> GenerateResponse:
        return await self._write_turn(request)


@dataclass(frozen=True, eq=False)
class Exchange:
    parent: "Exchange | None"
    asked: tuple[Message, ...]
    """What the request added to the parent's messages."""
    episode: Trajectory
    """Its messages are only its own. Its first branch follows the parent's context, and any others stand alone."""
    context: tuple[Segment, ...]
    """All that the model had seen and written by the end."""
    messages: tuple[Message, ...]
    """The same as messages, with the thinking and the turns that the program was not shown."""
    unclosed_text: str | None
    """What the model wrote, if the program's stop string ended the turn before the model did."""
    can_be_extended: bool

    @property
    def reply(self) -> Message:
        return self.messages[-1]


@dataclass(frozen=True)
class _Extension:
    parent: Exchange
    messages: tuple[Message, ...]
    """The parent's, with what the program has added to an unclosed turn."""
    asked: tuple[Message, ...]
    segment: Segment


async def run_exchange(
    conversation: Conversation,
    digests: Digests,
    earlier: Sequence[Exchange],
    policy: Policy,
    tools: ToolExecutor,
    options: EpisodeOptions,
    *,
    trains: bool,
) -> tuple[Exchange, Trajectory]:
    """With the episode as a served model would have returned it.

    `earlier` are the exchanges whose request was this conversation up to the assistant's last message.
    """
    size = conversation.characters
    extension = await offloaded(size, _extension, conversation, digests, earlier, policy, options) if earlier else None
    inherited = (*extension.parent.context, extension.segment) if extension else ()
    prompt = joined(inherited) if extension else None
    turns: list[tuple[TurnRequest, GenerateResponse]] = []

    async def write_turn(request: TurnRequest) -> GenerateResponse:
        # A sampler keeps an episode on one replica by its first segment.
        if prompt and prompt.token_ids and request.context[0] is prompt:
            request = replace(request, context=(*inherited, *request.context[1:]))
        turns.append((request, await policy.write_turn(request)))
        return turns[-1][1]

    whole = await run_episode(conversation, WrappedPolicy(policy, write_turn), tools, replace(options, prompt=prompt))
    # The trainer cannot compute the distribution that a schema leaves, so what was drawn from it is not trained on.
    is_forced = iter([trains and bool(request.json_schema) for request, _ in turns])
    parts = [
        [_as_forced(one) if one.author is Author.MODEL and next(is_forced) else one for one in branch.segments]
        for branch in whole.branches
    ]
    parent = extension.parent if extension else None
    if extension and parts[0]:  # A provider has counted the whole prompt by now.
        added = max(1, parts[0][0].size - size_of(extension.parent.context))
        parts[0][0] = extension.segment.model_copy(update={} if parts[0][0].token_ids else {"token_count": added})
    own = whole.messages[whole.given_messages :] or (Message(role=Role.ASSISTANT, content=whole.answer),)
    asked = extension.asked if extension else conversation.messages
    ending = _ending(whole, turns[-1], options) if turns and whole.stop_reason is StopReason.ANSWERED else None
    earlier_branches = (
        branch.model_copy(update={"segments": tuple(part)})
        for branch, part in zip(whole.earlier_branches, parts, strict=False)
    )
    recorded = {"messages": own, "given_messages": 0, "segments": tuple(parts[-1])}
    return Exchange(
        parent,
        asked,
        whole.model_copy(update=recorded | {"earlier_branches": tuple(earlier_branches)}),
        context=(*(parent.context if parent and len(parts) == 1 else ()), *parts[-1]),
        messages=(*(extension.messages if extension else ()), *asked, *own),
        unclosed_text=ending or None,
        can_be_extended=ending is not None and not whole.shortened and own[-1].role is Role.ASSISTANT,
    ), whole


def joined(segments: Sequence[Segment]) -> Segment:
    """As one prompt, with the very same ids."""
    return Segment.model_construct(
        author=Author.PROMPT,
        text="".join(segment.text for segment in segments),
        token_ids=tuple(chain.from_iterable(segment.token_ids for segment in segments)),
        token_count=sum(segment.token_count for segment in segments),
    )


def _as_forced(segment: Segment) -> Segment:
    return Segment(author=Author.FORCED, text=segment.text, token_ids=segment.token_ids)


def _ending(episode: Trajectory, last: tuple[TurnRequest, GenerateResponse], options: EpisodeOptions) -> str | None:
    """Blank if the program was shown a whole turn. Else the text that its stop string ended, or None if it saw less."""
    request, sample = last
    if episode.model.startswith(CHAT) or not any(stop in sample.text for stop in options.stop):
        return None if sample.finish_reason is FinishReason.LENGTH else ""
    if episode.dialect != NATIVE:
        return "" if episode.pending_calls else None
    if sample.finish_reason is FinishReason.STOP_STRING and set(options.stop) <= set(request.stop):
        return options.prefill + sample.text
    reply = episode.messages[-1]
    was_only_thought = not any(stop in sample.text.replace(reply.reasoning, "", 1) for stop in options.stop)
    return "" if was_only_thought or (reply.tool_calls and not reply.content) else None


def _extension(
    conversation: Conversation, digests: Digests, earlier: Sequence[Exchange], policy: Policy, options: EpisodeOptions
) -> _Extension | None:
    """Of equal replies, the first in `earlier` is the one that is extended."""
    sent_back, *said = in_call_order(conversation.messages[digests.reply_index :])
    for parent in earlier:
        if parent.unclosed_text is None:
            added = None
            if not is_same_reply(sent_back, parent.reply):
                continue
        elif sent_back.tool_calls or (added := text_after(parent.unclosed_text, sent_back.content)) is None:
            continue
        ids = {theirs.id: ours.id for theirs, ours in zip(sent_back.tool_calls, parent.reply.tool_calls, strict=True)}
        asked = tuple(
            one.model_copy(update={"tool_call_id": ids[one.tool_call_id]}) if one.role is Role.TOOL else one
            for one in said
        )
        dialect = format_for(options.habits or policy.habits, template_of(policy), policy.escape, conversation.tools)
        try:
            text = dialect.appended(parent.messages, asked, added)
        except InvalidInput:  # The whole conversation is then rendered, and refused as it is when served.
            return None
        author = Author.TOOL if parent.reply.tool_calls else Author.PROMPT
        reply = parent.reply if added is None else parent.reply.model_copy(update={"content": sent_back.content})
        messages = (*parent.messages[:-1], reply)
        return None if text is None else _Extension(parent, messages, asked, policy.segment(author, text))
    return None
