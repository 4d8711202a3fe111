"""Rollouts a second through the gateway, against the same turns sent straight to the model service.

The stand-in model computes nothing, and takes as long as a GPU would for each token. The direct side sends token ids
that were made beforehand. The proxy's side also opens and closes each rollout. Its gateway and agent service are those
of an `afm up`, and the recorder shares this process with the programs and the stand-in. Neither side streams.

A batch ends with its slowest rollout, whose start may be early or late in the queue, so the mean rollout is timed too.
A second part times each turn of one long rollout, with no wait for the model.
"""

import argparse
import asyncio
import copy
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from afm.agent.loop import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.client.connection import connect
from afm.client.rollout import open_rollout
from afm.client.served_policy import ServedPolicy
from afm.core.concurrency import gather_or_cancel
from afm.core.habits import Limits
from afm.core.rollouts import RolloutLimits
from afm.core.trajectory import Author, StopReason, Trajectory
from afm.ports.model import FinishReason, GenerateRequest, GenerateResponse, Model
from afm.recipe.agent import AgentSpec
from afm.runtime.grpc.server import Server
from afm.runtime.http.session import open_session
from benchmarks.harness import median_rates, print_comparison
from tests.support.chat_models import chat_template, our_tokenizer
from tests.support.command import afm_up
from tests.support.rollouts import QUESTION, TOOLS, calling

TEMPLATE = "qwen2_5"
TURN_TOKENS = (64, 192)
"""The fewest and the most that a turn takes the time of."""
REPLY, RESULT = "I will look at the weather in the next city.\n" + calling("Lima"), "Sun and a light wind. " * 20
HABITS = AgentSpec(dialect="native", limits=Limits(context_length=2**20, output_tokens=2**19)).habits()


class StandInModel:
    def __init__(self) -> None:
        self.token_seconds = 0.0
        self.turns: Counter[str] = Counter()
        ids = our_tokenizer(TEMPLATE).encode(f"{REPLY}<|im_end|>")
        self._reply = GenerateResponse(
            token_ids=ids, logprobs=(-0.5,) * len(ids), text=REPLY, finish_reason=FinishReason.END_OF_TEXT
        )

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        """A rollout's turn takes as long on both sides."""
        self.turns[request.model] += 1
        tokens = random.Random(f"{request.model}/{self.turns[request.model]}").randint(*TURN_TOKENS)
        await asyncio.sleep(tokens * self.token_seconds)
        return self._reply

    def __getattr__(self, name: str) -> None:
        """It has none of the model service's other RPCs."""


@dataclass(frozen=True)
class Turn:
    seconds: float
    request_bytes: int


@dataclass(frozen=True)
class Bench:
    model: Model
    policy: ServedPolicy
    tools: Toolbox

    async def by_proxy(self, turns: int, number: int) -> tuple[Trajectory, list[Turn]]:
        policy, timed = copy.copy(self.policy), []
        policy.name = str(number)
        messages: list[dict[str, Any]] = list(QUESTION)
        opening = open_rollout(policy, self.tools, EpisodeOptions(), RolloutLimits(calls=turns), trains=True)
        async with opening as rollout, open_session(proxied=False) as http:
            url, headers = f"{rollout.url}/v1/chat/completions", {"authorization": f"Bearer {rollout.key}"}
            for _ in range(turns):
                body, started = json.dumps({"messages": messages, "tools": TOOLS}).encode(), time.perf_counter()
                async with http.post(url, data=body, headers=headers, raise_for_status=True) as response:
                    reply = (await response.json())["choices"][0]["message"]
                timed.append(Turn(time.perf_counter() - started, len(body)))
                messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": RESULT}]
            trajectory = await rollout.close()
        assert trajectory.stop_reason is StopReason.ANSWERED, trajectory.stop_detail
        assert sum(segment.author is Author.MODEL for segment in trajectory.segments) == turns
        return trajectory, timed

    async def directly(self, prompts: list[tuple[int, ...]], number: int) -> None:
        for prompt in prompts:
            await self.model.generate(GenerateRequest(model=str(number), token_ids=prompt, max_tokens=1))


