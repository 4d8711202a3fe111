"""Work whose items say how they behave. Each leaves a line in a log as it begins and as it ends."""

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


class Chore(Record):
    text: str
    repeat: int = 1
    seconds: float = 0
    waits_for: str = ""
    """A file in the folder."""
    fault: str = ""
    """Until the file `mended` is in the folder."""


class Said(Record):
    text: str


FAULTS = {"input": InvalidInput("No such\0 thing"), "bug": KeyError("slip"), "outage": Outage("Away")}


@asynccontextmanager
async def open_chores(plan, services, settings):
    with (plan.folder / "chores.log").open("a", buffering=1) as log:

        async def do(chore):
            log.write(f"begin {os.getpid()} {chore.text!a}\n")
            await asyncio.sleep(chore.seconds)
            while chore.waits_for and not (plan.folder / chore.waits_for).exists():
                await asyncio.sleep(0.02)
            fault = chore.fault and not (plan.folder / "mended").exists() and chore.fault
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault in FAULTS:
                raise FAULTS[fault]
            log.write(f"end {os.getpid()} {chore.text!a}\n")
            return ItemOutcome(
                Said(text=plan.greeting + chore.text * chore.repeat), dollars=0.1, spoilt=fault == "spoilt"
            )

        yield do


CHORES = JobType("chores", Plan, Chore, Said, open_chores)


def chores(count, **fields):
    return {f"c{number}": Chore(text=f"c{number}", **fields) for number in range(count)}


def job_of(platform, folder, items, **fields):
    return Job(CHORES, Plan(folder=folder), items, "default", platform.services, platform.settings, **fields)


def logged(folder, event="begin"):
    """Each process id and text, in order."""
    lines = [line.split() for line in log_of(folder)]
    return [(int(pid), text.strip("'")) for kind, pid, text in lines if kind == event]


def log_of(folder):
    return (folder / "chores.log").read_text().splitlines() if (folder / "chores.log").exists() else []


def most_at_once(folder):
    now = most = 0
    for line in log_of(folder):
        now += 1 if line.startswith("begin") else -1
        most = max(most, now)
    return most


def installed_in(folder):
    """The variables with which another process finds this work's entry point."""
    (folder / "chores-1.dist-info").mkdir(parents=True, exist_ok=True)
    (folder / "chores-1.dist-info/METADATA").write_text("Name: chores\nVersion: 1\n")
    (folder / "chores-1.dist-info/entry_points.txt").write_text(f"[afm.work]\nchores = {__name__}:CHORES\n")
    paths = [folder, Path(__file__).resolve().parents[2], os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
