"""The typed client for products, sync and async, and the classes of plugins. It needs only the base install."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

import grpc

from afm.client.connection import dial
from afm.client.credentials import ClientKey
from afm.client.grpc_errors import as_afm_errors
from afm.core.cost import Usage
from afm.core.episode import Episode, Score
from afm.core.errors import (
    AfmError,
    AgentFault,
    Conflict,
    Exhausted,
    Forbidden,
    InvalidInput,
    NotFound,
    Outage,
    Unauthenticated,
)
from afm.core.messages import Message
from afm.core.openai_format import read_conversation, read_tools, write_message
from afm.core.records import DEFAULT_PROJECT, Record, validated
from afm.core.rollouts import RolloutLimits
from afm.core.trajectory import Mode, SamplingChanges, Source, StopReason, ToolCall, Trajectory, Verdict
from afm.environments.base import Call, Environment
from afm.environments.tools import tool
from afm.ports.agent import AskRequest, AskStreamRequest, ListModelsRequest, SendFeedbackRequest, ServedModel
from afm.ports.agent import AskResponse as Answer
from afm.ports.agent import AskStreamResponse as Event
from afm.ports.rollouts import FinishRolloutRequest, OpenRolloutRequest, RolloutAccess
from afm.runtime.grpc.contracts import CONTRACTS, Method
from afm.runtime.settings.access import load_access_settings

__all__ = [
    "AfmError",
    "AgentFault",
    "Answer",
    "AsyncClient",
    "AsyncRollout",
    "Call",
    "Client",
    "Conflict",
    "Environment",
    "Episode",
    "Event",
    "Exhausted",
    "Feedback",
    "Forbidden",
    "InvalidInput",
    "Message",
    "Mode",
    "NotFound",
    "Options",
    "Outage",
    "Rollout",
    "RolloutOptions",
    "Score",
    "ServedModel",
    "Source",
    "StopReason",
    "ToolCall",
    "Trajectory",
    "Unauthenticated",
    "Usage",
    "Verdict",
    "tool",
]

_Asked = str | Sequence[Message | dict[str, Any]]
"""A question, or a conversation whose messages are ours or as OpenAI's API spells them."""

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_ASK, _ASK_STREAM, _LIST_MODELS, _SEND_FEEDBACK, _OPEN_ROLLOUT, _FINISH_ROLLOUT = (
    next(method for method in (*CONTRACTS["agent"].methods, *CONTRACTS["rollouts"].methods) if method.name == name)
    for name in ("ask", "ask_stream", "list_models", "send_feedback", "open_rollout", "finish_rollout")
)


class Options(TypedDict, total=False):
    """What is left out stays as the checkpoint has it."""

    model: str
    mode: Mode | Literal["instant", "reasoning", "agentic"] | None
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    corpus: str
    tools: Sequence[str]
    max_cost: float
    max_output_tokens: int
    samples: int
    selection: Literal["vote", "judge"]
    id: str
    user: str
    store: bool
    caller_tools: Sequence[dict[str, Any]]
    tool_choice: str
    json_schema: Mapping[str, Any]
    stop: Sequence[str]
    top_logprobs: int


class Feedback(TypedDict, total=False):
    """At least one of them."""

    rating: Literal["good", "bad"]
    right_answer: str
    comment: str


class RolloutOptions(TypedDict, total=False):
    model: str
    task_id: str
    question: str
    seconds: float
    calls: int
    output_tokens: int
    max_cost: float
    temperature: float
    seed: int


class _BaseRollout:
    def __init__(self, access: RolloutAccess, project: str, call: Callable[[Method, Record], Any]) -> None:
        self.id, self.url, self.key, self.model = access.id, access.url, access.key, access.model
        self.variables = access.variables
        """With these in its environment, a program that uses OpenAI's or Anthropic's client calls this rollout."""
        self.trajectory: Trajectory | None = None
        """Once it is finished."""
        self._project, self._call = project, call
        self._outcome = FinishRolloutRequest(project=project, key=self.key)
        """The last that `finish` was given. If that call failed, leaving the block sends it again."""

    def _finish_request(self, reward: float | None, answer: str, failure: str) -> FinishRolloutRequest:
        outcome = {"reward": reward, "answer": answer, "failure": failure}
        self._outcome = validated(FinishRolloutRequest, {"project": self._project, "key": self.key, **outcome})
        return self._outcome


