"""Runs a snippet for an episode or a verifier, which would rather wait than be refused."""

from tenacity import AsyncRetrying, retry_if_exception_message, stop_after_delay, wait_random_exponential

from afm.agent.watchdog import LONGEST_WAIT_SECONDS
from afm.ports.sandbox import QUEUE_IS_FULL, ExecuteRequest, ExecuteResponse, Sandbox


async def execute_queued(sandbox: Sandbox, request: ExecuteRequest) -> ExecuteResponse:
    """Waits while the queue is full. Otherwise the number of concurrent episodes would decide which are scored."""
    async for attempt in AsyncRetrying(
        retry=retry_if_exception_message(match=f".*{QUEUE_IS_FULL}"),
        wait=wait_random_exponential(0.25, max=10),
        stop=stop_after_delay(LONGEST_WAIT_SECONDS),
        reraise=True,
    ):
        with attempt:
            result = await sandbox.execute(request)
    return result
