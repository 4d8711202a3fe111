"""Proof that a checkpoint can be served: it is loaded, and samples tokens after its own prompt."""

from afm.client.served_policy import ServedPolicy
from afm.core.errors import AfmError, Conflict
from afm.core.trajectory import Author
from afm.ports.model import GenerateRequest, Model
from afm.ports.store import ModelVersion

_QUESTION = "What is 2 + 2?"
_TOKENS = 4


async def probe_answer(models: Model, project: str, version: ModelVersion) -> str:
    try:
        policy = await ServedPolicy.load(models, project, version.checkpoint)
        prompt = policy.segment(Author.PROMPT, policy.habits.prompt(_QUESTION)).token_ids
        fitting = prompt[_TOKENS - policy.habits.limits.context_length :]
        sample = await models.generate(
            GenerateRequest(project=project, model=version.checkpoint, token_ids=fitting, max_tokens=_TOKENS, seed=0)
        )
    except AfmError as error:
        raise type(error)(f"{version.reference} cannot be served: {error}") from None
    if not sample.token_ids:
        raise Conflict(f"{version.reference} cannot be served: it sampled no token")
    return sample.text
