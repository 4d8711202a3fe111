"""The program in a warm jail. It imports numpy and sympy once, and forks for one snippet at a time.

The jail gets this file as text, so it imports nothing of the platform. For each snippet there are three processes:

- The zygote keeps the right to make namespaces. It is handed the snippet as open files and never reads them, so
  nothing of one snippet is in the memory that the next inherits.
- Init is the first process of a new process namespace, in which the zygote has no number. It only sleeps.
  When it is killed, the kernel ends all that the snippet started.
- The snippet is the second, so signals act on it as on any program. It mounts an empty disk and gives up every right
  before its code is read.
"""

import atexit
import builtins
import ctypes
import gc
import os
import resource
import select
import signal
import socket
import sys
import threading
import types
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from typing import NoReturn

SCRIPT = "/code/main.py"
STDIN_COPY = "/code/stdin"
READY = b"ready"
RUN = b"run"
STOP = b"stop"

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS, _NEW_PIDS = 0x20000, 0x8000000, 0x10000000, 0x20000000
_READ_ONLY, _NO_SETUID, _NO_DEVICES, _REMOUNT, _BIND = 1, 2, 4, 32, 4096
_SHARE_MEMORY = 0x100
_CAPABILITIES_VERSION = 0x20080522
_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)
_CAPABILITY_HEADER, _NO_CAPABILITIES = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
_unshare, _setns, _mount, _capset, _fflush = _libc.unshare, _libc.setns, _libc.mount, _libc.capset, _libc.fflush
_clone, _INIT_STACK = _libc.clone, (ctypes.c_longdouble * 4096)()
_INIT_STACK_TOP = ctypes.byref(_INIT_STACK, ctypes.sizeof(_INIT_STACK))


