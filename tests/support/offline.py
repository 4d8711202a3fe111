"""Runs the script that it is given, and fails if that looks for another machine, even to send traces as it exits."""

import atexit
import os
import runpy
import sys
from pathlib import Path

from unit_guard import UnitGuard


def fail_if_violated():
    if guard.violations:
        print(f"It tried to use {', '.join(guard.violations)}", file=sys.stderr, flush=True)
        os._exit(1)


guard = UnitGuard()
guard.active = True
sys.addaudithook(guard.check)
atexit.register(fail_if_violated)  # The first to be registered runs last.
sys.argv = sys.argv[1:]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
