"""The afm command, signalled at an exact point: python -m tests.support.signalled SIGNAL STAGE POINT ARGUMENTS...

POINT is `during`, part-way through the stage's work, or `before-result`, when all but its result is written.
"""

import os
import signal
import sys

from afm.client.artifacts import ArtifactClient
from afm_cli.main import main
from afm_cli.output.progress import TerminalProgress

signal_name, stage, point = sys.argv[1:4]
del sys.argv[1:4]
update, put_record = TerminalProgress.update, ArtifactClient.put_record


def update_or_die(self, done, total, note=""):
    if point == "during" and self._stage == stage and done == 2:
        os.kill(os.getpid(), signal.Signals[signal_name])
    update(self, done, total, note)


async def put_record_or_die(self, record, kind, **fields):
    if point == "before-result" and fields.get("name", "").endswith(f"/{stage}"):
        os.kill(os.getpid(), signal.Signals[signal_name])
    return await put_record(self, record, kind, **fields)


TerminalProgress.update, ArtifactClient.put_record = update_or_die, put_record_or_die
signal.signal(signal.SIGINT, signal.default_int_handler)  # A test runner in the background passes it on as ignored.
main()
