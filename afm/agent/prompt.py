"""Makes an episode's prompt from a question of any length."""

from afm.core.habits import Habits
from afm.core.offload import offloaded
from afm.core.trajectory import Author, Segment
from afm.ports.policy import Policy

_CHARACTERS_TRIED_PER_TOKEN = 16


async def prompt_for(question: str, policy: Policy, habits: Habits) -> Segment:
    """Where the question's start alone is far over the context, only that is read, since no model will be shown it."""
    context_length = habits.limits.context_length

    async def prompt_of(text: str) -> Segment:
        prompt = await offloaded(len(text), habits.prompt, text, policy.escape)
        return await offloaded(len(prompt), policy.segment, Author.PROMPT, prompt)

    start = question[: _CHARACTERS_TRIED_PER_TOKEN * context_length]
    prompt = await prompt_of(start)
    return prompt if start == question or prompt.size > 2 * context_length else await prompt_of(question)
