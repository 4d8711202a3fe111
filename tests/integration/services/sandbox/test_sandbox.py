import asyncio
import site
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import aclosing
from pathlib import Path

import psutil
import pytest

from afm.core.errors import Exhausted, Outage
from afm.ports.sandbox import ExecuteRequest, ExecutionStatus
from afm.runtime.files.scratch import Scratch
from afm.runtime.settings import Settings
from afm_services.sandbox.service import SandboxService


@pytest.fixture(params=["warm", "fresh"])
def settings(tmp_path, request):
    limits = {"sandbox_seconds": 8, "sandbox_memory_mib": 512, "sandbox_output_bytes": 2000, "sandbox_workers": 2}
    return Settings(home=tmp_path / "home", sandbox_mode=request.param, sandbox_queue=20, **limits)


@pytest.fixture
def run(services):
    return lambda code, stdin="", **limits: services.sandbox.execute(ExecuteRequest(code=code, stdin=stdin, **limits))


PROGRAMS = [
    "import numpy\nif __name__ == '__main__':\n    print(input() * 2, numpy.arange(3).sum())\nexit()",
    "import sys\nprint(sys.stdin.buffer.read(), sys.argv == [__file__], sorted(globals()), sys.getrecursionlimit())",
    "print(open(0).read().split(), open(__file__).read()[:5])",
    "input(); input(); input()",
    "print(open('/dev/stdin').read().split())",
    "import threading, time\nfor _ in range(25): threading.Thread(target=time.sleep, args=[0.3]).start()",
    "text = '''\n  kept\n    as typed'''\nprint(text)",
    "def f(x: int):\n    raise KeyError(x)\nprint(f.__annotations__)\nf(1)",
    "print('never')\nif True print()",
    "import sys; sys.exit('Words')",
    "import sys; sys.exit(259)",
    "import os; print('kept', flush=True); os._exit(7)",
    "import atexit, threading\natexit.register(print, 'last')\nthreading.Timer(0.1, print, ['late']).start()",
    "class A:\n    def __del__(self): print('gone')\na = A()",
    "out = open(1, 'w', closefd=False)\nout.write('unflushed')",
    "import pickle, dataclasses\n@dataclasses.dataclass\nclass A: x: int\nprint(pickle.loads(pickle.dumps(A(1))))",
    "import multiprocessing\ndef f(x): return -x\nwith multiprocessing.Pool(2) as pool: print(pool.map(f, [1, 2]))",
    "import subprocess, sys\nprint(subprocess.run([sys.executable, '-c', 'exit(3)']).returncode)",
    "import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept KeyboardInterrupt: print('caught')",
    "import random, numpy\nrandom.seed(1); numpy.random.seed(1)\nprint(random.random(), numpy.random.rand())",
    "from sympy import *\nx = Symbol('x', positive=True)\nprint(solve(x**2 - 2), solve(Symbol('x')**2 - 2))",
]


async def test_a_snippet_does_what_python_does_with_a_file(run, tmp_path):
    script, stdin = tmp_path / "main.py", "é 1\n2\n"
    python = ["env", "--default-signal", sys.executable, script]  # A runner in the background ignores SIGINT.
    for program in PROGRAMS:
        script.write_text(program)
        plain = subprocess.run(python, input=stdin, capture_output=True, text=True, cwd=tmp_path)
        jailed = await run(program, stdin)
        expected = (plain.returncode, plain.stdout, plain.stderr.replace(str(script), "/code/main.py"))
        assert (jailed.exit_code, jailed.stdout, jailed.stderr) == expected, program


