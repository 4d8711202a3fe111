"""A batch job whose items say how long they take and how they fail. Each logs a line as it begins and as it ends."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from pathlib import Path

from afm.core.errors import InvalidInput, Outage
from afm.core.records import Record
from afm_trainers.jobs.job import Job
from afm_trainers.jobs.job_type import ItemOutcome, JobType


class Plan(Record):
    folder: Path
    greeting: str = ""


class FakeItem(Record):
    text: str
    repeat: int = 1
    seconds: float = 0
    waits_for: str = ""
    """The item does not end until a file of this name is in the folder."""
    fault: str = ""
    """`kill`, `spoilt` or a key of FAULTS. The item fails so until a file named `mended` is in the folder."""


class FakeResult(Record):
    text: str


FAULTS = {"input": InvalidInput("No such\0 thing"), "bug": KeyError("slip"), "outage": Outage("Away")}


@asynccontextmanager
async def open_fake_job(plan, services, settings):
    with (plan.folder / "items.log").open("a", buffering=1) as log:

        async def run_item(item):
            log.write(f"begin {os.getpid()} {item.text!a}\n")
            await asyncio.sleep(item.seconds)
            while item.waits_for and not (plan.folder / item.waits_for).exists():
                await asyncio.sleep(0.02)
            fault = item.fault and not (plan.folder / "mended").exists() and item.fault
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault in FAULTS:
                raise FAULTS[fault]
            log.write(f"end {os.getpid()} {item.text!a}\n")
            return ItemOutcome(
                FakeResult(text=plan.greeting + item.text * item.repeat), dollars=0.1, unscored=fault == "spoilt"
            )

        yield run_item


FAKE_JOB = JobType("fake", Plan, FakeItem, FakeResult, open_fake_job)


def fake_items(count, **fields):
    return {f"c{number}": FakeItem(text=f"c{number}", **fields) for number in range(count)}


def fake_job(platform, folder, items, **fields):
    return Job(FAKE_JOB, Plan(folder=folder), items, "default", platform.services, platform.settings, **fields)


def logged(folder, event="begin"):
    """Each process id and text, in order."""
    lines = [line.split() for line in log_of(folder)]
    return [(int(pid), text.strip("'")) for kind, pid, text in lines if kind == event]


def log_of(folder):
    return (folder / "items.log").read_text().splitlines() if (folder / "items.log").exists() else []


def most_at_once(folder):
    now = most = 0
    for line in log_of(folder):
        now += 1 if line.startswith("begin") else -1
        most = max(most, now)
    return most


def installed_in(folder):
    """The variables with which another process finds this job type's entry point."""
    (folder / "fake-1.dist-info").mkdir(parents=True, exist_ok=True)
    (folder / "fake-1.dist-info/METADATA").write_text("Name: fake\nVersion: 1\n")
    (folder / "fake-1.dist-info/entry_points.txt").write_text(f"[afm.work]\nfake = {__name__}:FAKE_JOB\n")
    paths = [folder, Path(__file__).resolve().parents[2], os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
