"""What drafted tokens gain in the embedded engine, from open text at temperature 1 to replies that copy.

Each case is sampled with and without drafts, from the same seeds, after its prompt has been read.
"""

import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from afm.core.concurrency import gather_or_cancel
from afm.core.trajectory import Sampling
from afm.ports.model import GenerateRequest
from afm.runtime.processes.openmp import release_openmp_threads
from afm_services.model.engine.engine import Engine, EngineOptions
from afm_trainers.training.devices import dtype_for
from afm_trainers.training.pretrained import write_pretrained_model
from benchmarks.harness import data_files

TEXT_MODEL, CALLING_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
REPLY_TOKENS, BFCL_TASKS = 64, 3
OPEN_QUESTIONS = ("Write a story about a lighthouse keeper.", "Why do leaves change colour in autumn?")
COPYING = (
    "Repeat this text exactly: The committee met on Tuesday to review the budget for the new library. After a long "
    "discussion, the members agreed to postpone the decision until the architect had revised the plans."
)


@dataclass(frozen=True)
class Case:
    prompts: Sequence[Mapping[str, Any]]
    """Arguments of the chat template."""
    rollouts: int
    temperature: float


def asking(*questions: str) -> list[dict[str, Any]]:
    return [{"conversation": [{"role": "user", "content": question}]} for question in questions]


def bfcl_prompts(file: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, random.Random(0).sample(file.read_bytes().splitlines(), BFCL_TASKS))
    return [
        {"conversation": row["question"][0], "tools": [{"type": "function", "function": f} for f in row["function"]]}
        for row in rows
    ]


async def compare(engines: Mapping[str, Engine], tokenizer: Any, case: Case) -> dict[str, float]:
    seconds: dict[str, float] = dict.fromkeys(engines, 0.0)
    rows: Counter[str] = Counter()
    sampling, differing = Sampling(temperature=case.temperature, top_p=1), 0
    for prompt in case.prompts:
        tokens = tokenizer.apply_chat_template(**prompt, add_generation_prompt=True, return_dict=False)
        requests = [
            GenerateRequest(token_ids=tokens, max_tokens=REPLY_TOKENS, sampling=sampling, seed=seed)
            for seed in range(case.rollouts)
        ]
        replies = []
        for side, engine in engines.items():
            await engine.generate(GenerateRequest(token_ids=tokens, max_tokens=1))
            began, computed = time.perf_counter(), engine.computed_tokens
            replies.append([sample.token_ids for sample in await gather_or_cancel(map(engine.generate, requests))])
            seconds[side] += time.perf_counter() - began
            rows[side] += engine.computed_tokens - computed
        differing += sum(plain != drafted for plain, drafted in zip(*replies, strict=True))
    return {
        "speed": round(seconds["plain"] / seconds["drafts"], 2),
        "rows_computed": round(rows["drafts"] / rows["plain"], 2),
        "differing_replies": differing,
    }


async def run_cases(model: str, cases: Mapping[str, Case]) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        write_pretrained_model(Path(folder), model, dtype_for("auto", "cpu"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        engines = {
            "plain": Engine(Path(folder), EngineOptions(2048, device="cpu", drafts=False)),
            "drafts": Engine(Path(folder), EngineOptions(2048, device="cpu")),
        }
        release_openmp_threads()
        results = {}
        for name, case in cases.items():
            results[name] = await compare(engines, tokenizer, case)
            print(f"{name}: {results[name]}", flush=True)
        return results


async def main() -> None:
    text_cases = {
        "open_text_group": Case(asking(*OPEN_QUESTIONS), 12, 1),
        "open_text_alone": Case(asking(*OPEN_QUESTIONS), 1, 1),
        "copying_alone": Case(asking(COPYING), 1, 0),
    }
    results = await run_cases(TEXT_MODEL, text_cases)
    if files := data_files("BFCL_v4_simple_python.json", "BFCL_v4_parallel.json"):
        one, several = map(bfcl_prompts, files)
        calling_cases = {
            "one_call_group": Case(one, 12, 1),
            "one_call_alone": Case(one, 1, 0),
            "several_calls_group": Case(several, 12, 1),
            "several_calls_alone": Case(several, 1, 0),
        }
        results |= await run_cases(CALLING_MODEL, calling_cases)
    print(json.dumps(results))


if __name__ == "__main__":
    asyncio.run(main())
