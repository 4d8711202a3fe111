"""Every service in a process of its own, with keys, on PostgreSQL, Valkey and S3. Each part can be killed."""

import json
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol, get_args

import psutil

from afm.runtime.settings import ServiceName
from tests.support.command import AFM, ROOT
from tests.support.postgres import free_ports, postgres_server
from tests.support.seaweed import seaweed_server
from tests.support.valkey import valkey_server

SERVICES = (*get_args(ServiceName), "gateway")


def own_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """No setting of the shell's reaches the soak's servers."""
    return {name: value for name, value in os.environ.items() if not name.startswith("AFM_")} | dict(variables)


def own_tools(folder: Path) -> dict[str, str]:
    stock = {"command": sys.executable, "args": [str(ROOT / "tests/support/mcp_server.py")]}
    (folder / "tools.json").write_text(json.dumps({"mcpServers": {"stock": stock}}))
    return {"AFM_MCP_SERVERS": str(folder / "tools.json")}


class Part(Protocol):
    def start(self) -> None:
        """Returns when it is ready."""

    def stop(self) -> None:
        """Without warning."""


class Service:
    def __init__(self, name: str, port: int, folder: Path, variables: Mapping[str, str]) -> None:
        self.variables = {**variables, "AFM_HOME": str(folder / name)}
        self.log = folder / f"{name}.log"
        self._command = [*AFM, "serve", name, "--port", str(port)]
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> None:
        with self.log.open("a") as log:
            env = own_variables(self.variables)
            self._process = subprocess.Popen(self._command, stdout=subprocess.PIPE, stderr=log, text=True, env=env)
        if not (self._process.stdout and self._process.stdout.readline()):
            raise SystemExit(self.log.read_text())

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                process.kill()

    def resident_mib(self) -> tuple[int, float] | None:
        """With the id of the process."""
        process = self._process
        return (process.pid, psutil.Process(process.pid).memory_info().rss / 2**20) if process else None


class _Valkey:
    def __init__(self, folder: Path, port: int) -> None:
        self._place, self._running = (folder, port), ExitStack()

    def start(self) -> None:
        self.url: str = self._running.enter_context(valkey_server(*self._place)).url

    def stop(self) -> None:
        self._running.close()


class Installation:
    def __init__(self, folder: Path, stack: ExitStack, more: Mapping[str, str]) -> None:
        valkey_port, *ports = free_ports(len(SERVICES) + 1)
        postgres, s3 = stack.enter_context(postgres_server(durable=True)), stack.enter_context(seaweed_server())
        valkey = _Valkey(folder, valkey_port)
        valkey.start()
        stack.callback(valkey.stop)
        self.addresses = {name: f"127.0.0.1:{port}" for name, port in zip(SERVICES, ports, strict=True)}
        self.url = f"http://{self.addresses.pop('gateway')}"
        self.service_key = secrets.token_hex(24)
        variables = {
            **{f"AFM_ADDRESSES__{name.upper()}": address for name, address in self.addresses.items()},
            **{f"AFM_{name.upper()}": value for name, value in s3.new_settings().items()},
            "AFM_DATABASE_URL": postgres.new_database(),
            "AFM_CACHE_URL": valkey.url,
            "AFM_SERVICE_KEY": self.service_key,
            "AFM_STORE_REQUESTS": "true",
            **own_tools(folder),
            "AFM_LOG_FORMAT": "json",
            "AFM_WORKERS": "1",
            "OMP_NUM_THREADS": "1",
            **more,
        }
        self.services = {
            name: Service(name, port, folder, variables | {"AFM_METRICS_PORT": str(metrics_port)})
            for name, port, metrics_port in zip(SERVICES, ports, free_ports(len(SERVICES)), strict=True)
        }
        for service in self.services.values():
            stack.callback(service.stop)
            service.start()
        self.parts: dict[str, Part] = {**self.services, "postgresql": postgres, "valkey": valkey, "s3": s3}


@contextmanager
def installed(folder: Path, variables: Mapping[str, str]) -> Iterator[Installation]:
    with ExitStack() as stack:
        yield Installation(folder, stack, variables)
