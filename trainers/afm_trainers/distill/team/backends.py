"""What answers a role's prompt: a model, or a script."""

from dataclasses import dataclass
from typing import Protocol

from afm.client.chat.client import with_defaults_marked_unset
from afm.client.chat.policy import estimate_tokens
from afm.core.cost import Prices
from afm.core.trajectory import Author, Segment
from afm.ports.model import FinishReason
from afm.ports.policy import ChatReply, Policy, TurnRequest
from afm.recipe.distill import TeamSpec
from afm_trainers.distill.team.prompts import RolePrompt
from afm_trainers.distill.team.scripted import ScriptedTeacher

_MIN_BYTES_PER_TOKEN = 3
_FREE = Prices(input_per_thousand=0, output_per_thousand=0)


@dataclass(frozen=True)
class RoleReply:
    text: str
    input_tokens: int
    output_tokens: int
    cut_off: bool = False

    @property
    def segments(self) -> list[Segment]:
        sizes = {Author.PROMPT: self.input_tokens, Author.MODEL: self.output_tokens}
        return [Segment(author=author, token_count=size) for author, size in sizes.items()]


class RoleBackend(Protocol):
    name: str
    prices: Prices
    context_bytes: float
    """About how many bytes of a prompt its context holds."""

    async def generate(self, role_prompt: RolePrompt) -> RoleReply:
        """Raises Refused if its server will not take the prompt, and Outage if it fails."""


class ModelBackend:
    def __init__(self, name: str, policy: Policy, spec: TeamSpec, prices: Prices) -> None:
        self.name = name
        self.prices = prices
        self._policy = policy
        self._sampling = with_defaults_marked_unset(spec.sampling, TeamSpec.model_fields["sampling"].default)
        self._context_length = policy.habits.limits.context_length
        self._reply_tokens = min(spec.reply_tokens, self._context_length // 2)
        self.context_bytes = float((self._context_length - self._reply_tokens) * _MIN_BYTES_PER_TOKEN)

    async def generate(self, role_prompt: RolePrompt) -> RoleReply:
        policy, framing = self._policy, self._policy.habits.framing
        prompt = policy.segment(Author.PROMPT, framing.before + role_prompt.message(policy.escape) + framing.after)
        if (free := self._context_length - prompt.size) <= 0:
            return RoleReply("", 0, 0, cut_off=True)
        request = TurnRequest((prompt,), min(self._reply_tokens, free), self._sampling, (), role_prompt.seed)
        reply = await policy.write_turn(request)
        cut_off = reply.finish_reason is FinishReason.LENGTH
        if isinstance(reply, ChatReply):
            text = f"<think>{reply.thinking}</think>{reply.text}" if reply.thinking else reply.text
            return RoleReply(text, reply.input_tokens or prompt.size, reply.output_tokens, cut_off)
        return RoleReply(reply.text, prompt.size, len(reply.token_ids), cut_off)


class ScriptBackend:
    """Costs nothing. Its tokens are an estimate of what a model would read and write in its place."""

    prices = _FREE
    context_bytes = float("inf")

    def __init__(self, name: str, teacher: ScriptedTeacher) -> None:
        self.name = name
        self._teacher = teacher

    async def generate(self, role_prompt: RolePrompt) -> RoleReply:
        text = self._teacher.reply(role_prompt)
        return RoleReply(text, estimate_tokens(role_prompt.message()), estimate_tokens(text))
