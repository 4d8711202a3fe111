"""Prints the HTTP status with which each rollout lists its model. It takes pairs of a base URL and a key."""

import json
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def status_of(url, key):
    try:
        with urlopen(Request(f"{url}/models", headers={"Authorization": f"Bearer {key}"})) as reply:
            return reply.status
    except HTTPError as error:
        return error.code


print(json.dumps([status_of(*pair) for pair in json.loads(sys.argv[1])]))
