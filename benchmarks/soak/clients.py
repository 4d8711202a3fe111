"""The soak's clients, which record how each request ended and every write that was acknowledged."""

import asyncio
import os
import random
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import aiohttp

from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.toolbox import Toolbox
from afm.client.artifacts import ArtifactClient
from afm.client.bulk_upload import put_trajectories
from afm.client.paging import pages_of, stored_requests
from afm.core.errors import AfmError, Exhausted, Outage
from afm.core.habits import Habits
from afm.core.records import DEFAULT_PROJECT
from afm.core.tasks import Task
from afm.core.trajectory import StopReason, Trajectory, Verdict
from afm.ports.policy import Policy
from afm.ports.requests import ListRequestsRequest
from afm.ports.services import Services
from afm.ports.store import Kind, ListTrajectoriesRequest
from afm.sdk import AsyncClient
from afm_trainers.core.scoring import EpisodeScorer
from benchmarks.soak.stand_ins import TOOLS, StandIns

TIMEOUT_SECONDS = 120
_PAUSE_SECONDS = 3


class Violation(Exception):
    """What the platform promises never to do."""


@dataclass
class Clients:
    stand_ins: StandIns
    product: AsyncClient
    http: aiohttp.ClientSession
    trainer: Services
    artifacts: ArtifactClient
    policy: Policy
    habits: Habits
    endings: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    faults: Counter[str] = field(default_factory=Counter)
    slowest: float = 0.0
    requests: dict[str, str | None] = field(default_factory=dict)
    """By id, with the feedback that was acknowledged."""
    trajectories: dict[str, str] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    """By artifact, the seed of its bytes."""

    def mix(self) -> list[Callable[[random.Random], Awaitable[str]]]:
        shares = {self.ask: 25, self.chat: 20, self.sample: 10, self.evaluate: 30, self.record: 12, self.upload: 3}
        return [work for work, count in shares.items() for _ in range(count)]

    async def keep_working(self, work: Callable[[random.Random], Awaitable[str]], seed: int, until: float) -> None:
        rng = random.Random(seed)
        while (pause := rng.expovariate(1 / _PAUSE_SECONDS)) < until - time.monotonic():
            await asyncio.sleep(pause)
            started = time.monotonic()
            try:
                ending = await asyncio.wait_for(work(rng), TIMEOUT_SECONDS)
            except (Outage, aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                ending = "refused" if isinstance(error, Exhausted) else "outage"
                if any(status in str(error) for status in ("(INTERNAL)", "(UNKNOWN)", "(CANCELLED)")):
                    self.faults[f"{work.__name__}: {error}"[:200]] += 1
            except (AfmError, Violation, TimeoutError) as error:
                ending = "fault"
                self.faults[f"{work.__name__}: {error!r}"[:200]] += 1
            self.endings[work.__name__][ending] += 1
            self.slowest = max(self.slowest, time.monotonic() - started)

    async def ask(self, rng: random.Random) -> str:
        task = self.stand_ins.task(rng)
        reply = await self.product.ask(task.question, model="chat/m", tools=TOOLS)
        _require_right(task, reply.answer)
        if reply.id:  # An answer is still given while the store is down.
            self.requests[reply.id] = None
            await self.product.feedback(reply.id, right_answer=task.id)
            self.requests[reply.id] = task.id
        return "done"

    async def chat(self, rng: random.Random) -> str:
        task = self.stand_ins.task(rng)
        body = {"model": "chat/m", "messages": [{"role": "user", "content": task.question}], "afm": {"tools": TOOLS}}
        async with self.http.post("/v1/chat/completions", json=body) as response:
            if response.status not in (200, 429, 503):
                raise Violation(f"HTTP {response.status}: {await response.text()}")
            reply = await response.json()
        if not response.ok:
            raise (Exhausted if response.status == 429 else Outage)(reply["error"]["message"])
        _require_right(task, reply["choices"][0]["message"]["content"])
        if reply["afm"]["stored"]:
            self.requests[reply["id"]] = None
        return "done"

    async def sample(self, rng: random.Random) -> str:
        """From a real model with random weights, as a stream."""
        events = [event async for event in self.product.stream(f"Say {rng.random()}", model="tiny:1", store=False)]
        if not (result := events[-1].result) or result.stop_reason is StopReason.OUTAGE:
            raise Violation("A stream ended with neither a result nor a status")
        return "done"

    async def evaluate(self, rng: random.Random) -> str:
        task, tools = self.stand_ins.task(rng), Toolbox(self.trainer, self.habits.tools, run="soak")
        trajectory = await run_episode(task.question, self.policy, tools, EpisodeOptions(habits=self.habits))
        scored = await EpisodeScorer(self.trainer.reward, DEFAULT_PROJECT, "soak", "exact").with_verdict(
            task, trajectory
        )
        if scored.verdict is Verdict.WRONG:
            raise Violation(f"Scored as wrong: {scored.stop_detail or scored.text[-150:]}")
        return "done" if scored.verdict is Verdict.CORRECT else "unscored"

    async def record(self, rng: random.Random) -> str:
        answers = {uuid.uuid4().hex: rng.randbytes(500).hex() for _ in range(10)}
        batch = [
            Trajectory(id=key, run="soak", answer=text, stop_reason=StopReason.ANSWERED)
            for key, text in answers.items()
        ]
        await put_trajectories(self.trainer.store, DEFAULT_PROJECT, batch)
        self.trajectories |= answers
        return "done"

    async def upload(self, rng: random.Random) -> str:
        seed = int.from_bytes(os.urandom(8))
        with self.artifacts.scratch.folder() as folder:
            (folder / "file").write_bytes(_bytes_of(seed))
            self.files[await self.artifacts.put(folder, Kind.DATASET)] = seed
        return "done"

    def acknowledged(self) -> dict[str, int]:
        return {
            "requests": len(self.requests),
            "feedback": sum(feedback is not None for feedback in self.requests.values()),
            "trajectories": len(self.trajectories),
            "artifacts": len(self.files),
        }

    async def lost_writes(self) -> dict[str, int]:
        listed = stored_requests(self.trainer.requests, ListRequestsRequest(page_size=1000))
        kept = {one.id: one.feedback and one.feedback.right_answer async for one in listed}
        pages = pages_of(self.trainer.store.list_trajectories, ListTrajectoriesRequest(run="soak", page_size=1000))
        answers = {one.id: one.answer async for page in pages for one in page.trajectories}
        return {
            "requests": sum(
                key not in kept or feedback not in (None, kept[key]) for key, feedback in self.requests.items()
            ),
            "trajectories": sum(answers.get(key) != text for key, text in self.trajectories.items()),
            "artifacts": sum([not await self._is_whole(*file) for file in self.files.items()]),
        }

    async def _is_whole(self, artifact: str, seed: int) -> bool:
        with self.artifacts.scratch.folder() as folder:
            try:
                await self.artifacts.download(Kind.DATASET, artifact, folder)
            except AfmError:
                return False
            return (folder / "file").read_bytes() == _bytes_of(seed)


def _bytes_of(seed: int) -> bytes:
    """One in twenty is large enough to go to S3 in parts."""
    return random.Random(seed).randbytes(200_000 if seed % 20 else 9 * 2**20)


def _require_right(task: Task, answer: str) -> None:
    if answer not in task.answers:
        raise Violation(f"{task.id.rstrip('0123456789')} was answered with {answer!r}")
