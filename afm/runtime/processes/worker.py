"""The program that afm.runtime.processes.pool runs. It ends when its input does, so it never outlives its pool."""

import json
import os
import pickle
import pkgutil
import resource
import signal
import struct
import sys
from typing import Any

LENGTH = struct.Struct("!Q")


def _answer(function: str, arguments: tuple[Any, ...], cpu_seconds: float) -> str:
    try:
        call = pkgutil.resolve_name(function)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # Its signal has no handler, and so ends the process.
        return json.dumps(["result", call(*arguments)])
    except MemoryError:
        return json.dumps(["memory", None])
    except Exception as error:  # noqa: BLE001  The caller is told. The text is left out: it may hold a secret.
        return json.dumps(["error", type(error).__name__])
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve(memory_mib: int) -> None:
    if memory_mib:
        resource.setrlimit(resource.RLIMIT_AS, (memory_mib * 2**20,) * 2)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a function prints must not pass for a reply.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        reply = _answer(*pickle.load(sys.stdin.buffer)).encode()
        replies.write(LENGTH.pack(len(reply)) + reply)
        replies.flush()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
