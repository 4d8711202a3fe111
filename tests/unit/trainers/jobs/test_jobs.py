"""Jobs without a broker."""

import asyncio
import json
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from afm.core.errors import InvalidInput, Outage
from afm.ports.ledger import MAX_BODY_BYTES
from afm_trainers.jobs.job import JobProgress
from tests.support.command import ROOT
from tests.support.fake_jobs import FakeItem, Plan, fake_items, fake_job, logged, most_at_once
from tests.support.workers import until


async def texts_of(job):
    return {name: said.text async for name, said in job.results()}


async def test_items_are_done_once_and_read_in_their_order(platform, tmp_path):
    items, counts = dict(reversed(fake_items(2500).items())), []
    job = fake_job(platform, tmp_path, items)
    assert (await job.progress(), await texts_of(job)) == (JobProgress(2500, 0, 0, 0), {})
    assert await job.run(7, on_done=counts.append) == JobProgress(2500, 2500, 0, 250)
    assert (counts, most_at_once(tmp_path)) == (list(range(1, 2501)), 7)
    assert list((await texts_of(job)).items()) == [(name, name) for name in items]

    assert await fake_job(platform, tmp_path, fake_items(2501)).run(7) == JobProgress(2501, 2501, 0, 250.1)
    assert await fake_job(platform, tmp_path, fake_items(3)).progress() == JobProgress(3, 3, 0, 250.1)
    assert len(logged(tmp_path)) == 2501
    assert (await replace(job, project="other").progress()).done == 0
    assert (await replace(job, plan=Plan(folder=tmp_path, greeting="Hi")).progress()).done == 0
    await job.forget()
    assert await job.progress() == JobProgress(2500, 0, 0, 0)


async def test_the_ledger_is_called_in_batches(platform, tmp_path, monkeypatch):
    ledger, batches = platform.services.ledger, []
    put = ledger.put_results
    monkeypatch.setattr(ledger, "put_results", lambda request: batches.append(request) or put(request))
    await fake_job(platform, tmp_path, fake_items(3000)).run(1)
    assert len(batches) < 100


async def test_a_budget_stops_a_job_and_a_higher_one_lets_it_go_on(platform, tmp_path):
    job = fake_job(platform, tmp_path, fake_items(30))
    assert [(await job.run(1, dollars)).done for dollars in (0, 1, 1, 2, None)] == [0, 10, 10, 20, 30]
    assert len(logged(tmp_path)) == 30


async def test_only_unscored_items_are_done_again_and_a_long_outage_stops_the_job(platform, tmp_path):
    job = fake_job(platform, tmp_path, fake_items(150, fault="spoilt") | {"sound": FakeItem(text="s")})
    with pytest.raises(Outage, match="101 items in a row"):
        await job.run(1)
    assert await job.progress() == JobProgress(151, 101, 101, 10.1)
    assert await job.run(1) == JobProgress(151, 151, 150, 25.2)
    (tmp_path / "mended").touch()
    assert (await job.run(1)).unscored == 0
    assert [text for _, text in logged(tmp_path)].count("s") == 1


async def test_odd_and_large_results_are_kept_and_one_past_the_limit_is_named(platform, tmp_path):
    items = {"nul": FakeItem(text="a\0b"), "half": FakeItem(text="a\ud83d"), **fake_items(12, repeat=3_000_000)}
    job = fake_job(platform, tmp_path, items)
    await job.run(4)
    expected = {"nul": "a\0b", "half": "a?"} | {name: name * 3_000_000 for name in fake_items(12)}
    assert await texts_of(job) == expected
    with pytest.raises(InvalidInput, match="item huge takes"):
        await fake_job(platform, tmp_path, {"huge": FakeItem(text="x", repeat=MAX_BODY_BYTES)}).run(1)


@pytest.mark.parametrize(("fault", "error"), [("input", InvalidInput), ("bug", KeyError)])
async def test_a_faulty_item_fails_the_job_and_what_was_done_is_kept(platform, tmp_path, fault, error):
    job = fake_job(platform, tmp_path, fake_items(5) | {"bad": FakeItem(text="bad", fault=fault)})
    with pytest.raises(error):
        await job.run(1)
    assert ((await job.progress()).done, len(logged(tmp_path))) == (5, 6)


async def test_an_item_that_meets_an_outage_is_tried_again_for_a_while(platform, tmp_path):
    job = fake_job(platform, tmp_path, fake_items(1, fault="outage"))
    with pytest.raises(Outage, match="Away"):
        await replace(job, settings=job.settings.model_copy(update={"job_retry_seconds": 0.1})).run(1)
    running = asyncio.create_task(job.run(1))
    await until(lambda: len(logged(tmp_path)) == 3)
    (tmp_path / "mended").touch()
    assert (await running).done == 1


KILLED = """
import asyncio, json, sys
from afm.runtime.settings import Settings
from afm_cli.host.platform import open_platform
from tests.support.fake_jobs import FakeItem, fake_job

async def main():
    async with open_platform(Settings(home=sys.argv[1]), "default") as platform:
        items = {name: FakeItem(**fields) for name, fields in json.loads(sys.argv[3]).items()}
        await fake_job(platform, sys.argv[2], items).run(2)

asyncio.run(main())
"""


async def test_a_killed_command_has_saved_as_it_went(platform, tmp_path):
    items = fake_items(20) | {"last": FakeItem(text="last", waits_for="go")}
    given = json.dumps({name: item.model_dump() for name, item in items.items()})
    job = fake_job(platform, tmp_path, items)
    with subprocess.Popen([sys.executable, "-c", KILLED, platform.settings.home, tmp_path, given], cwd=ROOT) as command:
        while command.poll() is None and (await job.progress()).done < 20:
            await asyncio.sleep(0.1)
        command.kill()
    assert command.returncode == -signal.SIGKILL
    (tmp_path / "go").touch()
    assert await job.run(2) == JobProgress(21, 21, 0, 2.1)
    assert len(logged(tmp_path)) == 22
