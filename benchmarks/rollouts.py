"""Episodes a second when each runs freely, against a loop in which all take each turn together.

Both sides are the agent loop on the same engine, over gRPC, with the same tool latencies. The model has the
quickstart's size and random weights, so each turn is sampled for its cost and then read as a scripted call.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from afm.agent.dialects.a2fm import call_block
from afm.agent.dialects.base import ToolResult
from afm.agent.dialects.blocks import block
from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.toolbox import Toolbox
from afm.client.served_policy import ServedPolicy
from afm.core.concurrency import gather_or_cancel
from afm.core.habits import Limits, ToolName
from afm.core.trajectory import Author, Mode, Segment, Trajectory
from afm.ports.model import FinishReason, GenerateResponse
from afm.ports.policy import Policy, TurnRequest
from afm.ports.search import SearchRequest
from afm.ports.store import Kind
from afm.recipe.agent import AgentSpec
from afm.recipe.stages import ScratchSpec
from afm_trainers.base_model.from_scratch import write_scratch_model
from benchmarks.harness import own_platform, print_comparison

EPISODES, CALLS, TURN_TOKENS, ROUNDS = 64, 4, 32, 5
MEDIAN_SECONDS, SIGMA = 0.2, 1.0
HABITS = AgentSpec(instructions="", limits=Limits(context_length=1024)).habits()

Wait = Callable[[], Awaitable[object]]


class ScriptedPolicy:
    def __init__(self, policy: Policy, before_turn: Wait | None, sampling: bool = True) -> None:
        self.name, self.habits, self.tokenizer_fingerprint = policy.name, policy.habits, policy.tokenizer_fingerprint
        self._policy, self._before_turn, self._sampling = policy, before_turn, sampling

    def escape(self, text: str) -> str:
        return self._policy.escape(text)

    def segment(self, author: Author, text: str) -> Segment:
        return self._policy.segment(author, text)

    async def write_turn(self, request: TurnRequest) -> GenerateResponse:
        if self._before_turn:
            await self._before_turn()
        calls_made = sum(segment.author is Author.TOOL for segment in request.context)
        text = call_block(ToolName.SEARCH, query="otters") if calls_made < CALLS else block("answer", "Oban")
        scripted = {"text": text, "finish_reason": FinishReason.STOP_STRING}
        if not self._sampling:
            return GenerateResponse.model_validate({**scripted, "token_ids": range(TURN_TOKENS)})
        sample = await self._policy.write_turn(replace(request, max_tokens=TURN_TOKENS, stop=()))
        return sample.model_copy(update=scripted)


@dataclass(frozen=True, kw_only=True)
class SlowTools(Toolbox):
    latencies: list[float]
    before_call: Wait | None

    async def search(self, request: SearchRequest) -> ToolResult:
        if self.before_call:
            await self.before_call()
        await asyncio.sleep(self.latencies.pop())
        return ToolResult("Otters live in Oban.")


async def roll_out(
    policy: Policy, tools: Toolbox, seed: int, *, lockstep: bool, idle: bool = False
) -> list[Trajectory]:
    rng, together = random.Random(seed), asyncio.Barrier(EPISODES).wait if lockstep else None

    def episode(number: int) -> Awaitable[Trajectory]:
        latencies = [0 if idle else MEDIAN_SECONDS * rng.lognormvariate(0, SIGMA) for _ in range(CALLS)]
        slow = SlowTools(tools.services, tools.habits, latencies=latencies, before_call=together)
        options = EpisodeOptions(Mode.AGENTIC, seed=seed * EPISODES + number)
        return run_episode(f"Where is otter {number}?", ScriptedPolicy(policy, together, not idle), slow, options)

    trajectories = await gather_or_cancel(map(episode, range(EPISODES)))
    assert all(trajectory.answer and len(trajectory.tool_calls) == CALLS for trajectory in trajectories)
    return trajectories


async def main() -> None:
    async with own_platform() as platform:
        with platform.artifacts.scratch.folder() as folder:
            texts = ["Where is otter 1? Otters live in Oban.", *HABITS.forced_prefixes.values()] * 2
            write_scratch_model(folder, ScratchSpec(), HABITS, texts, torch.float32, seed=0)
            HABITS.save(folder)
            checkpoint = await platform.artifacts.put(folder, Kind.CHECKPOINT)
        policy = await ServedPolicy.load(platform.services.model, "default", checkpoint)
        run = partial(roll_out, policy, Toolbox(platform.services, HABITS.tools))
        await run(ROUNDS, lockstep=False)

        seconds, same = {False: 0.0, True: 0.0}, 0
        for seed in range(ROUNDS):
            sides = []
            for lockstep in seconds:
                started = time.perf_counter()
                sides.append(await run(seed, lockstep=lockstep))
                seconds[lockstep] += (took := time.perf_counter() - started)
                print(f"Round {seed}, {'lockstep' if lockstep else 'free'}: {took:.1f} s", flush=True)
            tokens = [[[part.token_ids for part in episode.segments] for episode in side] for side in sides]
            same += sum(ours == theirs for ours, theirs in zip(*tokens, strict=True))
        print(f"{same} of {ROUNDS * EPISODES} episodes have the same tokens on both sides")

        started = time.perf_counter()
        for seed in range(20):
            await run(seed, lockstep=False, idle=True)
        overhead = 1000 * (time.perf_counter() - started) / (20 * EPISODES * (CALLS + 1))
    print_comparison(*(ROUNDS * EPISODES / total for total in seconds.values()), loop_ms_per_step=round(overhead, 3))


if __name__ == "__main__":
    asyncio.run(main())
