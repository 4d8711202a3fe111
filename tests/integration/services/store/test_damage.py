"""Damage and loss are named, and never pass for a sound store."""

import asyncio
import http.client
import random
import sqlite3
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from afm.client import retries
from afm.core.errors import Conflict, Corrupt, Outage
from afm.ports import store as port
from afm.runtime.settings import Settings
from afm_services.store.artifacts import integrity
from afm_services.store.artifacts.s3 import PART_BYTES
from afm_services.store.database.connection import SQLITE_FILE
from afm_services.store.startup import open_database
from tests.support.command import AFM, afm_here
from tests.support.stores import manifest_of, open_store_harness

LARGE = random.Random(0).randbytes(PART_BYTES + 100)
DECLARATION = b'<?xml version="1.0" encoding="UTF-8"?>\n'


def s3_error(code):
    return f"<Error><Code>{code}</Code><Message>Please try again.</Message></Error>".encode()


@contextmanager
def s3_proxy(url, is_struck, bodies):
    """Passes requests on, but answers those that are struck with 200 and the next of the bodies."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if bodies and is_struck(self):
                status, headers, body = 200, [("Content-Type", "application/xml")], bodies.pop(0)
            else:
                with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as s3:
                    s3.request(self.command, self.path, sent, dict(self.headers))
                    reply = s3.getresponse()
                    status, headers, body = reply.status, reply.getheaders(), reply.read()
            self.send_response(status)
            for name, value in headers:
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def completes(request):
    return request.command == "POST" and "uploadId" in request.path


def puts(request):
    return request.command == "PUT" and "/file" in request.path


@pytest.mark.parametrize(
    ("is_struck", "content", "body", "error", "message"),
    [
        (completes, LARGE, DECLARATION + b"  \n" + s3_error("InternalError"), Outage, "InternalError"),
        (completes, LARGE, b"  \n" + DECLARATION + s3_error("SlowDown"), Outage, "SlowDown"),
        (completes, LARGE, s3_error("AccessDenied"), Conflict, "AccessDenied"),
        (completes, LARGE, b"<CompleteMultipartUploadResult/>", Outage, "does not hold it"),
        (completes, LARGE, b"   ", Outage, "does not answer as S3 does"),
        (puts, LARGE, s3_error("InternalError"), Outage, "InternalError"),
        (puts, b"small", b"", Outage, "does not hold it"),
    ],
    ids=["error", "spaces first", "refusal", "no object", "cut short", "part", "small file"],
)
async def test_a_write_that_s3_answers_with_200_and_does_not_do_enters_nothing(
    seaweed, tmp_path, monkeypatch, is_struck, content, body, error, message
):
    monkeypatch.setattr(retries, "RETRY_SECONDS", -1)
    places, bodies = seaweed.new_settings(), [body] * 10
    with s3_proxy(places["s3_url"], is_struck, bodies) as url:
        async with open_store_harness(Settings(home=tmp_path, **places | {"s3_url": url})) as store_harness:
            with pytest.raises(error, match=message):
                await store_harness.put(content)
            assert [artifact async for artifact in store_harness.artifacts.list(port.Kind.CHECKPOINT)] == []
            held = await store_harness.store.get_upload_progress(
                port.GetUploadProgressRequest(manifest=manifest_of(content))
            )
            assert held.offsets.get("file", 0) == (PART_BYTES if is_struck is completes else 0)
            bodies.clear()
            assert await store_harness.read(await store_harness.put(content)) == content


async def test_a_stored_file_that_reads_like_an_s3_error_is_a_file(store_harness):
    assert await store_harness.read(await store_harness.put(s3_error("InternalError"))) == s3_error("InternalError")


def without_tables(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.execute("VACUUM")


def emptied(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("lose", [emptied, without_tables, lambda path: path.unlink()])
async def test_lost_records_beside_artifacts_are_no_new_store_and_a_backup_mends_them(settings, tmp_path, lose):
    home, backup = ["--home", settings.home], tmp_path / "backup"
    async with open_store_harness(settings) as store_harness:
        await store_harness.put("one", name="first")
    await asyncio.to_thread(afm_here, "store", "backup", backup, *home)
    lose(settings.home / SQLITE_FILE)
    for command in (["models"], ["store", "migrate"], ["store", "backup", backup]):
        with pytest.raises(Corrupt, match="records were lost"):
            await asyncio.to_thread(afm_here, *command, *home)
    await asyncio.to_thread(afm_here, "store", "restore", backup, *home)
    async with open_store_harness(settings) as store_harness:
        assert await store_harness.read("first") == b"one"

    lose(backup / SQLITE_FILE)
    with pytest.raises(Corrupt, match="backup is damaged"):
        await asyncio.to_thread(afm_here, "store", "restore", backup, "--home", tmp_path / "new")
    assert not (tmp_path / "new" / SQLITE_FILE).exists()


async def test_an_empty_file_is_new_only_while_the_bucket_is_empty_and_its_log_is_kept(seaweed, tmp_path):
    settings, log = Settings(home=tmp_path, **seaweed.new_settings()), tmp_path / f"{SQLITE_FILE}-wal"
    emptied(tmp_path / SQLITE_FILE)
    async with open_store_harness(settings) as store_harness:
        await store_harness.put("one")
    emptied(tmp_path / SQLITE_FILE)
    log.write_bytes(b"rows")
    with pytest.raises(Corrupt, match="AFM_S3_PREFIX"):
        open_database(settings)
    assert log.read_bytes() == b"rows"


async def test_an_empty_postgresql_database_beside_artifacts_is_no_new_store(postgres, database_url, tmp_path):
    settings = Settings(home=tmp_path, database_url=database_url)
    async with open_store_harness(settings) as store_harness:
        await store_harness.put("one")
    open_database(settings).close()
    mistaken = Settings(home=tmp_path, database_url=postgres.new_database())
    for _ in range(2):  # A refusal leaves it empty.
        with pytest.raises(Corrupt, match="AFM_DATABASE_URL names is empty"):
            open_database(mistaken)
    open_database(mistaken, restoring=True).close()


@pytest.mark.parametrize(("left", "fault"), [(b"on", "3 bytes"), (None, "missing"), (b"eno", "checksum")])
async def test_no_alias_moves_to_a_damaged_version(store_harness, left, fault):
    store, checkpoints = store_harness.store, [await store_harness.put(content) for content in ("one", "two")]
    for version, checkpoint in enumerate(checkpoints, 1):
        await store.register_version(port.RegisterVersionRequest(model="m", checkpoint=checkpoint))
        await store.move_alias(port.MoveAliasRequest(model="m", version=version, override_reason="So."))
    labels = {"decision": "pass", "candidate": checkpoints[0], "incumbent": checkpoints[1]}
    evidence = await store_harness.put("evidence", port.Kind.GATE, labels=labels)
    back = port.RollBackAliasRequest(model="m", from_version=2)
    store_harness.damage(checkpoints[0], left)
    for move, request in [
        (store.move_alias, port.MoveAliasRequest(model="m", version=1, override_reason="So.")),
        (store.move_alias, port.MoveAliasRequest(model="m", version=1, evidence=evidence)),
        (store.roll_back_alias, back),
    ]:
        with pytest.raises(Corrupt, match=f"m:1 is damaged, so the alias stays: file .*{fault}"):
            await move(request)
    assert len(await store.list_alias_moves(port.ListAliasMovesRequest(model="m"))) == 2

    await store_harness.put("one")
    store_harness.damage(checkpoints[1], left)
    assert (await store.roll_back_alias(back)).to_version == 1


async def test_files_too_large_to_read_in_time_are_still_held_to_their_sizes(settings, monkeypatch, caplog):
    monkeypatch.setattr(integrity, "READING_SECONDS", -1)
    async with open_store_harness(settings) as store_harness:
        checkpoint = await store_harness.put("one")
        await store_harness.store.register_version(port.RegisterVersionRequest(model="m", checkpoint=checkpoint))
        await store_harness.store.move_alias(port.MoveAliasRequest(model="m", version=1, override_reason="So."))
        assert "by their size alone" in caplog.text
        store_harness.damage(checkpoint, b"on")
        with pytest.raises(Corrupt):
            await store_harness.store.move_alias(
                port.MoveAliasRequest(model="m", alias="b", version=1, override_reason="So.")
            )


def test_a_full_disk_is_named_whichever_write_meets_it(tmp_path):
    script = """
        mount -t tmpfs -o size=2m none "$0" || exit
        "$@" keys create first --home "$0/old" > /dev/null 2>&1
        head -c 3m /dev/zero > "$0/filler" 2> /dev/null
        for home in old new; do "$@" keys create second --home "$0/$home"; echo "exit $?"; done
        cd "$0" && "$@" init; echo "exit $?"
        rm "$0/filler" && "$@" keys list --home "$0/old"
    """
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path, *AFM]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [line.startswith("Error: The disk is full") for line in result.stderr.splitlines()] == [True] * 3, result
    assert (result.stdout.count("exit 1"), "first" in result.stdout, "second" in result.stdout) == (3, True, False)