class Rollout(_BaseRollout):
    def finish(self, reward: float | None = None, *, answer: str = "", failure: str = "") -> Trajectory:
        """Stores the trajectory with a reward from 0 to 1, or as wrong if the program failed on the model's text."""
        trajectory: Trajectory = self._call(_FINISH_ROLLOUT, self._finish_request(reward, answer, failure))
        self.trajectory = trajectory
        return trajectory


class AsyncRollout(_BaseRollout):
    async def finish(self, reward: float | None = None, *, answer: str = "", failure: str = "") -> Trajectory:
        """Stores the trajectory with a reward from 0 to 1, or as wrong if the program failed on the model's text."""
        trajectory: Trajectory = await self._call(_FINISH_ROLLOUT, self._finish_request(reward, answer, failure))
        self.trajectory = trajectory
        return trajectory


class _BaseClient:
    _grpc: Any

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        api_key_file: str | Path | None = None,
        project: str | None = None,
        tls: bool | str | Path = False,
        timeout: float | None = None,
    ) -> None:
        """The key defaults to AFM_API_KEY, and the project to the key's. `timeout` is in seconds, for each call.

        `api_key` may be an OIDC token. `api_key_file` holds a key or a token, and is read again for each call.
        `tls` is True to trust the public authorities, or the file of your own. The AFM_TLS_* variables also turn it on.
        """
        settings = load_access_settings(
            api_key=api_key, api_key_file=api_key_file, tls_ca_file=None if isinstance(tls, bool) else tls
        )
        self._channel = dial(self._grpc, address, settings, tls=bool(tls))
        self._key = ClientKey(settings, project or "")
        self._project, self._names_project = project or DEFAULT_PROJECT, bool(project)
        self._address, self._timeout = address, timeout
        self._gateway_url = settings.gateway_url or ""

    def _start(self, method: Method, request: Record) -> Any:
        codecs = (method.request_class.SerializeToString, method.response_class.FromString)
        rpc = getattr(self._channel, method.shape)(method.path, *codecs)
        message = method.write_request(request)
        if not self._names_project:
            method.scope_of(message).project = ""
        return rpc(message, timeout=self._timeout or method.deadline_seconds, metadata=self._key.metadata())

    def _ask_request(self, question: _Asked, options: Options) -> AskRequest:
        fields: dict[str, Any] = {**options, "project": self._project}
        if isinstance(question, list | tuple):
            given = [write_message(one) if isinstance(one, Message) else one for one in question]
            fields["messages"] = read_conversation(given).messages
        else:
            fields["question"] = question
        fields["caller_tools"] = read_tools(fields.get("caller_tools"))
        if isinstance(schema := fields.get("json_schema"), Mapping):
            fields["json_schema"] = json.dumps(dict(schema), ensure_ascii=False)
        fields["sampling"] = {name: fields.pop(name) for name in SamplingChanges.model_fields if name in fields}
        if isinstance(tools := fields.get("tools"), list) and any(isinstance(tool, dict) for tool in tools):
            raise InvalidInput("tools: It names the tools that the platform runs. Give your functions as caller_tools")
        if fields.get("tools") is not None:
            fields["tools"] = {"names": fields["tools"]}
        return validated(AskRequest, fields)

    def _feedback_request(self, answer_id: str, feedback: Feedback) -> SendFeedbackRequest:
        return validated(SendFeedbackRequest, {"project": self._project, "id": answer_id, "feedback": feedback})

    def _list_request(self) -> ListModelsRequest:
        return validated(ListModelsRequest, {"project": self._project})

    def _open_request(self, run: str, options: RolloutOptions) -> OpenRolloutRequest:
        if unknown := options.keys() - (known := RolloutOptions.__annotations__):
            raise InvalidInput(f"{min(unknown)}: A rollout has no such option. It has: {', '.join(known)}")
        fields: dict[str, Any] = {**options, "project": self._project, "run": run}
        fields["limits"] = {name: fields.pop(name) for name in RolloutLimits.model_fields if name in fields}
        return validated(OpenRolloutRequest, fields)


