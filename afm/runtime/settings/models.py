"""Settings of the model back ends."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings

from afm.core.env_variables import AFM_VARIABLES
from afm.core.errors import Conflict
from afm.core.extras import install_command
from afm.core.records import DEVICE, Label, Name
from afm.ports.model import BackendName
from afm.recipe.agent import AgentSpec
from afm.recipe.field_aliases import SpecWithAliases
from afm.runtime.settings.tools import ChatField, ExtraFields, HttpUrl, Several

History = Literal["turns", "single"]


class ChatModelSettings(SpecWithAliases):
    url: HttpUrl
    """The base URL of a server with an OpenAI-compatible API."""
    model: Label = Field(min_length=1)
    """The name by which that server knows the model."""
    key: SecretStr = SecretStr("")
    """The server's API key, which is sent as a bearer token."""
    stream: bool = False
    """Whether the server is asked to stream its replies."""
    history: History = "turns"
    """How earlier turns are sent. With `turns`, tool results are user messages. With `single`, everything after the
    prompt is one assistant message, as the AFM authors' clients send it."""
    omit: Several[ChatField] = ()
    """Request fields that are never sent, for servers that reject them, such as `["temperature"]`."""
    extra: ExtraFields = Field(default_factory=dict)
    """Fields that are added to each request, or replace the usual values, such as `{"reasoning_effort": "low"}`."""
    seconds: float = Field(default=600, gt=0, le=3000)
    """The most seconds to wait for one reply."""
    patience_seconds: float = Field(
        default=60,
        ge=0,
        le=3000,
        validation_alias=AliasChoices("retrySeconds", "patienceSeconds", "retry_seconds", "patience_seconds"),
    )
    """The seconds for which calls are retried when a server that has worked before starts to fail."""
    agent: AgentSpec = Field(default_factory=AgentSpec)
    """The model's agent settings, with the fields of a recipe's `agent` section. If they name no corpus, it searches
    the web when a provider is set, and otherwise the corpus `default`."""

    @field_validator("agent")
    @classmethod
    def _has_no_program(cls, agent: AgentSpec) -> AgentSpec:
        if agent.program:
            raise ValueError("A program belongs in a recipe, or after --agent-command")
        return agent


class ModelSettings(BaseSettings):
    model_config = AFM_VARIABLES

    model_backend: BackendName = "embedded"
    """The inference engine that runs checkpoints: the built-in PyTorch engine (`embedded`), or vLLM."""
    engine_loaded_models: int = Field(default=2, ge=1)
    """The most checkpoints that the model service keeps loaded at once. With at least 2, moving an alias is quick."""
    dedicated_sampler: bool = False
    """Whether this model service samples for one trainer, on GPUs that nothing else uses. It then gives one model all
    of their memory, and connects to the trainer to receive weights. `afm run` sets it if `AFM_VLLM_GPUS` names
    other GPUs than the trainer's."""
    samplers: Several[Annotated[str, Field(pattern=r"^[^\s/]+:[0-9]{1,5}$")]] = Field(default=(), max_length=256)
    """The HOST:PORT of each model service in the pool that samples RL's rollouts. Default: the run's own model service
    is the only sampler."""
    sampler_wait_seconds: float = Field(default=600, gt=0, le=86_400)
    """The most seconds that RL waits for its samplers to answer at the start, and for one to come back when all are
    lost."""
    weight_transfer: Literal["auto", "collective", "file"] = "auto"
    """How RL sends whole weights to its samplers. `collective` broadcasts them (by NCCL or gloo, or in memory), or else
    fails. `file` writes a file. `auto` broadcasts them where it can, and otherwise says why it uses a file."""
    weight_transfer_seconds: float = Field(default=300, gt=0, le=1200)
    """The most seconds that a trainer and its samplers wait for one another to join a broadcast, or for one layer."""

    device: str = Field(default="", pattern=DEVICE)
    """The PyTorch device for the embedded engine and for training. Default: `cuda` if there is a GPU, otherwise
    `cpu`."""
    engine_cache_mib: int = Field(default=512, ge=1)
    """The size in MiB of each model's KV cache in the embedded engine. It is always large enough for one whole
    context. If this is unset, a dedicated sampler on a GPU uses the memory that the weights leave."""
    engine_batch_size: int = Field(default=256, ge=1)
    """The most requests that the embedded engine runs in one batch."""

    vllm_urls: Several[HttpUrl] = ()
    """The URLs of vLLM servers that are already running. If they are set, vLLM is the back end and no server is
    started."""
    vllm_key: SecretStr = SecretStr("")
    """The API key of the servers in `AFM_VLLM_URLS`."""
    vllm_command: str = ""
    """The command that starts a vLLM server. Default: `vllm`."""
    vllm_arguments: str = ""
    """Additional command-line arguments for vLLM, such as `--tensor-parallel-size 4`."""
    vllm_replicas: int = Field(default=1, ge=1, le=64)
    """The number of vLLM servers that are started for each model."""
    vllm_gpus: Several[Label] = ()
    """The GPUs that are divided among the vLLM servers, such as `6,7`. Default: those in `CUDA_VISIBLE_DEVICES`."""
    vllm_start_seconds: float = Field(default=1800, gt=0, le=3500)
    """The most seconds to wait for a vLLM server to start."""

    chat_models: dict[Name, ChatModelSettings] = Field(default_factory=dict)
    """Models behind OpenAI-compatible APIs, as a JSON object. The entry `NAME` is used as the model `chat/NAME`."""

    @property
    def loaded_models(self) -> int:
        is_alone = self.dedicated_sampler and "engine_loaded_models" not in self.model_fields_set
        return 1 if is_alone else self.engine_loaded_models

    @property
    def backend(self) -> BackendName:
        return "vllm" if self.vllm_urls else self.model_backend

    def vllm_program(self) -> list[str]:
        name, *arguments = shlex.split(self.vllm_command) or ["vllm"]
        program = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
        if program is None:
            raise Conflict(f"{name} was not found. Set AFM_VLLM_COMMAND, or run: {install_command('vllm')}")
        return [program, *arguments]

    @field_validator("samplers")
    @classmethod
    def _are_distinct(cls, samplers: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(samplers)) < len(samplers):
            raise ValueError("Name each sampler once")
        return samplers

    @field_validator("vllm_command", "vllm_arguments")
    @classmethod
    def _is_quoted_whole(cls, text: str) -> str:
        shlex.split(text)
        return text
