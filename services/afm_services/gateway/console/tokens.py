"""Gives each of a trajectory's tokens its text, with the tokenizer that sampled it."""

import asyncio
from contextlib import suppress
from functools import lru_cache

from afm.core.concurrency import in_thread, until_cancelled
from afm.core.errors import Conflict, Corrupt, NotFound
from afm.core.trajectory import Segment, Trajectory
from afm.ports.store import Artifact, Kind
from afm.text.tokenizer import TOKENIZER_FILE, Tokenizer
from afm_services.gateway.console.artifacts import ArtifactReader

MAX_TOKENS = 100_000


async def token_texts(reader: ArtifactReader, trajectory: Trajectory, base: str) -> list[list[str]]:
    """For each segment of all branches. A list is empty without ids or a tokenizer that spell its text.

    `base` is the checkpoint that the trajectory's attempt started from, if there is one.
    """
    segments = trajectory.all_segments
    if 0 < sum(len(part.token_ids) for part in segments) <= MAX_TOKENS:
        with suppress(NotFound, Conflict, Corrupt):
            definition = await reader.file(await _checkpoint_of(reader, trajectory, base), TOKENIZER_FILE)
            tokenizer = await asyncio.to_thread(_parsed, definition)
            if tokenizer.fingerprint == trajectory.tokenizer_fingerprint:
                return await in_thread(lambda: [_token_texts_of(part, tokenizer) for part in segments])
    return [[] for _ in segments]


async def _checkpoint_of(reader: ArtifactReader, trajectory: Trajectory, base: str) -> Artifact:
    """A rollout names a policy that is long closed. It had the tokenizer of its run's base model."""
    try:
        return await reader.find(Kind.CHECKPOINT, trajectory.model)
    except NotFound:
        if not base:
            raise
    return await reader.find(Kind.CHECKPOINT, base)


@lru_cache(maxsize=2)
def _parsed(definition: bytes) -> Tokenizer:
    return Tokenizer(definition.decode())


def _token_texts_of(segment: Segment, tokenizer: Tokenizer) -> list[str]:
    decode = tokenizer.piecewise_decoder()
    texts = [decode([token]) for token in until_cancelled(segment.token_ids)]
    # A sampled segment's ids can run past its text, by the token that ends it.
    return texts if "".join(texts).startswith(segment.text) else []
