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

METERED = {"Ask", "AskStream", "Generate", "GenerateStream"}
_PAUSE_SECONDS = 0.5
_CLOSING_SECONDS = 4
_CHARACTERS_IN_A_TOKEN = 4

logger = logging.getLogger(__name__)


def cost_after(result: object, before: float, prices: Prices) -> float:
    """Of a call that has given one more result. Until its last, a stream's is estimated, since it may be cut short."""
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

    def charge(self, account: KeyUsage, dollars: float) -> None:
        account.unreported_dollars += dollars
        if account not in self._reporting:
            self._reporting[account] = asyncio.create_task(self._report(account))

    async def aclose(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._reporting.values()), _CLOSING_SECONDS)
        for account in self._reporting:
            logger.warning("The store did not hear of $%g spent by %s", account.unreported_dollars, account.key.id)

    async def _report(self, account: KeyUsage) -> None:
        while dollars := account.unreported_dollars:
            with suppress(AfmError):
                account.key = await self._access.charge_key(ChargeKeyRequest(id=account.key.id, dollars=dollars))
                account.unreported_dollars -= dollars
            await asyncio.sleep(_PAUSE_SECONDS)
        del self._reporting[account]
