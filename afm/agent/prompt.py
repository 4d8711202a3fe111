"""Makes an episode's prompt from a question of any length, or from a conversation."""

from afm.agent.rendering import format_for, template_of
from afm.core.habits import Habits
from afm.core.messages import Conversation
from afm.core.offload import offloaded
from afm.core.trajectory import Author, Segment
from afm.ports.policy import Policy

_CHARACTERS_TRIED_PER_TOKEN = 16


async def prompt_for(question: str | Conversation, policy: Policy, habits: Habits) -> Segment:
    """Where the prompt's start alone is far over the context, only that is read, since no model will be shown it.

    Raises InvalidInput if the model's chat template refuses the conversation.
    """
    conversation, context_length = Conversation.of(question), habits.limits.context_length

    def render(shown: Conversation) -> str:
        return format_for(habits, template_of(policy), policy.escape, shown.tools).prompt(shown.messages)

    async def prompt_of(text: str) -> Segment:
        if conversation.is_bare:
            text = await offloaded(len(text), render, Conversation.of(text))
        return await offloaded(len(text), policy.segment, Author.PROMPT, text)

    whole = (
        conversation.question
        if conversation.is_bare
        else await offloaded(conversation.characters, render, conversation)
    )
    start = whole[: _CHARACTERS_TRIED_PER_TOKEN * context_length]
    prompt = await prompt_of(start)
    return prompt if start == whole or prompt.size > 2 * context_length else await prompt_of(whole)