class Client(_BaseClient):
    """Safe to share between threads."""

    _grpc = grpc

    def ask(self, question: _Asked, **options: Unpack[Options]) -> Answer:
        answer: Answer = self._call(_ASK, self._ask_request(question, options))
        return answer

    def stream(self, question: _Asked, **options: Unpack[Options]) -> Generator[Event]:
        """The last event has the result. Closing the stream cancels the work."""
        call = self._start(_ASK_STREAM, AskStreamRequest(ask=self._ask_request(question, options)))
        try:
            with as_afm_errors(_ASK_STREAM, self._address):
                yield from map(_ASK_STREAM.read_result, call)
        finally:
            call.cancel()

    def feedback(self, answer_id: str, **feedback: Unpack[Feedback]) -> None:
        """Replaces any earlier feedback on that answer."""
        self._call(_SEND_FEEDBACK, self._feedback_request(answer_id, feedback))

    def models(self) -> list[ServedModel]:
        return list(self._call(_LIST_MODELS, self._list_request()))

    @contextmanager
    def rollout(self, run: str, **options: Unpack[RolloutOptions]) -> Iterator[Rollout]:
        """Records a program's calls to a model, under the name `run`. Left unfinished, it is stored as unscored."""
        access = self._call(_OPEN_ROLLOUT, self._open_request(run, options)).through(self._gateway_url)
        rollout = Rollout(access, self._project, self._call)
        try:
            yield rollout
        finally:
            if not rollout.trajectory:
                with suppress(AfmError):  # The service then stores it when its time is up.
                    rollout.trajectory = self._call(_FINISH_ROLLOUT, rollout._outcome)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _call(self, method: Method, request: Record) -> Any:
        with as_afm_errors(method, self._address):
            return method.read_result(self._start(method, request))


class AsyncClient(_BaseClient):
    """Make it on the event loop that will use it. Cancelling a call cancels the work."""

    _grpc = grpc.aio

    async def ask(self, question: _Asked, **options: Unpack[Options]) -> Answer:
        answer: Answer = await self._call(_ASK, self._ask_request(question, options))
        return answer

    async def stream(self, question: _Asked, **options: Unpack[Options]) -> AsyncGenerator[Event]:
        """The last event has the result. Closing the stream cancels the work."""
        call = self._start(_ASK_STREAM, AskStreamRequest(ask=self._ask_request(question, options)))
        try:
            with as_afm_errors(_ASK_STREAM, self._address):
                async for message in call:
                    yield _ASK_STREAM.read_result(message)
        finally:
            call.cancel()

    async def feedback(self, answer_id: str, **feedback: Unpack[Feedback]) -> None:
        """Replaces any earlier feedback on that answer."""
        await self._call(_SEND_FEEDBACK, self._feedback_request(answer_id, feedback))

    async def models(self) -> list[ServedModel]:
        return list(await self._call(_LIST_MODELS, self._list_request()))

    @asynccontextmanager
    async def rollout(self, run: str, **options: Unpack[RolloutOptions]) -> AsyncIterator[AsyncRollout]:
        """Records a program's calls to a model, under the name `run`. Left unfinished, it is stored as unscored."""
        access = (await self._call(_OPEN_ROLLOUT, self._open_request(run, options))).through(self._gateway_url)
        rollout = AsyncRollout(access, self._project, self._call)
        try:
            yield rollout
        finally:
            if not rollout.trajectory:
                with suppress(AfmError):  # The service then stores it when its time is up.
                    rollout.trajectory = await self._call(_FINISH_ROLLOUT, rollout._outcome)

    async def aclose(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _call(self, method: Method, request: Record) -> Any:
        with as_afm_errors(method, self._address):
            return method.read_result(await self._start(method, request))
