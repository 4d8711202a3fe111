"""Artifacts' files on their way up and down, on both of the store's back ends."""

import asyncio
import random
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import pytest

from afm.core.errors import Corrupt, NotFound, Outage
from afm.ports import store as port
from afm.ports.store import Kind
from afm_services.store.artifacts.s3 import PART_BYTES
from tests.support.stores import manifest_of, open_store_harness, upload

MIB = 2**20
LARGE = random.Random(0).randbytes(2 * PART_BYTES + 3 * MIB)


class Line:
    """Stands between a site's client and its store. It counts files' bytes, and breaks when it has carried so many."""

    def __init__(self, store_harness, *breaks_at, failure=Outage):
        self.carried, self._breaks_at, self._failure = 0, list(breaks_at), failure
        store = store_harness.store

        async def up(requests):
            async for request in requests:
                await self._carry(request.chunk)
                yield request

        async def down(request):
            async for chunk in store.download_artifact(request):
                await self._carry(chunk)
                yield chunk

        calls = {"upload_artifact": lambda requests: store.upload_artifact(up(requests)), "download_artifact": down}
        store_harness.artifacts = replace(store_harness.artifacts, store=SimpleNamespace(**vars(store) | calls))

    async def _carry(self, chunk):
        if self._breaks_at and self.carried >= self._breaks_at[0]:
            del self._breaks_at[0]
            await asyncio.sleep(0.3)  # What was sent arrives.
            raise self._failure("The line broke")
        self.carried += len(chunk.data) if chunk else 0


class Killed(Exception):
    """A failure after which the client does not go on."""


async def eventually(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.05)


async def test_a_broken_upload_goes_on_through_another_replica(store_harness):
    progress = port.GetUploadProgressRequest(manifest=manifest_of(LARGE))
    Line(store_harness, 2 * PART_BYTES, failure=Killed)
    with pytest.raises(Killed):
        await store_harness.put(LARGE)
    with pytest.raises(NotFound):
        await store_harness.artifacts.describe(Kind.CHECKPOINT, progress.manifest.artifact_id)

    async def two_parts_are_held():
        return (await store_harness.store.get_upload_progress(progress)).offsets.get("file") == 2 * PART_BYTES

    await eventually(two_parts_are_held)
    async with open_store_harness(store_harness.settings) as replica:
        line = Line(replica)
        artifact = await replica.put(LARGE)
        assert line.carried == 3 * MIB
        assert await replica.put(LARGE, name="again") == artifact
        assert line.carried == 3 * MIB
    assert await store_harness.read("again") == LARGE


async def test_a_broken_download_goes_on_in_another_process(store_harness):
    artifact = await store_harness.put(LARGE)
    Line(store_harness, 5 * MIB, failure=Killed)
    with pytest.raises(Killed):
        await store_harness.artifacts.fetch(Kind.CHECKPOINT, artifact)
    async with open_store_harness(store_harness.settings) as later:
        line = Line(later)
        copy = await later.artifacts.fetch(Kind.CHECKPOINT, artifact)
    assert (line.carried, (copy / "file").read_bytes() == LARGE) == (len(LARGE) - 5 * MIB, True)
    assert list(copy.parent.iterdir()) == [copy]


async def test_a_call_rides_out_breaks_by_itself_but_not_for_ever(store_harness, monkeypatch):
    Line(store_harness, PART_BYTES + MIB)
    artifact = await store_harness.put(LARGE)
    line = Line(store_harness, 3 * MIB, 11 * MIB)
    assert (await store_harness.read(artifact) == LARGE, line.carried) == (True, len(LARGE))
    monkeypatch.setattr("afm.client.retries.RETRY_SECONDS", 0.2)
    Line(store_harness, *[0] * 100)
    with pytest.raises(Outage, match="line broke"):
        await store_harness.read(artifact)


async def test_a_wrong_start_of_a_broken_upload_is_found_and_sent_again(store_harness):
    manifest = manifest_of(LARGE)
    with pytest.raises(Corrupt, match="cut short"):
        await upload(store_harness.store, manifest, {"data": bytes(PART_BYTES)})
    line = Line(store_harness)
    assert await store_harness.read(await store_harness.put(LARGE)) == LARGE
    assert line.carried == (len(LARGE) - PART_BYTES) + 2 * len(LARGE)


