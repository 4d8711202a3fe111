"""Settings of the model back ends."""

import shlex
from typing import Literal

from pydantic import AliasChoices, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings

from afm.core.env_variables import AFM_VARIABLES
from afm.core.records import DEVICE, Label, Name
from afm.recipe.agent import AgentSpec
from afm.recipe.field_aliases import SpecWithAliases
from afm.runtime.settings.tools import ChatField, ExtraFields, HttpUrl, Several

Backend = Literal["embedded", "vllm"]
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


class ModelSettings(BaseSettings):
    model_config = AFM_VARIABLES

    model_backend: Backend = "embedded"
    """The inference engine that runs checkpoints: the built-in PyTorch engine (`embedded`), or vLLM."""
    engine_loaded_models: int = Field(default=2, ge=1)
    """The most checkpoints that the model service keeps loaded at once. With at least 2, moving an alias is quick."""

    device: str = Field(default="", pattern=DEVICE)
    """The PyTorch device for the embedded engine and for training. Default: `cuda` if there is a GPU, otherwise
    `cpu`."""
    engine_cache_mib: int = Field(default=512, ge=1)
    """The size in MiB of each model's KV cache in the embedded engine. It is always large enough for one whole
    context."""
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

    @field_validator("vllm_command", "vllm_arguments")
    @classmethod
    def _is_quoted_whole(cls, text: str) -> str:
        shlex.split(text)
        return text
