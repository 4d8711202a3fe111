"""The three places where a program can run: a process group on this machine, a pod, or a server at a URL."""

import asyncio
import json
import logging
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext, suppress
from functools import partial
from http import HTTPStatus
from typing import cast

import aiohttp
from pydantic import JsonValue
from yarl import URL

from afm.core.errors import AfmError, AgentFault, InvalidInput, MissingResource, Outage
from afm.ports.environment import (
    HIDDEN,
    PROGRAM_STDERR_BYTES,
    PROGRAM_STDOUT_BYTES,
    SHORTEST_SECRET,
    Environments,
    RunProgramRequest,
    RunProgramResponse,
)
from afm.recipe.program import ProgramSpec
from afm.runtime.http.session import open_session, read_at_most
from afm.runtime.processes.group import Tail, run_in_group
from afm.runtime.settings import Settings
from afm_trainers.core.programs.contract import last_line
from afm_trainers.core.programs.sources import shell_scripts_with_crlf

_PROCESSES_PER_CORE = 4
_CONNECT_SECONDS = 30
_STOP_SECONDS = 5
# It is a list of what is safe, since the platform's secrets can have any name: an MCP server's file may refer to them.
_INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH"),
    *("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "NODE_PATH", "JAVA_HOME"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)
# That library would otherwise send each episode to OpenAI, with the rollout's key.
_DEFAULT_VARIABLES = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}
_UNAVAILABLE = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)

logger = logging.getLogger(__name__)


class Launch(ABC):
    """One episode's place to run the program."""

    stderr = b""
    """The end of what the program last wrote there, or of its server's reply to a request that failed."""

    @abstractmethod
    async def run(self, given: dict[str, JsonValue], variables: Mapping[str, str]) -> str:
        """Returns its last line. Raises AgentFault if it fails, and Outage if what it runs on does."""


Launcher = Callable[[], AbstractAsyncContextManager[Launch]]
"""It waits until the program can start at once, so that no queue counts against the program's time."""


@asynccontextmanager
async def open_launcher(
    spec: ProgramSpec, project: str, environments: Environments, settings: Settings
) -> AsyncIterator[Launcher]:
    if spec.url:
        async with open_session() as session:
            server = _Server(spec.url, session, settings.program_key.get_secret_value())
            yield lambda: nullcontext(_Request(server))
    elif settings.programs_in_pods:
        if not spec.image:
            raise InvalidInput("On a cluster, a program's command runs in a pod: name its `image` beside the command")
        yield partial(_in_pod, spec, project, environments)
    else:
        if missing := [name for name in spec.pass_env if name not in os.environ]:
            raise MissingResource(f"The program inherits the variable {missing[0]}, which is not set")
        for script in await asyncio.to_thread(shell_scripts_with_crlf, spec):
            logger.warning("%s has Windows line endings (CRLF), which a shell cannot read. Save it with LF.", script)
        most = settings.program_processes or _PROCESSES_PER_CORE * len(os.sched_getaffinity(0))
        yield partial(_in_process, spec, asyncio.Semaphore(most))


@asynccontextmanager
async def _in_process(spec: ProgramSpec, slots: asyncio.Semaphore) -> AsyncIterator[Launch]:
    async with slots:
        yield _Process(spec)


class _Process(Launch):
    def __init__(self, spec: ProgramSpec) -> None:
        self._spec = spec

    async def run(self, given: dict[str, JsonValue], variables: Mapping[str, str]) -> str:
        spec, stdout, stderr = self._spec, Tail(PROGRAM_STDOUT_BYTES), Tail(PROGRAM_STDERR_BYTES)
        inherited = {name: os.environ[name] for name in (*_INHERITED, *spec.pass_env) if name in os.environ}
        own = _DEFAULT_VARIABLES | inherited | spec.env | dict(variables)
        direct = own.get("no_proxy") or own.get("NO_PROXY"), URL(variables["OPENAI_BASE_URL"]).host
        own |= dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if "*" in direct else ",".join(filter(None, direct)))
        try:
            exit_code = await run_in_group(spec.arguments, own, spec.folder, _as_line(given), stdout, stderr)
        except OSError as error:
            if error.filename:
                raise InvalidInput(f"The program cannot be started: {error.filename}: {error.strerror}") from None
            raise Outage(f"The program cannot be started: {error.strerror}") from None
        finally:
            self.stderr = bytes(stderr.data)
        return _last_line(exit_code, bytes(stdout.data))


