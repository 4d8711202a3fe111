import asyncio
import os
import socket
import uuid
from pathlib import Path

import pytest

from afm.errors import Outage
from afm.ports.sandbox import ExecuteRequest, ExecutionStatus
from afm.runtime.scratch import Scratch
from afm.runtime.settings import Settings
from afm_services.sandbox.service import JailSandbox


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path / "home", sandbox_seconds=3, sandbox_memory_mib=512, sandbox_output_bytes=1000)


@pytest.fixture
def run(services):
    return lambda code, stdin="": services.sandbox.execute(ExecuteRequest(code=code, stdin=stdin))


async def test_a_snippet_runs_as_a_file_would(run):
    result = await run(
        "import numpy\nif __name__ == '__main__':\n    print(input() * 2, numpy.arange(3).sum())\nexit()", "é\n"
    )
    assert (result.status, result.stdout, result.stderr) == (ExecutionStatus.OK, "éé 3\n", "")


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("1 / 0", ExecutionStatus.FAILED),
        ("raise SystemExit(255)", ExecutionStatus.FAILED),
        ("raise SystemExit(137)", ExecutionStatus.FAILED),
        ("while True: pass", ExecutionStatus.TIME_LIMIT),
        ("import time; time.sleep(1000)", ExecutionStatus.TIME_LIMIT),
        ("bytearray(2**30)", ExecutionStatus.MEMORY_LIMIT),
        ("while True: print('x' * 100)", ExecutionStatus.OUTPUT_LIMIT),
        ("for n in range(100): open(str(n), 'wb').write(bytes(2**20))", ExecutionStatus.FAILED),
    ],
)
async def test_every_failure_is_named_and_keeps_what_was_printed(run, ending, status):
    result = await run(f"print('[first]')\n{ending}")
    assert result.status is status
    assert result.stdout.startswith("[first]\n")
    assert len(result.stdout) <= 1000


async def test_there_is_no_network(run):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        result = await run(f"import socket\nsocket.create_connection({ours.getsockname()})")
    assert "Network is unreachable" in result.stderr


async def test_nothing_of_the_host_shows_and_nothing_carries_over(run, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    await run("open('left', 'w').close()")
    paths = [str(tmp_path), __file__, "/etc/passwd", "/proc", "left"]
    result = await run(
        f"import os\nprint([p for p in {paths} if os.path.exists(p)], 'A_SECRET' in os.environ, os.getuid())"
    )
    assert result.stdout == "[] False 65534\n"


@pytest.mark.parametrize("code", ["os.setuid(0)", "open(os.__file__, 'a')", "open('/new', 'w')"])
async def test_a_snippet_is_not_root_and_writes_only_to_its_own_folder(run, code):
    assert "Error: [Errno" in (await run(f"import os\n{code}")).stderr


def processes_named(name):
    names = []
    for entry in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        try:
            names.append(Path("/proc", entry, "comm").read_text().strip())
        except OSError:
            continue
    return names.count(name)


async def test_children_are_limited_in_number_and_end_with_a_cancelled_call(run):
    name = uuid.uuid4().hex[:12]
    forks = f"""
import ctypes, os, time
ctypes.CDLL(None).prctl(15, b'{name}')
for count in range(100):
    try:
        if os.fork() == 0:
            time.sleep(1000)
    except BlockingIOError:
        break
print(count)
"""
    assert 0 < int((await run(forks)).stdout) < 32
    running = asyncio.create_task(run(forks + "time.sleep(1000)"))
    while processes_named(name) < 10:
        await asyncio.sleep(0.01)
    running.cancel()
    async with asyncio.timeout(60):
        while processes_named(name):
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("nsjail", ["/nowhere/nsjail", "false"])
async def test_without_a_working_jail_nothing_runs(tmp_path, nsjail):
    with Scratch.under(tmp_path) as scratch, pytest.raises(Outage, match="nsjail cannot start"):
        await JailSandbox(Settings(nsjail=nsjail), scratch).execute(ExecuteRequest(code=f"open('{tmp_path}/ran', 'w')"))
    assert not (tmp_path / "ran").exists()