@pytest.mark.parametrize(
    ("chunks", "error"),
    [
        ([], Corrupt),
        ([{"data": b"who"}], Corrupt),
        ([{"data": b"WHOLE"}], Corrupt),
        ([{"data": b"whole and more"}], Corrupt),
        ([{"data": b"whole", "name": "../other"}], Corrupt),
        ([{"data": b"who"}, {"data": b"le", "offset": 4}], Corrupt),
        ([{"data": b"le", "offset": 3}], Outage),
    ],
)
async def test_an_upload_that_does_not_match_its_manifest_is_not_stored(store_harness, chunks, error):
    manifest = manifest_of(b"whole")
    with pytest.raises(error):
        await upload(store_harness.store, manifest, *chunks)
    with pytest.raises(NotFound):
        await store_harness.store.get_artifact(port.GetArtifactRequest(reference=manifest.artifact_id))
    assert await store_harness.read(await store_harness.put("whole")) == b"whole"


async def test_a_large_file_that_does_not_match_is_not_kept(store_harness):
    manifest = manifest_of(LARGE)
    with pytest.raises(Corrupt, match="checksum"):
        await upload(
            store_harness.store,
            manifest,
            {"data": bytes(PART_BYTES)},
            {"data": LARGE[PART_BYTES:], "offset": PART_BYTES},
        )
    assert (
        "file"
        not in (await store_harness.store.get_upload_progress(port.GetUploadProgressRequest(manifest=manifest))).offsets
    )


async def test_a_bad_upload_cannot_harm_a_stored_artifact(store_harness):
    artifact = await store_harness.put("whole")
    assert (await upload(store_harness.store, manifest_of(b"whole"), {"data": b"WHOLE"})).id == artifact
    assert await store_harness.read(artifact) == b"whole"


async def test_a_damaged_artifact_is_found_on_read_and_mended_by_storing_it_again(store_harness):
    artifact = await store_harness.put("whole")
    for damage, fault in {b"holed": "checksum", b"who": "cut short", b"whole!": "longer", None: "missing"}.items():
        store_harness.damage(artifact, damage)
        with pytest.raises(Corrupt, match=fault):
            await store_harness.read(artifact)
        with pytest.raises(Corrupt, match=fault):
            [chunk async for chunk in store_harness.store.download_artifact(port.DownloadArtifactRequest(id=artifact))]
        await store_harness.put("whole")
        assert await store_harness.read(artifact) == b"whole"


async def test_a_damaged_copy_in_the_cache_is_fetched_again(store_harness):
    artifact = await store_harness.put("whole")
    (await store_harness.artifacts.fetch(Kind.CHECKPOINT, artifact) / "file").write_text("holed")
    async with open_store_harness(store_harness.settings) as later:
        assert (await later.artifacts.fetch(Kind.CHECKPOINT, artifact) / "file").read_text() == "whole"


async def test_many_may_move_one_artifact_at_the_same_time(store_harness):
    [artifact] = set(await asyncio.gather(*(store_harness.put(LARGE, Kind.TRAINING_STATE) for _ in range(3))))
    [copy] = set(
        await asyncio.gather(*(store_harness.artifacts.fetch(Kind.TRAINING_STATE, artifact) for _ in range(12)))
    )
    assert (copy / "file").read_bytes() == LARGE
    await store_harness.artifacts.discard(artifact)
    assert store_harness.stored() == set()


async def test_a_large_file_is_never_in_memory(store_harness, tmp_path):
    (tmp_path / "large").mkdir()
    with (tmp_path / "large/file").open("wb") as file:
        file.truncate(80 * MIB)
    tracemalloc.start()
    try:
        await store_harness.artifacts.fetch(
            Kind.CHECKPOINT, await store_harness.artifacts.put(tmp_path / "large", Kind.CHECKPOINT)
        )
        assert tracemalloc.get_traced_memory()[1] < 56 * MIB
    finally:
        tracemalloc.stop()
