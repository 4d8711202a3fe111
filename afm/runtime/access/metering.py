"""Charges keys for tokens. No reply waits for that, and what the store cannot take yet is sent again."""

import asyncio
import logging
from contextlib import suppress

from afm.core.cost import Prices, usage_so_far
from afm.core.errors import AfmError
from afm.core.trajectory import Author, Segment
from afm.ports.access import Access, ChargeKeyRequest
from afm.ports.agent import AskResponse, AskStreamResponse
from afm.ports.model import GenerateResponse, GenerateStreamResponse
from afm.runtime.access.key_usage import KeyUsage

METERED = {"Ask", "AskStream", "Generate", "GenerateStream", "OpenRollout"}
_PAUSE_SECONDS = 0.5
_CLOSING_SECONDS = 4
_CHARACTERS_IN_A_TOKEN = 4

logger = logging.getLogger(__name__)


def cost_after(result: object, before: float, prices: Prices) -> float:
    """A call's cost after one more result. A stream may be cut short, so its cost is estimated as it goes."""
    per_token = prices.output_per_thousand / 1000
    match result:
        case (
            AskStreamResponse(result=AskResponse() as last) | GenerateStreamResponse(result=GenerateResponse() as last)
        ):
            return cost_after(last, before, prices)
        case AskResponse():
            return result.usage.cost
        case GenerateResponse():
            return len(result.token_ids) * per_token
        case GenerateStreamResponse():
            return before + len(result.token_ids) * per_token
        case AskStreamResponse(text=str(text)):
            return before + len(text) / _CHARACTERS_IN_A_TOKEN * per_token
        case AskStreamResponse(segment=Segment() as segment) if segment.author is not Author.MODEL:
            return before + usage_so_far([segment], (), prices).cost
    return before


class UsageMeter:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._reporting: dict[KeyUsage, asyncio.Task[None]] = {}

    def charge(self, key_usage: KeyUsage, dollars: float) -> None:
        key_usage.unreported_dollars += dollars
        if key_usage not in self._reporting:
            self._reporting[key_usage] = asyncio.create_task(self._report(key_usage))

    async def aclose(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._reporting.values()), _CLOSING_SECONDS)
        for key_usage in self._reporting:
            logger.warning("The store did not hear of $%g spent by %s", key_usage.unreported_dollars, key_usage.key.id)

    async def _report(self, key_usage: KeyUsage) -> None:
        while dollars := key_usage.unreported_dollars:
            with suppress(AfmError):
                key_usage.key = await self._access.charge_key(ChargeKeyRequest(id=key_usage.key.id, dollars=dollars))
                key_usage.unreported_dollars -= dollars
            await asyncio.sleep(_PAUSE_SECONDS)
        del self._reporting[key_usage]
