"""How soon a program's failures stop a run."""

import asyncio

import pytest

from afm.core.concurrency import map_bounded
from afm.core.errors import AfmError
from afm_trainers.core.programs.faults import MAX_FAILED_TASKS, FaultStreak, ProgramFault

PLACES = 4


@pytest.mark.parametrize(("has_worked", "allowed"), [(False, 1), (True, MAX_FAILED_TASKS)])
async def test_the_run_stops_without_trying_every_episode_that_waits_for_a_place(has_worked, allowed):
    streak, places, started = FaultStreak(), asyncio.Semaphore(PLACES), []
    if has_worked:
        streak.end()

    async def fail(number):
        await places.acquire()
        with streak.running():
            started.append(number)
            for _ in range(10 + number % PLACES):  # They end one by one, so another is always running.
                await asyncio.sleep(0)
            places.release()
        await streak.add(str(number), ProgramFault("It exited with 1."))

    with pytest.raises(AfmError, match="exited with 1"):
        await map_bounded(fail, range(256), 256)
    assert len(started) <= allowed + 3 * PLACES
