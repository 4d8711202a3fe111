"""One call to an OpenAI-style route for text or chat completions, streamed or not."""

import json
from collections.abc import AsyncGenerator
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
from pydantic import BaseModel

from afm.client.chat.errors import failure_of
from afm.runtime.http.errors import retry_after
from afm.runtime.http.session import as_provider_error, read_at_most, read_whole

ChunkT = TypeVar("ChunkT", bound=BaseModel)


async def completion_chunks(
    session: aiohttp.ClientSession, url: str, key: str, body: dict[str, Any], chunk_type: type[ChunkT], seconds: float
) -> AsyncGenerator[ChunkT]:
    """Each event of a stream, or the one reply. Closing it closes the connection, which stops the server's work.

    Raises the error that `failure_of` finds in a refusal, and ProviderError for any other failure.
    """
    headers = {"Accept": "application/json, text/event-stream", **({"Authorization": f"Bearer {key}"} if key else {})}
    timeout = aiohttp.ClientTimeout(seconds, sock_connect=30)
    with as_provider_error(seconds):
        async with session.post(url, json=body, headers=headers, timeout=timeout, allow_redirects=False) as response:
            if response.status != HTTPStatus.OK:
                wait = retry_after(response.headers.get("Retry-After", ""))
                raise failure_of(response.status, await read_at_most(response, 2**16), key, wait)
            if response.content_type != "text/event-stream":
                yield _read(await read_whole(response), chunk_type, key)
                return
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                    yield _read(data, chunk_type, key)


def _read(data: bytes, chunk_type: type[ChunkT], key: str) -> ChunkT:
    try:
        return chunk_type.model_validate(json.loads(data))  # Unlike pydantic's parser, it takes half a surrogate pair.
    except (ValueError, RecursionError):
        raise failure_of(HTTPStatus.OK, data, key) from None
