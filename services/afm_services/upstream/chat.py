"""Any model behind an OpenAI-style chat completions route, as a provider."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, Field, SecretStr

from afm.runtime.troubles import REFUSED_KEY_SECONDS, KeyTrouble
from afm_services.upstream.caller import Outside

MAX_REPLY_TOKENS = 4096  # A reasoning model spends most of them unseen.
_FRAMING_TOKENS = 256


@dataclass(frozen=True)
class Prompt:
    instructions: str
    material: str
    """From users, pages and models. It has a message of its own."""


class _Message(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    message: _Message


class _Usage(BaseModel):
    prompt_tokens: int = Field(ge=0, lt=2**32)
    completion_tokens: int = Field(ge=0, lt=2**32)


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


def base_of(url: str) -> str:
    return url.rstrip("/").removesuffix("/chat/completions")


@dataclass
class ChatModel:
    name: str
    outside: Outside
    url: str
    model: str
    keys: Sequence[SecretStr]
    input_price: float
    output_price: float

    def highest_price(self, question: Prompt) -> float:
        """No tokenizer makes more tokens than there are bytes."""
        size = len((question.instructions + question.material).encode())
        return self._price(size + _FRAMING_TOKENS, MAX_REPLY_TOKENS)

    async def ask(self, question: Prompt, key: str) -> tuple[str, float]:
        """Sends no temperature, which some reasoning models refuse, and returns the text after any thinking."""
        messages = [
            {"role": "system", "content": question.instructions},
            {"role": "user", "content": question.material},
        ]
        reply = await self.outside.http.send(
            "POST",
            f"{base_of(self.url)}/chat/completions",
            self.outside.settings.chat_seconds,
            json={"model": self.model, "messages": messages, "max_completion_tokens": MAX_REPLY_TOKENS},
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )
        if reply.status == 429 and b"insufficient_quota" in reply.body:
            raise KeyTrouble("the key is out of credit", REFUSED_KEY_SECONDS)
        completion = reply.read(_Completion)
        usage = completion.usage
        price = self._price(usage.prompt_tokens, usage.completion_tokens) if usage else self.highest_price(question)
        return (completion.choices[0].message.content or "").rpartition("</think>")[2].strip(), price

    def _price(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.input_price + output_tokens * self.output_price) / 1000