@asynccontextmanager
async def serving(stand_in: StandInModel, platform_address: str) -> AsyncIterator[Bench]:
    server = Server()
    server.add("model", stand_in)
    await server.start()
    try:
        async with connect(server.address) as remote, connect(platform_address) as services:
            policy = ServedPolicy(remote.model, "default", "", HABITS, our_tokenizer(TEMPLATE), chat_template(TEMPLATE))
            yield Bench(remote.model, policy, Toolbox(services, HABITS.tools))
    finally:
        await server.stop(0)


def prompts_in(trajectory: Trajectory) -> list[tuple[int, ...]]:
    prompts, context = [], tuple[int, ...]()
    for segment in trajectory.segments:
        if segment.author is Author.MODEL:
            prompts.append(context)
        context += segment.token_ids
    return prompts


def growth_of(turns: list[Turn]) -> float:
    """How much faster than its request a turn's cost grows, from the rollout's second quarter to its last."""
    quarter = len(turns) // 4
    costs = []
    for part in (turns[quarter : 2 * quarter], turns[-quarter:]):
        seconds = statistics.median(turn.seconds for turn in part)
        size = statistics.median(turn.request_bytes for turn in part)
        print(f"A request of {size / 1000:.0f} kB: {1000 * seconds:.1f} ms")
        costs.append(seconds / size)
    return costs[1] / costs[0]


def computed_seconds() -> float:
    """By this process and by `afm up`."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


async def main(options: argparse.Namespace, platform_address: str) -> None:
    stand_in, cpu_seconds = StandInModel(), {"proxy": 0.0, "direct": 0.0}
    means: dict[str, list[float]] = {"proxy": [], "direct": []}
    async with serving(stand_in, platform_address) as bench:
        prompts = prompts_in((await bench.by_proxy(options.turns, 0))[0])
        growth = growth_of((await bench.by_proxy(options.long_turns, 0))[1])
        stand_in.token_seconds = options.token_ms / 1000
        sides: dict[str, Callable[[int], Awaitable[object]]] = {
            "proxy": partial(bench.by_proxy, options.turns),
            "direct": partial(bench.directly, prompts),
        }

        async def timed(side: str, number: int, started: float) -> float:
            await sides[side](number)
            return time.perf_counter() - started

        async def play(side: str) -> float:
            stand_in.turns.clear()
            started, computed = time.perf_counter(), computed_seconds()
            seconds = await gather_or_cancel(timed(side, number, started) for number in range(options.rollouts))
            cpu_seconds[side] += computed_seconds() - computed
            means[side].append(statistics.fmean(seconds))
            print(f"{side}: {max(seconds):.1f} s, and {means[side][-1]:.1f} s for the mean rollout", flush=True)
            return float(options.rollouts)

        rates = await median_rates({side: partial(play, side) for side in sides}, options.rounds)
    calls = options.rounds * options.rollouts * options.turns
    print_comparison(
        rates["proxy"],
        rates["direct"],
        added_share=round(rates["direct"] / rates["proxy"] - 1, 3),
        added_share_of_mean=round(statistics.median(means["proxy"]) / statistics.median(means["direct"]) - 1, 3),
        added_cpu_ms_per_turn=round(1000 * (cpu_seconds["proxy"] - cpu_seconds["direct"]) / calls, 2),
        growth=round(growth, 2),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=256, help="How many run at once.")
    parser.add_argument("--turns", type=int, default=10, help="The calls of each.")
    parser.add_argument("--token-ms", type=float, default=25, help="The stand-in's milliseconds for each token.")
    parser.add_argument("--long-turns", type=int, default=200, help="The calls of the long rollout, at least 4.")
    parser.add_argument("--rounds", type=int, default=3, help="How often each side is timed.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, afm_up(Path(home)) as (_, address, _):
        asyncio.run(main(arguments, address))