@asynccontextmanager
async def _in_pod(spec: ProgramSpec, project: str, environments: Environments) -> AsyncIterator[Launch]:
    pod = _Pod(spec, project, environments)
    async with aclosing(pod.responses):
        try:
            await pod.exchange(RunProgramRequest(project=project, image=spec.image, secrets=spec.secrets))
            yield pod
        finally:
            pod.requests.put_nowait(None)


class _Pod(Launch):
    def __init__(self, spec: ProgramSpec, project: str, environments: Environments) -> None:
        self._spec, self._project = spec, project
        self.requests: asyncio.Queue[RunProgramRequest | None] = asyncio.Queue()
        self.responses = cast(AsyncGenerator[RunProgramResponse], environments.run_program(self._outgoing()))

    async def run(self, given: dict[str, JsonValue], variables: Mapping[str, str]) -> str:
        own = _DEFAULT_VARIABLES | self._spec.env | dict(variables)
        request = RunProgramRequest(
            project=self._project, arguments=self._spec.arguments, variables=own, stdin=_as_line(given)
        )
        running = asyncio.create_task(self.exchange(request))
        try:
            ended = await asyncio.shield(running)
        except asyncio.CancelledError:  # What it has written may tell why it ran out of time.
            self.requests.put_nowait(None)
            with suppress(AfmError, TimeoutError):
                self.stderr = (await asyncio.wait_for(running, _STOP_SECONDS)).stderr
            raise
        self.stderr = ended.stderr
        if ended.fault:
            raise AgentFault(ended.fault)
        return _last_line(ended.exit_code, ended.stdout)

    async def exchange(self, request: RunProgramRequest) -> RunProgramResponse:
        self.requests.put_nowait(request)
        try:
            response = await anext(self.responses, None)
        except AfmError as error:
            raise type(error)(f"The program's pod: {error}") from None
        if response is None:
            raise Outage("The environment service has ended the program's pod")
        return response

    async def _outgoing(self) -> AsyncIterator[RunProgramRequest]:
        while request := await self.requests.get():
            yield request


class _Server:
    """One that has never been reached is a fault of the set-up. One that has gone away since is an outage."""

    def __init__(self, url: str, session: aiohttp.ClientSession, key: str) -> None:
        self._url, self._session, self._key = url, session, key
        # A POST is never sent twice, so one on a kept connection that the server has just closed would be lost.
        self._headers = {"Connection": "close"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._was_reached = False

    def without_key(self, reply: bytes) -> bytes:
        """A server that refuses a key may quote it."""
        return reply.replace(self._key.encode(), HIDDEN.encode()) if len(self._key) >= SHORTEST_SECRET else reply

    async def post(self, body: dict[str, JsonValue]) -> tuple[int, bytes]:
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
        try:
            async with self._session.post(
                self._url, json=body, headers=self._headers, timeout=timeout, allow_redirects=False
            ) as response:
                self._was_reached = True
                return response.status, await read_at_most(response, PROGRAM_STDOUT_BYTES)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = error if isinstance(error, aiohttp.ClientConnectorError) else "connecting timed out"
            kind = Outage if self._was_reached else MissingResource
            raise kind(f"The agent's URL cannot be reached: {cause}") from None
        except aiohttp.ClientError as error:  # Its text may quote the URL, and so a password.
            raise Outage(f"The exchange with the agent's URL broke off ({type(error).__name__})") from None
        except ValueError:
            raise InvalidInput("The agent's URL is not valid, or holds a password beside AFM_PROGRAM_KEY") from None


class _Request(Launch):
    def __init__(self, server: _Server) -> None:
        self._server = server

    async def run(self, given: dict[str, JsonValue], variables: Mapping[str, str]) -> str:
        status, reply = await self._server.post(given | {"env": dict(variables)})
        if status in _UNAVAILABLE:
            raise Outage(f"The agent's URL answered {status}")
        if not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            self.stderr = self._server.without_key(reply)[-PROGRAM_STDERR_BYTES:]
            raise AgentFault(f"The agent's URL answered {status}.")
        if len(reply) > PROGRAM_STDOUT_BYTES:
            raise AgentFault(f"The agent's reply is over {PROGRAM_STDOUT_BYTES // 2**20} MiB.")
        text = reply.decode(errors="replace").strip()
        with suppress(ValueError):  # Web frameworks send a returned string as JSON.
            text = json.loads(text) if text.startswith('"') else text
        return text


def _as_line(given: dict[str, JsonValue]) -> bytes:
    return f"{json.dumps(given)}\n".encode()


def _last_line(exit_code: int, stdout: bytes) -> str:
    if exit_code < 0:
        raise AgentFault(f"The program was ended by a signal ({signal.strsignal(-exit_code)}).")
    if exit_code:
        raise AgentFault(f"The program exited with {exit_code}.")
    return last_line(stdout)
