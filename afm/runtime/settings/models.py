"""Settings of the model back ends."""

import shlex
from typing import Literal

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings

from afm.core.records import DEVICE, Label, Name, Spec
from afm.core.variables import AFM_VARIABLES
from afm.recipe.agent import AgentSpec
from afm.runtime.settings.tools import ChatField, ExtraFields, HttpUrl, Several

Backend = Literal["embedded", "vllm"]
History = Literal["turns", "single"]


class ChatModelSettings(Spec):
    url: HttpUrl
    """Of an OpenAI-style server."""
    model: Label = Field(min_length=1)
    """Its name there."""
    key: SecretStr = SecretStr("")
    """Sent as a bearer token."""
    stream: bool = False
    """Asks for streamed replies."""
    history: History = "turns"
    """Tools' results are the user's messages, or all after the prompt is a `single` message of the assistant's, as the
    authors' clients send it."""
    omit: Several[ChatField] = ()
    """Fields that are left out of each request, even where they were set, such as `["temperature"]`."""
    extra: ExtraFields = Field(default_factory=dict)
    """Fields that are added to each request, or replace ours, such as `{"reasoning_effort": "low"}`."""
    seconds: float = Field(default=600, gt=0, le=3000)
    """The wait for one reply."""
    patience_seconds: float = Field(default=60, ge=0, le=3000)
    """How long a server that has worked is tried again, once it fails."""
    agent: AgentSpec = Field(default_factory=AgentSpec)
    """As in a recipe. With no corpus named, it searches the web if a provider is set, and else `default`."""


class ModelSettings(BaseSettings):
    model_config = AFM_VARIABLES

    model_backend: Backend = "embedded"
    """What runs the weights."""
    engine_loaded_models: int = Field(default=2, ge=1)
    """Checkpoints kept in memory. An alias move needs two to be quick."""

    device: str = Field(default="", pattern=DEVICE)
    """The torch device of the embedded engine and of training. Default: `cuda` if there is a GPU, else `cpu`."""
    engine_cache_mib: int = Field(default=512, ge=1)
    """Each embedded model's KV cache. It always holds one whole context."""
    engine_batch_size: int = Field(default=256, ge=1)
    """Requests that the embedded engine runs at once."""

    vllm_urls: Several[HttpUrl] = ()
    """Servers that are already running. With these set, none is started, and the back end is vLLM."""
    vllm_key: SecretStr = SecretStr("")
    """For the servers of `AFM_VLLM_URLS`."""
    vllm_command: str = ""
    """The program. Default: `vllm`."""
    vllm_arguments: str = ""
    """More of its arguments, such as `--tensor-parallel-size 4`."""
    vllm_replicas: int = Field(default=1, ge=1, le=64)
    """Servers for each model."""
    vllm_gpus: Several[Label] = ()
    """Those that the servers share out, such as `6,7`. Default: those of `CUDA_VISIBLE_DEVICES`."""
    vllm_start_seconds: float = Field(default=1800, gt=0, le=3500)
    """The wait for a server to start."""

    chat_models: dict[Name, ChatModelSettings] = Field(default_factory=dict)
    """Models behind OpenAI-style routes, as JSON, by the name that follows `chat/`."""

    @field_validator("vllm_command", "vllm_arguments")
    @classmethod
    def _is_quoted_whole(cls, text: str) -> str:
        shlex.split(text)
        return text
