"""From a caller's request to an episode's options, and from the episode to the response.

A served model and a rollout both answer through these, so a program is trained on what it will be served.
"""

from dataclasses import replace

from afm.agent.answer_tokens import answer_tokens, without_top_logprobs
from afm.agent.options import EpisodeOptions, Event, TextDelta, check_options
from afm.agent.prompt import prompt_for
from afm.agent.strict_tools import check_strict_tools
from afm.core.concurrency import in_thread
from afm.core.cost import Usage
from afm.core.errors import InvalidInput
from afm.core.habits import Habits
from afm.core.messages import Message
from afm.core.trajectory import Mode, Segment, StopReason, Trajectory
from afm.ports.agent import AskRequest, AskResponse, AskStreamResponse, TextPart
from afm.ports.policy import Policy

WALL_SECONDS = 3000  # With the choice among samples, this stays within a call's deadline of an hour.


async def check_schemas(request: AskRequest, is_chat_model: bool) -> None:
    """These are the caller's mistakes. Met later, they would pass for outages, and cost money first."""
    if request.json_schema and not is_chat_model:
        from afm.text.json_grammar import grammar_of  # Only the services' extra brings its library.

        await in_thread(grammar_of, request.json_schema)
    if any(tool.strict for tool in request.conversation.tools):
        await in_thread(check_strict_tools, request.conversation.tools)


def options_for(request: AskRequest, policy: Policy, usual: EpisodeOptions) -> EpisodeOptions:
    """The usual options, with what the request changes. Raises InvalidInput for what cannot be honoured."""
    if request.top_logprobs is not None and not hasattr(policy, "tokenizer"):
        raise InvalidInput(f"top_logprobs: {policy.name} is a chat model, whose logprobs are not available")
    habits = usual.habits or policy.habits
    most = min(habits.limits.output_tokens, request.max_output_tokens or habits.limits.output_tokens)
    caps = (usual.max_cost, None if request.max_cost is None else request.max_cost / request.samples)
    if request.mode is Mode.REASONING and request.max_thinking_tokens == 0:
        raise InvalidInput("max_thinking_tokens: The reasoning mode needs thinking")
    options = replace(
        usual,
        forced_mode=request.mode if request.prefill else usual.forced_mode or request.mode,
        sampling=request.sampling.applied_to(usual.sampling or habits.sampling),
        habits=habits.model_copy(update={"limits": habits.limits.model_copy(update={"output_tokens": most})}),
        max_cost=min((cap for cap in caps if cap is not None), default=None),
        wall_seconds=WALL_SECONDS,
        tool_choice=request.tool_choice,
        json_schema=request.json_schema,
        stop=request.stop,
        top_logprobs=request.top_logprobs or 0,
        prefill=request.prefill,
        max_thinking_tokens=request.max_thinking_tokens,
    )
    check_options(request.conversation, policy, options)
    return options


async def response_to(request: AskRequest, name: str, policy: Policy, episode: Trajectory, usage: Usage) -> AskResponse:
    reply = AskResponse(
        answer=episode.answer,
        mode=episode.mode,
        stop_reason=episode.stop_reason,
        model=name,
        usage=usage,
        trajectory=episode,
        sources=episode.sources,
        candidates=(episode.answer,),
    )
    if request.top_logprobs is None or not (tokenizer := getattr(policy, "tokenizer", None)):
        return reply
    tokens = await in_thread(answer_tokens, episode, reply.message.content.removeprefix(request.prefill), tokenizer)
    return reply.model_copy(update={"answer_tokens": tokens, "trajectory": without_top_logprobs(episode)})


async def prompt_count(request: AskRequest, name: str, policy: Policy, habits: Habits) -> AskResponse:
    """The response to a request that is `count_only`."""
    prompt, reason = await prompt_for(request.conversation, policy, habits), StopReason.TOKEN_LIMIT
    return AskResponse(
        stop_reason=reason, model=name, usage=Usage(input_tokens=prompt.size), trajectory=Trajectory(stop_reason=reason)
    )


def as_stream_response(event: Event) -> AskStreamResponse:
    match event:
        case Mode():
            return AskStreamResponse(mode=event)
        case TextDelta():
            return AskStreamResponse(text=event.text, part=None if event.part == "raw" else TextPart(event.part))
        case Segment():
            return AskStreamResponse(segment=event)
        case Message():
            return AskStreamResponse(tool_result=event)
    return AskStreamResponse(tool_call=event)
