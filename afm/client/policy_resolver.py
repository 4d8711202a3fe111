"""Finds the policy that a model's reference names at this moment."""

from collections.abc import Mapping
from functools import partial

from afm.client.chat.policy import ChatPolicy
from afm.client.served_policy import ServedPolicy
from afm.core.errors import NotFound
from afm.core.lru_cache import AsyncLruCache
from afm.core.records import CHAT, validated
from afm.ports.policy import Policy
from afm.ports.services import Services
from afm.ports.store import ResolveModelRequest
from afm.runtime.settings.models import ChatModelSettings

_KEPT_TOKENIZERS = 8


class PolicyResolver:
    def __init__(self, services: Services, chat_models: Mapping[str, ChatModelSettings]) -> None:
        self._store = services.store
        self._served = AsyncLruCache(partial(ServedPolicy.load, services.model), _KEPT_TOKENIZERS)
        self._chats = {CHAT + name: ChatPolicy(CHAT + name, settings) for name, settings in chat_models.items()}

    @property
    def chat_names(self) -> list[str]:
        return list(self._chats)

    async def find(self, project: str, reference: str) -> tuple[str, Policy]:
        """With its lasting name: NAME:VERSION, or chat/NAME."""
        if reference.startswith(CHAT):
            if reference not in self._chats:
                entries = ", ".join(name.removeprefix(CHAT) for name in self._chats) or "none"
                raise NotFound(
                    f"AFM_CHAT_MODELS has no entry {reference.removeprefix(CHAT)!r}, which {reference} refers to; "
                    f"its entries are: {entries}"
                )
            return reference, self._chats[reference]
        wanted = validated(ResolveModelRequest, {"project": project, "reference": reference})
        version = await self._store.resolve_model(wanted)
        return version.reference, await self._served.get(project, version.checkpoint)

    async def aclose(self) -> None:
        for policy in self._chats.values():
            await policy.aclose()