def _check(result: int, call: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{call}: {os.strerror(ctypes.get_errno())}")


def _open_process(process: int) -> int:
    """os.pidfd_open, which conda's builds of Python lack."""
    file: int = _libc.syscall(_PIDFD_OPEN, process, 0)
    _check(file < 0, "pidfd_open")
    return file


def _warm_up() -> None:
    """sympy imports much of itself on first use, and Python rewrites code that it has run a few times."""
    import numpy.random  # noqa: F401
    import sympy

    x = sympy.Symbol("x")
    for n in range(2, 14):
        algebra = sympy.solve(x**2 - n), sympy.factor(x**2 - n * n), sympy.expand((x - n) ** 2), sympy.sqrt(n).evalf()
        calculus = sympy.simplify(sympy.sin(n * x) / x), sympy.integrate(x**n, x), sympy.diff(sympy.exp(x / n))
        str((algebra, calculus, sympy.Matrix([[1, n], [n, 1]]).det(), sympy.factorint(n)))
    gc.collect()
    gc.freeze()  # Or each child's first collection would copy every page.


def _serve(control: socket.socket, disk: bytes, processes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Init inherits no handler, so no snippet can wake it.
    myself = _open_process(os.getpid())
    control.send(READY)
    while True:
        command, files, _, _ = socket.recv_fds(control, 16, 4)
        if not command:
            return
        if command != RUN:  # A stop that crossed the snippet's own end.
            continue
        init = _start_init()
        setup_errors, error_pipe = os.pipe()
        snippet = os.fork()
        if not snippet:
            _become_snippet(files, error_pipe, disk, processes)
        _check(_setns(myself, _NEW_PIDS), "setns")
        ended = _open_process(snippet)
        for file in (*files, error_pipe):
            os.close(file)
        waiting = select.poll()
        for file in (ended, control.fileno()):
            waiting.register(file, select.POLLIN)
        waiting.poll()
        os.kill(init, signal.SIGKILL)
        status = os.waitpid(snippet, 0)[1]
        os.waitpid(init, 0)
        exit_code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        control.send(os.read(setup_errors, 500) or str(exit_code).encode())
        os.close(ended)
        os.close(setup_errors)


def _start_init() -> int:
    """It borrows the zygote's memory, because a second fork would cost a quarter of a short snippet's time."""
    _check(_unshare(_NEW_PIDS), "unshare")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So the kernel reaps the orphans that it adopts.
    init: int = _clone(_libc.pause, _INIT_STACK_TOP, _SHARE_MEMORY | signal.SIGCHLD, None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _check(init < 0, "clone")
    return init


def _become_snippet(files: Sequence[int], error_pipe: int, disk: bytes, processes: int) -> NoReturn:
    """The snippet's code cannot write to the error pipe, so a message there always means that the jail failed."""
    exit_code = 1
    try:
        *streams, code = files
        os.setsid()
        _mount_own_disk(code, streams[0], disk)
        # In a user namespace that maps nobody, the snippet can make no further one, and has no hold on init.
        _check(_unshare(_NEW_USERS), "unshare")
        _check(_capset(_CAPABILITY_HEADER, _NO_CAPABILITIES), "capset")
        resource.setrlimit(resource.RLIMIT_NPROC, (processes, processes))
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
    except BaseException as error:  # noqa: BLE001
        os.write(error_pipe, f"cannot isolate the snippet: {error}".encode())
    else:
        os.closerange(3, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        exit_code = _run_script()
    finally:
        os._exit(exit_code)  # A child must never return into the zygote's loop.


def _mount_own_disk(code: int, stdin: int, disk: bytes) -> None:
    _check(_unshare(_NEW_MOUNTS | _NEW_IPC), "unshare")
    safe = _NO_SETUID | _NO_DEVICES
    _check(_mount(b"none", b"/tmp", b"tmpfs", safe, disk), "mount")
    _check(_mount(b"/tmp", b"/dev/shm", None, _BIND, None), "mount")
    _check(_mount(b"none", b"/code", b"tmpfs", safe, b"size=200m"), "mount")
    for path, source in ((SCRIPT, code), (STDIN_COPY, stdin)):
        copy = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
        # A copy may be no larger than any other file. Past that, the input is only on its descriptor.
        if (size := os.fstat(source).st_size) <= resource.getrlimit(resource.RLIMIT_FSIZE)[0]:
            os.sendfile(copy, source, 0, size)
        os.close(copy)
    _check(_mount(None, b"/code", None, safe | _REMOUNT | _READ_ONLY, None), "mount")
    os.chdir("/tmp")


def _run_script() -> int:
    """Does what `python main.py` does that a program can see, without the slow teardown of every module."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # `random` reseeds itself in a child.
    sys.modules["numpy.random"].seed(memoryview(os.urandom(32)).cast("I"))
    sys.modules["sympy.core.random"].seed()
    main = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", SCRIPT)
    vars(main).update(__file__=SCRIPT, __loader__=loader, __builtins__=builtins, __cached__=None, __annotations__={})
    sys.modules["__main__"] = main
    sys.argv, sys.path[0] = [SCRIPT], "/code"
    exit_code = 0
    try:
        with open(SCRIPT, "rb") as script:  # noqa: PTH123
            source = script.read()
        exec(compile(source, SCRIPT, "exec", dont_inherit=True), vars(main))
    except SystemExit as request:
        exit_code = _requested_exit_code(request.code)
    except BaseException as error:  # noqa: BLE001
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        exit_code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush()
    sys.modules.pop("__main__", None)
    del main
    gc.collect()  # Closes the files that were left open.
    _flush()
    return exit_code


def _requested_exit_code(code: object) -> int:
    if code is None or isinstance(code, int):
        return (code or 0) & 0xFF
    print(code, file=sys.stderr)
    return 1


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "flush") and not getattr(stream, "closed", False):
            stream.flush()
    _fflush(None)


if __name__ == "__main__":
    _warm_up()
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2].encode(), int(sys.argv[3]))
