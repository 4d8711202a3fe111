"""The store on a real PostgreSQL and SeaweedFS, as `afm serve store` in a process of its own.

The peer is psycopg's batched insert of finished rows. `--small` runs it all at a small size.
"""

import asyncio
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psutil
import psycopg

from afm.client.bulk_upload import put_trajectories
from afm.client.connection import connect
from afm.core.trajectory import Author, Mode, Segment, StopReason, ToolCall, Trajectory, Verdict
from afm.ports.store import ListTrajectoriesRequest, PutTrajectoriesRequest, Store
from afm_services.store.records.trajectories import rows_of
from benchmarks.harness import median_rates, print_comparison
from benchmarks.store_client import peak_mib
from tests.support.command import afm_serve
from tests.support.postgres import postgres_server
from tests.support.seaweed import seaweed_server

_SCALE = 100 if "--small" in sys.argv else 1
_ROUNDS = 5
_PEER_BATCH = 100
_ROWS_IN_A_RUN = 1000
_RARE_ROWS = 150

_draw = random.Random(0)
_WORDS = ["".join(_draw.choices("etaoinshrdlcumwfgypb", k=_draw.randint(2, 9))) for _ in range(30_000)]
_ZIPF = list(itertools.accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


def episode(turns: int, tokens: int, *, sampled: bool) -> Trajectory:
    """A prompt, and turns of the model with a tool's result between them. One that we sampled has ids and log-probs."""

    def segment(author: Author, count: int) -> Segment:
        ids = _draw.choices(range(len(_WORDS)), cum_weights=_ZIPF, k=count)
        logprobs = [-_draw.expovariate(2) for _ in ids] if sampled and author is Author.MODEL else []
        text = " ".join(_WORDS[token] for token in ids[: count * 2 // 3])
        return Segment(author=author, text=text, token_ids=tuple(ids) if sampled else (), logprobs=tuple(logprobs))

    segments = [segment(Author.PROMPT, 2 * tokens), segment(Author.MODEL, tokens)]
    for _ in range(turns - 1):
        segments += [segment(Author.TOOL, tokens * 5 // 2), segment(Author.MODEL, tokens)]
    return Trajectory(
        id=uuid.uuid4().hex,
        run="run",
        stage="rl",
        model="0" * 64,
        question=segments[0].text[-120:],
        mode=Mode.AGENTIC,
        segments=tuple(segments),
        tool_calls=(ToolCall(name="web_search", arguments_json='{"query": "a few words to search for"}'),)
        * (turns - 1),
        answer="an answer",
        stop_reason=StopReason.ANSWERED,
        verdict=_draw.choice([Verdict.CORRECT, Verdict.WRONG]),
    )


@contextmanager
def store_process(**settings: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as home:
        variables = {name: "" for name in os.environ if name.startswith("AFM_")}
        variables |= {f"AFM_{name.upper()}": value for name, value in settings.items()}
        with afm_serve("store", home=home, env=variables) as address:
            yield address


async def ingest(store: Store, url: str, name: str, episodes: list[Trajectory]) -> dict[str, float]:
    """Each round writes new rows, to a project of its own. The peer's are the very rows that the store wrote."""
    projects = (f"{name}-{number}" for number in itertools.count())

    async def ours() -> float:
        await put_trajectories(store, next(projects), episodes)
        return len(episodes)

    await ours()
    with psycopg.connect(url, autocommit=True) as db:
        written = db.execute("SELECT * FROM trajectories WHERE project = %s ORDER BY serial", [f"{name}-0"])
        columns = [column.name for column in written.description or ()][2:]
        rows = [row[2:] for row in written]
        db.execute("CREATE TABLE IF NOT EXISTS same (LIKE trajectories INCLUDING ALL)")
        db.execute("CREATE TABLE IF NOT EXISTS bare (LIKE trajectories INCLUDING ALL EXCLUDING INDEXES)")

        async def plain(table: str) -> float:
            statement = f"INSERT INTO {table} (project, {', '.join(columns)}) VALUES (%s{', %s' * len(columns)})"
            project = next(projects)
            for start in range(0, len(rows), _PEER_BATCH):
                with db.transaction():
                    db.cursor().executemany(statement, [(project, *row) for row in rows[start : start + _PEER_BATCH]])
            return len(rows)

        rates = await median_rates(
            {"ours": ours, "same": lambda: plain("same"), "bare": lambda: plain("bare")}, _ROUNDS
        )
        counted = db.execute("SELECT count(*) FROM trajectories WHERE project LIKE %s", [f"{name}-%"]).fetchone()
        assert counted == ((_ROUNDS + 1) * len(episodes),)
    size = statistics.mean(len(row[columns.index("body")]) for row in rows) / 1024
    peers = ", ".join(
        f"{rates[table]:,.0f} into the {table} table ({rates['ours'] / rates[table]:.2f})" for table in ("same", "bare")
    )
    print(f"Ingest of {name}, {size:.1f} KiB each: {rates['ours']:,.0f} a second; plain, {peers}", flush=True)
    return rates


def fill(url: str, count: int) -> None:
    """Runs of equal length, each with a model of its own, and a fixed number of rare rows spread over them."""
    short = episode(1, 10, sampled=False)

    @cache
    def template(run: int, stage: str, mode: Mode, verdict: Verdict) -> dict[str, Any]:
        labels = {"run": f"run-{run}", "model": f"model-{run}", "stage": stage, "mode": mode, "verdict": verdict}
        return rows_of(PutTrajectoriesRequest(trajectories=(short.model_copy(update=labels),)))[0]

    columns = ", ".join(template(0, "rl", Mode.INSTANT, Verdict.WRONG))
    with psycopg.connect(url) as db, db.cursor().copy(f"COPY trajectories ({columns}) FROM STDIN") as copy:
        for number in range(count):
            run, place = divmod(number, _ROWS_IN_A_RUN)
            mode, verdict = _draw.choice(list(Mode)), _draw.choice([Verdict.CORRECT, Verdict.WRONG])
            if mode is Mode.INSTANT:
                verdict = Verdict.CORRECT
            if number % (count // _RARE_ROWS) == 0:
                mode, verdict = Mode.INSTANT, Verdict.WRONG
            elif number % (count // _RARE_ROWS) == 1:
                verdict = Verdict.UNSCORED
            stage = "rl" if place < 0.8 * _ROWS_IN_A_RUN else "evaluate"
            copy.write_row(list((template(run, stage, mode, verdict) | {"id": uuid.uuid4().hex}).values()))


def queries(count: int) -> dict[str, dict[str, Any]]:
    last = count // _ROWS_IN_A_RUN - 1
    return {
        "no filter": {},
        "no filter, near the end": {"page_token": str(count - 200)},
        "the last run": {"run": f"run-{last}"},
        "the last model": {"model": f"model-{last}"},
        "a run and a stage": {"run": f"run-{last}", "stage": "evaluate"},
        "a mode": {"mode": Mode.AGENTIC},
        "a rare verdict": {"verdict": Verdict.UNSCORED},
        "a mode and a verdict that seldom meet": {"mode": Mode.INSTANT, "verdict": Verdict.WRONG},
        "no match": {"stage": "rl", "model": "none"},
    }


async def page_ratio(urls: dict[int, str]) -> float:
    """The worst of the queries' times in the large table over their times in the small one."""
    (small, small_url), (large, large_url) = urls.items()
    with store_process(database_url=small_url) as one, store_process(database_url=large_url) as other:
        for count, url in urls.items():
            fill(url, count)
        async with connect(one) as few, connect(other) as many:
            ratios = []
            for name in queries(small):

                async def page(store: Store, count: int, name: str = name) -> float:
                    found = await store.list_trajectories(ListTrajectoriesRequest(**queries(count)[name]))
                    assert len(found.trajectories) == (0 if name == "no match" else 100)
                    return 1

                sides = {"few": lambda: page(few.store, small), "many": lambda: page(many.store, large)}
                rates = await median_rates(sides, 10 * _ROUNDS)
                ratios.append(rates["few"] / rates["many"])
                times = f"{1000 / rates['few']:.1f} ms at {small:,} rows, {1000 / rates['many']:.1f} ms at {large:,}"
                print(f"A page, {name}: {times}", flush=True)
    return max(ratios)


def transfer_memory(settings: dict[str, str]) -> dict[str, int]:
    size = 2**31 // _SCALE
    earlier = set(psutil.Process().children())
    with store_process(**settings) as address:
        (server,) = set(psutil.Process().children()) - earlier
        idle = peak_mib(server.pid)
        with tempfile.TemporaryDirectory() as home:
            client = subprocess.run(
                [sys.executable, "-m", "benchmarks.store_client", address, home, str(size)],
                stdout=subprocess.PIPE,
                check=True,
            )
        up, down, client_peak = json.loads(client.stdout)
        peaks = {"client": client_peak, "server": peak_mib(server.pid)}
    print(f"{size / 2**20:,.0f} MiB went up in {up:.1f} s and down in {down:.1f} s", end=". ")
    print(f"Peak MiB: the client {peaks['client']}, the server {peaks['server']} ({idle} when idle)", flush=True)
    return peaks


async def main() -> None:
    with postgres_server(durable=True) as postgres:
        url = postgres.new_database()
        with store_process(database_url=url) as address:
            async with connect(address) as services:
                count = max(2000 // _SCALE, 200)
                rollouts = await ingest(
                    services.store, url, "rollouts", [episode(3, 200, sampled=True) for _ in range(count)]
                )
                await ingest(services.store, url, "text", [episode(3, 200, sampled=False) for _ in range(count)])
                await ingest(services.store, url, "short", [episode(1, 20, sampled=True) for _ in range(count)])
        with seaweed_server() as seaweed:
            peaks = transfer_memory({"database_url": url, **seaweed.new_settings()})
        pages = await page_ratio({rows // _SCALE: postgres.new_database() for rows in (100_000, 1_000_000)})
    print_comparison(rollouts["ours"], rollouts["same"], worst_page_ratio=round(pages, 2), peak_mib=peaks)


if __name__ == "__main__":
    asyncio.run(main())
