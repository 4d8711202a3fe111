"""The store benchmark's checkpoint, moved by a process that does nothing else, for its peak memory."""

import asyncio
import filecmp
import json
import os
import re
import sys
import time
from pathlib import Path

from afm.client.artifacts import ArtifactClient
from afm.client.connection import connect
from afm.ports.store import Kind
from afm.runtime.files.scratch import Scratch


def peak_mib(process: int) -> int:
    """The kernel's own high-water mark of resident memory."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) // 1024


async def main(address: str, home: Path, size: int) -> None:
    with Scratch.under(home) as scratch, scratch.folder() as folder:
        weights = folder / "model.safetensors"
        with weights.open("wb") as file:
            file.writelines(os.urandom(2**20) for _ in range(size // 2**20))
        async with connect(address) as services:
            artifacts = ArtifactClient(services.store, scratch, home / "cache")
            started = time.perf_counter()
            checkpoint = await artifacts.put(folder, Kind.CHECKPOINT)
            stored = time.perf_counter()
            copy = await artifacts.fetch(Kind.CHECKPOINT, checkpoint)
            fetched = time.perf_counter()
        assert filecmp.cmp(weights, copy / weights.name, shallow=False)
    print(json.dumps([stored - started, fetched - stored, peak_mib(os.getpid())]))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])))
