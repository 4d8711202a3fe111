"""A real Valkey, which `make programs` installs."""

import socket
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.command import ROOT

PASSWORD = "valkey-password"


@contextmanager
def valkey_server(folder, port=0):
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
    command = [ROOT / ".venv/programs/bin/valkey-server", *options]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept connections" in line for line in process.stdout)
            yield SimpleNamespace(url=f"valkey://:{PASSWORD}@127.0.0.1:{port}", port=port, process=process)
        finally:
            process.kill()
