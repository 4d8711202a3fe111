"""Sampled tokens a second on RL's kind of work: the embedded engine against transformers' batched `generate`, and vLLM.

A group is 12 rollouts of one 256-token prompt. Each samples three turns of 32 tokens, with 64 tokens of its own
observation between turns. The engine and vLLM are reached through `afm serve model`, and no side stops early.

vLLM compiles the model, which needs g++ and takes minutes. `AFM_VLLM_ARGUMENTS` gives it other arguments, such as
`--enforce-eager --block-size 32`. It is the CPU build, so `--device cuda` leaves it out.
"""

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from afm.client.connection import connect
from afm.core.concurrency import gather_or_cancel
from afm.core.habits import Limits
from afm.ports.model import DescribeModelRequest, GenerateRequest, Model
from afm.ports.store import Kind
from afm.recipe.agent import AgentSpec
from afm.runtime.settings import Settings
from afm_cli.host.platform import open_platform
from afm_trainers.training.devices import dtype_for
from afm_trainers.training.pretrained import write_pretrained_model
from benchmarks.harness import median_rates, print_comparison
from infra import vllm_cpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLOUTS, PROMPT_TOKENS, TURNS, TURN_TOKENS, OBSERVATION_TOKENS = 12, 256, 3, 32, 64
SAMPLED = ROLLOUTS * TURNS * TURN_TOKENS
ROUNDS = 3
GPU_CACHE_MIB = 4096  # Holds a whole group of a larger model, as `generate` does.
# vLLM's fastest here. Its usual blocks of 128 tokens would compute three quarters more of these prompts.
VLLM_ARGUMENTS = "--block-size 32"


def group(seed: int) -> tuple[list[int], list[list[list[int]]]]:
    """A prompt, and each rollout's observations. A new seed shares nothing with what is cached."""
    draw = partial(random.Random(seed).choices, range(1000, 30_000))
    return draw(k=PROMPT_TOKENS), [[draw(k=OBSERVATION_TOKENS) for _ in range(TURNS)] for _ in range(ROLLOUTS)]


async def on_service(models: Model, checkpoint: str, seeds: "count[int]") -> int:
    prompt, observations = group(next(seeds))

    async def rollout(own: Sequence[list[int]]) -> int:
        tokens, sampled = list(prompt), 0
        for observation in own:
            turn = await models.generate(
                GenerateRequest(model=checkpoint, token_ids=tuple(tokens), max_tokens=TURN_TOKENS)
            )
            tokens += [*turn.token_ids, *observation]
            sampled += len(turn.token_ids)
        return sampled

    assert sum(await gather_or_cancel(map(rollout, observations))) == SAMPLED
    return SAMPLED


async def on_transformers(model: Any, seeds: "count[int]", keep_cache: bool) -> int:
    prompt, observations = group(next(seeds))
    tokens = torch.tensor([prompt] * ROLLOUTS, device=model.device)
    cache = transformers.DynamicCache(config=model.config) if keep_cache else None
    for turn in range(TURNS):
        options = {"max_new_tokens": TURN_TOKENS, "do_sample": True, "top_k": 0, "past_key_values": cache}
        tokens = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        tokens = torch.cat([tokens, tokens.new_tensor([own[turn] for own in observations])], dim=1)
    assert tokens.shape[1] == PROMPT_TOKENS + TURNS * (TURN_TOKENS + OBSERVATION_TOKENS)
    return SAMPLED


def write_endless_model(folder: Path, model: str, precision: torch.dtype) -> None:
    write_pretrained_model(folder, model, precision)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        values = json.loads((folder / name).read_bytes())
        (folder / name).write_text(json.dumps(values | {key: None for key in values if key.startswith("eos_token")}))
    AgentSpec(limits=Limits(context_length=1024)).habits().save(folder)


@asynccontextmanager
async def model_service(home: Path, checkpoint: str, backend: str, device: str) -> AsyncIterator[tuple[Model, int]]:
    command = [
        sys.executable,
        "-m",
        "afm_cli",
        "serve",
        "model",
        "--backend",
        backend,
        "--port",
        "0",
        "--home",
        str(home),
    ]
    settings = {f"AFM_{name.upper()}": value for name, value in vllm_cpu.SETTINGS.items()}
    arguments = os.environ.get("AFM_VLLM_ARGUMENTS", VLLM_ARGUMENTS)
    settings["AFM_VLLM_ARGUMENTS"] = f"{arguments} --dtype {str(dtype_for('auto', device)).removeprefix('torch.')}"
    own = vllm_cpu.VARIABLES | settings if device == "cpu" else {"AFM_ENGINE_CACHE_MIB": str(GPU_CACHE_MIB)}
    variables = os.environ | own | {"AFM_DEVICE": device}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        try:
            assert process.stdout is not None
            async with connect(process.stdout.readline().split()[-1]) as services:
                await services.model.describe_model(DescribeModelRequest(model=checkpoint))
                yield services.model, process.pid
        finally:
            process.terminate()


def peak_mib(pid: int) -> int:
    """The high-water marks of a process and its children, added up."""
    family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    marks = (re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{member}/status").read_text()) for member in family)
    return sum(int(kib) for found in marks for kib in found) // 1024


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default=MODEL, help="another model, on the hub or in a folder")
    parser.add_argument("--without-vllm", action="store_true", help="leaves vLLM out")
    given = parser.parse_args()
    precision, backends = dtype_for("auto", given.device), {"engine": "embedded"}
    backends |= {"vllm": "vllm"} if given.device == "cpu" and not given.without_vllm else {}
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder:
        write_endless_model(Path(folder), given.model, precision)
        async with open_platform(Settings(home=Path(home), address=""), "default") as platform:
            checkpoint = await platform.artifacts.put(Path(folder), Kind.CHECKPOINT)
        plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto").to(given.device)
        async with AsyncExitStack() as stack:
            services = {
                name: await stack.enter_async_context(model_service(Path(home), checkpoint, backend, given.device))
                for name, backend in backends.items()
            }
            sides = {name: partial(on_service, models, checkpoint, count()) for name, (models, _) in services.items()}
            sides["transformers"] = partial(on_transformers, plain, count(), keep_cache=False)
            sides["transformers_keeping_its_cache"] = partial(on_transformers, plain, count(), keep_cache=True)
            print(f"Warming up in {precision}: {await median_rates(sides, rounds=1)}", flush=True)
            rates = await median_rates(sides, ROUNDS)
            peaks = {name: peak_mib(pid) for name, (_, pid) in services.items()}
    ours, peer = rates.pop("engine"), rates.pop("transformers")
    more = {name: round(rate, 1) for name, rate in rates.items()} | {"peak_mib": peaks["engine"]}
    if "vllm" in rates:
        more |= {"ratio_to_vllm": round(ours / rates["vllm"], 2), "vllm_peak_mib": peaks["vllm"]}
    print_comparison(ours, peer, **more)


if __name__ == "__main__":
    asyncio.run(main())