FORKS = "import os, time\nfor _ in range({}):\n    if not os.fork():\n        {}\ntime.sleep(1000)"
ENDINGS = {
    "1 / 0": ExecutionStatus.FAILED,
    "raise SystemExit(255)": ExecutionStatus.FAILED,
    "raise SystemExit(137)": ExecutionStatus.FAILED,
    "import ctypes; ctypes.string_at(0)": ExecutionStatus.FAILED,
    "import time; time.sleep(1000)": ExecutionStatus.TIME_LIMIT,
    "bytearray(2**30)": ExecutionStatus.MEMORY_LIMIT,
    FORKS.format(5, "held = b'x' * 2**27; time.sleep(1000)"): ExecutionStatus.MEMORY_LIMIT,
    "while True: print('x' * 100)": ExecutionStatus.OUTPUT_LIMIT,
    "for n in range(100): open(str(n), 'wb').write(bytes(2**20))": ExecutionStatus.DISK_LIMIT,
    "for n in range(10**6): open(str(n), 'w').close()": ExecutionStatus.DISK_LIMIT,
    FORKS.format(100, "time.sleep(1000)"): ExecutionStatus.PROCESS_LIMIT,
    "import os, time\nwhile True:\n    try: os.fork()\n    except: time.sleep(1)": ExecutionStatus.PROCESS_LIMIT,
}


async def test_every_failure_is_named_and_keeps_what_was_printed(run):
    results = await asyncio.gather(*(run(f"print('[first]')\n{ending}") for ending in ENDINGS))
    assert {ending: result.status for ending, result in zip(ENDINGS, results, strict=True)} == ENDINGS
    assert all(result.stdout.startswith("[first]\n") and len(result.stdout) <= 2000 for result in results)
    assert (await run("print(1)")).stdout == "1\n"


async def test_cpu_time_counts_over_all_of_a_snippets_processes(run):
    shared = FORKS.format(4, "while time.process_time() < 0.2: pass\n        time.sleep(1000)")
    result = await run(shared.removesuffix("(1000)") + "(6); print('woke')", cpu_seconds=0.5)
    assert (result.status, result.stdout) == (ExecutionStatus.TIME_LIMIT, "")
    assert (await run("import time; time.sleep(1); print('woke')", cpu_seconds=0.5)).stdout == "woke\n"


async def test_there_is_no_network(run):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        result = await run(f"import socket\nsocket.create_connection({ours.getsockname()})")
    assert "Network is unreachable" in result.stderr


