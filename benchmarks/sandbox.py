"""Snippets a second in a warm jail against a fresh nsjail for each, both over gRPC. Then a soak of the warm one."""

import asyncio
import os
import sys
from collections import Counter
from functools import partial

import psutil

from afm.core.concurrency import map_bounded
from afm.ports.sandbox import ExecuteRequest, ExecutionStatus, Sandbox
from benchmarks.harness import median_rates, own_platform, print_comparison

SOAK_SNIPPETS = 10_000
# Each snippet has numbers of its own, so that nothing could be answered from a cache.
SNIPPETS = {
    "sympy": "import sympy\nx = sympy.Symbol('x')\nprint(sympy.expand((x + {n}) ** 3))",
    "print": "print({n})",
    "solve": "import sympy\nx = sympy.Symbol('x')\nprint(sympy.solve(x**2 - {n}, x))",
}
MIXED = [
    *[(code, ExecutionStatus.OK) for code in SNIPPETS.values()] * 4,
    ("import numpy\nprint(numpy.ones(({n} % 500, 500)).sum())", ExecutionStatus.OK),
    ("open('left', 'w').write('x' * {n})", ExecutionStatus.OK),
    ("import os, time\nif not os.fork(): time.sleep(1000)", ExecutionStatus.OK),
    ("raise ValueError({n})", ExecutionStatus.FAILED),
    ("import ctypes\nctypes.string_at(0)", ExecutionStatus.FAILED),
    ("bytearray(2**31)", ExecutionStatus.MEMORY_LIMIT),
    ("while True: print('x' * 1000)", ExecutionStatus.OUTPUT_LIMIT),
    ("import os\nopen('big', 'w').truncate(2**30)", ExecutionStatus.DISK_LIMIT),
]
RARE = [
    ("while True: pass", ExecutionStatus.TIME_LIMIT),
    ("import os\nwhile True: os.fork()", ExecutionStatus.PROCESS_LIMIT),
]
_FLAT_SHARE = 0.1
_AT_ONCE = 2 * (os.cpu_count() or 1)


async def outputs_of(sandbox: Sandbox, code: str, count: int) -> list[str]:
    requests = [ExecuteRequest(code=code.format(n=number + 2)) for number in range(count)]
    results = await map_bounded(sandbox.execute, requests, _AT_ONCE)
    assert all(result.status is ExecutionStatus.OK and result.stdout for result in results)
    return [result.stdout for result in results]


async def run_many(sandbox: Sandbox, code: str, count: int) -> int:
    return len(await outputs_of(sandbox, code, count))


def footprint() -> dict[str, int]:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "mib": sum(process.memory_info().rss for process in family) // 2**20,
        "processes": len(family),
        "open_files": sum(process.num_fds() for process in family),
    }


async def soak(sandbox: Sandbox) -> tuple[dict[int, dict[str, int]], int]:
    """The footprint after each thousand snippets, and how many ended otherwise than expected."""
    unexpected: Counter[tuple[str, str]] = Counter()

    async def run(number: int) -> None:
        code, expected = RARE[number // 250 % 2] if number % 250 == 0 else MIXED[number % len(MIXED)]
        limit = 0.3 if expected is ExecutionStatus.TIME_LIMIT else None
        result = await sandbox.execute(ExecuteRequest(code=code.format(n=number), cpu_seconds=limit))
        if result.status is not expected:
            unexpected[code, result.status] += 1

    footprints = {}
    for done in range(1000, SOAK_SNIPPETS + 1, 1000):
        await map_bounded(run, range(done - 1000, done), _AT_ONCE)
        await asyncio.sleep(0.5)
        footprints[done] = footprint()
        print(f"After {done:,} snippets: {footprints[done]}", flush=True)
    print(f"Snippets that ended otherwise than expected: {dict(unexpected) or 'none'}")
    return footprints, unexpected.total()


def failed_checks(start: dict[str, int], end: dict[str, int], unexpected: int) -> list[str]:
    checks = {
        "every snippet ends as expected": not unexpected,
        "memory is flat": end["mib"] <= start["mib"] * (1 + _FLAT_SHARE),
        "no process is left behind": end["processes"] <= start["processes"],
        "no file is left open": end["open_files"] <= start["open_files"],
    }
    return [check for check, has_passed in checks.items() if not has_passed]


async def main() -> list[str]:
    async with own_platform() as warm:
        rates = {}
        async with own_platform(sandbox_mode="fresh") as fresh:
            ours, peer = warm.services.sandbox, fresh.services.sandbox
            for name, code in SNIPPETS.items():
                assert await outputs_of(ours, code, 8) == await outputs_of(peer, code, 8)
                sides = {
                    "warm": partial(run_many, ours, code, 200),
                    "fresh": partial(run_many, peer, code, 100 if name == "print" else 12),
                }
                found = rates[name] = await median_rates(sides, rounds=3)
                print(f"{name}: {found['warm']:.1f} a second warm, {found['fresh']:.1f} fresh", flush=True)
        footprints, unexpected = await soak(ours)
    ratios = {f"{name}_ratio": round(found["warm"] / found["fresh"], 2) for name, found in rates.items()}
    start, end = footprints[1000], footprints[SOAK_SNIPPETS]
    broken = failed_checks(start, end, unexpected)
    print_comparison(*rates["sympy"].values(), **ratios, soak_start=start, soak_end=end, broken=broken)
    return broken


if __name__ == "__main__":
    sys.exit(f"Broken: {'; '.join(failed)}." if (failed := asyncio.run(main())) else 0)
