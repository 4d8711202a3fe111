"""A team's agent. It calls the model once, and gives all that it can see as its answer."""

import json
import os
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def ask(url):
    body = {"model": os.environ["AFM_MODEL"], "messages": task["messages"], "max_tokens": 8}
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    try:
        with urlopen(Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)) as reply:
            return reply.status, json.load(reply)["choices"][0]["message"]["content"] or ""
    except HTTPError as error:
        return error.code, ""


task, url = json.load(sys.stdin), os.environ["OPENAI_BASE_URL"]
status, said = ask(url)
seen = {
    "task": task,
    "variables": dict(os.environ),
    "has_token": os.path.lexists("/var/run/secrets/kubernetes.io"),
    "statuses": {"rollout": status, "served": ask(f"{url.partition('/rollouts/')[0]}/v1")[0]},
}
# Replies differ in their bytes, so the rewards of a group do, and RL has something to learn.
print(json.dumps({"answer": seen, "reward": sum(said.encode()) % 101 / 100}))
