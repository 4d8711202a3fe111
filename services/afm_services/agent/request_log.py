"""Stores the requests of the projects that ask for it, and passes their feedback on."""

import asyncio
import logging
import uuid

from afm.core.errors import AfmError, Conflict, NotFound
from afm.ports.agent import AskRequest, AskResponse
from afm.ports.requests import KeepRequestRequest, PutFeedbackRequest, Requests

_STORE_SECONDS = 2

logger = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, requests: Requests, projects: bool | tuple[str, ...]) -> None:
        self._requests, self._projects = requests, projects
        self._failing = False

    async def keep(self, request: AskRequest, reply: AskResponse) -> AskResponse:
        """Gives the reply an id once it is stored. If the store fails, the reply is returned without one."""
        if request.store is False or not self._keeps(request.project):
            return reply
        kept = KeepRequestRequest(
            project=request.project,
            id=request.id or uuid.uuid4().hex,
            user=request.user,
            model=reply.model,
            trajectory=reply.trajectory,
        )
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                await self._requests.keep_request(kept)
        except (AfmError, TimeoutError) as error:
            if not self._failing:
                logger.warning("Requests are answered and not stored, until the store takes them again: %r", error)
            self._failing = True
            return reply
        self._failing = False
        return reply.model_copy(update={"id": kept.id})

    async def put_feedback(self, request: PutFeedbackRequest) -> None:
        try:
            await self._requests.put_feedback(request)
        except NotFound:
            if self._keeps(request.project):
                raise
            raise Conflict(
                f"Feedback needs a stored request, and AFM_STORE_REQUESTS is off for project {request.project!r}"
            ) from None

    def _keeps(self, project: str) -> bool:
        return self._projects if isinstance(self._projects, bool) else project in self._projects
