"""A client: asks the quickstart's test questions, one at a time, until its input ends. It never retries.

Its first line of input is its key. It prints a line after its first call, and at the end what came of each.
"""

import itertools
import json
import select
import sys

from afm.sdk import AfmError, Client
from afm_trainers.rehearsal.world import RehearsalWorld

_PAUSE_SECONDS = 0.15

address, least, key = sys.argv[1], int(sys.argv[2]), sys.stdin.readline().strip()
tasks = RehearsalWorld(RehearsalWorld.Options(test_tasks=200), seed=1).splits().test
calls = []
with Client(address, api_key=key, timeout=120) as client:
    for task in itertools.cycle(tasks):
        try:
            reply = client.ask(task.question)
            seen = {"model": reply.model, "right": reply.answer in task.answers, "tools": reply.usage.tool_calls}
        except AfmError as error:
            seen = {"error": repr(error)}
        calls.append({"kind": task.tags[0], **seen})
        if len(calls) == 1:
            print("calling", flush=True)
        if select.select([sys.stdin], [], [], _PAUSE_SECONDS)[0] and len(calls) >= least:
            break
print(json.dumps(calls))