async def test_nothing_of_the_host_shows(run, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    paths = [str(tmp_path), __file__, "/etc/passwd", "/proc"]
    result = await run(
        f"import os\nprint([p for p in {paths} if os.path.exists(p)], 'A_SECRET' in os.environ, os.getuid())"
    )
    assert result.stdout == "[] False 65534\n"


async def test_nothing_carries_over(run):
    look_then_change = """
import os, random, numpy, sympy, sympy.core.random
print(os.listdir('/tmp'), os.listdir('/dev/shm'), hasattr(sympy, 'mark'), 'MARK' in os.environ, os.umask(0o77) == 0o77)
print(random.random(), numpy.random.rand(), sympy.core.random.random())
open('/tmp/left', 'w').close(); open('/dev/shm/left', 'w').close(); sympy.mark = os.environ['MARK'] = '1'
random.seed(0); numpy.random.seed(0)
"""
    outputs = [(await run(look_then_change)).stdout.splitlines() for _ in range(3)]
    assert {state for state, _ in outputs} == {"[] [] False False False"}
    assert len({number for _, draws in outputs for number in draws.split()}) == 9


async def test_a_snippet_is_not_root_and_writes_only_to_its_own_folder(run):
    for code in (
        "os.setuid(0)",
        "open(os.__file__, 'a')",
        "open('/new', 'w')",
        "open(__file__, 'a')",
        "os.chroot('.')",
    ):
        assert "Error: [Errno" in (await run(f"import os\n{code}")).stderr, code


async def test_a_snippet_reaches_neither_the_warm_parent_nor_its_neighbour(run):
    neighbour = asyncio.create_task(run("import time; open('mine', 'w').close(); time.sleep(2); print('unharmed')"))
    result = await run("""
import contextlib, os, signal, time
time.sleep(1)
def works(call, *arguments):
    with contextlib.suppress(OSError):
        return call(*arguments) or True
others = [pid for pid in range(2, 2000) if pid != os.getpid() and works(os.kill, pid, 0)]
print(others, [number for number in range(3, 128) if works(os.fstat, number)], os.listdir())
for number in (signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL):
    works(os.kill, 1, number), works(os.kill, -1, number)
print('alone')
""")
    assert result.stdout == "[] [] []\nalone\n"
    assert (await neighbour).stdout == "unharmed\n"


def processes_named(name):
    return sum(process.info["name"] == name for process in psutil.process_iter(["name"]))


async def test_children_end_with_the_snippet_and_with_a_cancelled_call(run):
    name = uuid.uuid4().hex[:12]
    forks = f"import ctypes\nctypes.CDLL(None).prctl(15, b'{name}')\n" + FORKS.format(10, "os.setsid(); time.sleep(99)")
    assert (await run(forks.removesuffix("time.sleep(1000)"))).status is ExecutionStatus.OK
    assert not processes_named(name)
    running = asyncio.create_task(run(forks))
    while processes_named(name) < 10:
        await asyncio.sleep(0.01)
    running.cancel()
    async with asyncio.timeout(60):
        while processes_named(name):
            await asyncio.sleep(0.01)
    assert (await run("print(1)")).stdout == "1\n"


async def test_a_full_queue_refuses_while_the_others_still_run(run):
    calls = [asyncio.create_task(run("import time; time.sleep(1000)")) for _ in range(23)]
    done, pending = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    for call in pending:
        call.cancel()
    with pytest.raises(Exhausted, match="queue is full"):
        done.pop().result()


async def test_a_warm_jail_that_dies_is_an_outage_and_is_replaced(tmp_path):
    before = set(psutil.Process().children())
    with Scratch.under(tmp_path) as scratch:
        async with aclosing(SandboxService(Settings(), scratch)) as sandbox:
            await sandbox.check()
            running = asyncio.create_task(sandbox.execute(ExecuteRequest(code="import time; time.sleep(1000)")))
            await asyncio.sleep(0.1)
            (nsjail,) = set(psutil.Process().children()) - before
            nsjail.kill()
            with pytest.raises(Outage, match="warm jail"):
                await running
            assert (await sandbox.execute(ExecuteRequest(code="print(1)"))).stdout == "1\n"


async def test_files_and_processes_do_not_pile_up(run):
    def counts():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return len(family), family[0].num_fds()

    async def one_round():
        for code in ("print(1)", "1 / 0", "while True: print(1)", "import os, time\nos.fork() or time.sleep(99)"):
            await run(code)
        return counts()

    first = await one_round()
    for _ in range(5):
        last = await one_round()
    assert last[0] == first[0]
    assert last[1] <= first[1]


@pytest.mark.parametrize("nsjail", ["/nowhere/nsjail", "false"])
async def test_without_a_working_jail_nothing_runs(settings, tmp_path, nsjail):
    broken = settings.model_copy(update={"nsjail": nsjail})
    with Scratch.under(tmp_path) as scratch, pytest.raises(Outage, match="nsjail cannot start"):
        await SandboxService(broken, scratch).execute(ExecuteRequest(code=f"open('{tmp_path}/ran', 'w')"))
    assert not (tmp_path / "ran").exists()


async def test_packages_that_are_installed_under_tmp_can_be_imported(settings, tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as packages, Scratch.under(tmp_path) as scratch:
        Path(packages).chmod(0o755)
        Path(packages, "ours.py").write_text("print('found')")
        usual = site.getsitepackages
        monkeypatch.setattr(site, "getsitepackages", lambda *base: usual(*base) if base else [*usual(), packages])
        async with aclosing(SandboxService(settings, scratch)) as sandbox:
            result = await sandbox.execute(ExecuteRequest(code="import os, ours; print(os.listdir('/tmp'))"))
    assert result.stdout == "found\n[]\n"
