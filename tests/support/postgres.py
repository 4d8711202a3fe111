"""A real PostgreSQL and a real PgBouncer, which `make programs` installs."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from infra import system_programs
from tests.support.command import ROOT

PASSWORD = "postgres-password"
PROGRAMS = (ROOT / ".venv/programs").resolve()


def free_ports(count):
    with ExitStack() as probes:
        return [probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def free_port():
    return free_ports(1)[0]


class Postgres:
    def __init__(self, folder, options):
        self._folder, self._port, self._process = folder, free_port(), None
        self._options = {"listen_addresses": "127.0.0.1", "port": self._port, "unix_socket_directories": "", **options}
        (folder / "password").write_text(PASSWORD)
        self._launcher, self._user = _not_root(folder)
        creation = ["-D", "data", "-U", "afm", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
        assert self._launch("initdb", *creation, "--no-locale", "--no-sync").wait() == 0, self._log()

    def url(self, database="postgres"):
        return f"postgresql://afm:{PASSWORD}@127.0.0.1:{self._port}/{database}"

    def new_database(self, options=""):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def start(self):
        settings = [f"--{name}={value}" for name, value in self._options.items()]
        self._process = self._launch("postgres", "-D", "data", *settings)
        while self._process.poll() is None:
            if _answers(self.url()):
                return
            time.sleep(0.05)
        raise AssertionError(self._log())

    def stop(self):
        """As in a crash: connections break, and the next start recovers from the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def _launch(self, program, *arguments):
        with (self._folder / "log").open("a") as log:
            command = [*self._launcher, PROGRAMS / "bin" / program, *arguments]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **self._user)

    def _log(self):
        return (self._folder / "log").read_text()


@contextmanager
def pgbouncer(url):
    """The database's URL by way of a pooler in transaction mode, whose two server connections take turns."""
    program = system_programs.find("pgbouncer")
    assert program, "This test needs PgBouncer, which `make programs` installs"
    port, server = free_port(), urlsplit(url).port
    pooled = url.replace(f":{server}/", f":{port}/")
    with tempfile.TemporaryDirectory(prefix="afm-pgbouncer-") as name:
        folder = Path(name)
        (folder / "users").write_text(f'"afm" "{PASSWORD}"')
        (folder / "pool.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        launcher, user = _not_root(folder)
        with subprocess.Popen([*launcher, program, "pool.ini"], cwd=folder, **user) as process:
            try:
                while not _answers(pooled):
                    assert process.poll() is None
                    time.sleep(0.05)
                yield pooled
            finally:
                process.kill()


def _answers(url):
    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True


def _not_root(folder):
    """PostgreSQL refuses root. It runs as nobody, or under another id in a namespace if nobody cannot reach it."""
    if os.geteuid():
        return [], {}
    if not all(path.stat().st_mode & 0o001 for path in (PROGRAMS, *PROGRAMS.parents, *folder.parents)):
        return ["unshare", "--map-user=1000", "--map-group=1000"], {}
    nobody = pwd.getpwnam("nobody")
    for path in (folder, *folder.iterdir()):
        shutil.chown(path, nobody.pw_uid, nobody.pw_gid)
    return [], {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@contextmanager
def postgres_server(*, durable=False):
    """Unless it is durable it never waits for the disk, which loses nothing while the machine stays up."""
    with tempfile.TemporaryDirectory(prefix="afm-postgres-") as folder:
        server = Postgres(Path(folder), {} if durable else {"fsync": "off"})
        server.start()
        try:
            yield server
        finally:
            server.stop()
