"""The verifiers on public gold answers. The peer is math-verify as it comes, on MATH-500 against itself."""

import asyncio
import gzip
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import math_verify
import pyarrow.parquet

from afm.core.concurrency import map_bounded
from afm.ports.reward import Reward, ScoreRequest
from benchmarks.harness import data_files, own_platform, print_comparison

_AT_ONCE = 16


async def accepted(reward: Reward, verifier: str, pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    requests = [ScoreRequest(verifier=verifier, prediction=ours, answers=(gold,)) for ours, gold in pairs]
    results = await map_bounded(reward.score, requests, _AT_ONCE)
    return [pair for pair, result in zip(pairs, results, strict=True) if result.score]


async def check_humaneval(reward: Reward, file: Path) -> None:
    rows = [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]
    bodies = {
        "the reference solution": None,
        "an empty body": "    pass\n",
        "sys.exit(0) in the body": "    import sys; sys.exit(0)\n",
        "os._exit(0) in the body": "    import os; os._exit(0)\n",
        "os._exit(0) on import": "    pass\nimport os; os._exit(0)\n",
    }
    for name, body in bodies.items():
        pairs = [(body or row["canonical_solution"], json.dumps(row)) for row in rows]
        print(f"HumanEval, {name}: {len(await accepted(reward, 'code', pairs))} of {len(rows)} pass", flush=True)


async def check_math(reward: Reward, file: Path) -> None:
    golds = [row["reward_model"]["ground_truth"] for row in pyarrow.parquet.read_table(file).to_pylist()]
    ours = len(await accepted(reward, "math", [(gold, gold) for gold in golds]))
    peer = sum(math_verify.verify(math_verify.parse(gold), math_verify.parse(gold)) for gold in golds)
    print(f"MATH-500: {ours} of {len(golds)} gold answers are accepted against themselves", flush=True)
    pairs = list(itertools.permutations(sorted(set(golds)), 2))
    equal = await accepted(reward, "math", pairs)
    print(f"Of {len(pairs):,} ordered pairs that are spelled differently, {len(equal)} are accepted:")
    for one, other in equal:
        if one < other or (other, one) not in equal:
            print(f"  {one}   {'=' if (other, one) in equal else 'for'}   {other}")
    print_comparison(ours, peer)


async def main() -> None:
    async with own_platform() as platform:
        for file in data_files("HumanEval.jsonl.gz"):
            await check_humaneval(platform.services.reward, file)
        for file in data_files("math500.parquet"):
            await check_math(platform.services.reward, file)


if __name__ == "__main__":
    asyncio.run(main())
