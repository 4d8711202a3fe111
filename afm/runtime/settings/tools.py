"""Settings of the tool and reward services."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, NonNegativeFloat, SecretStr, model_validator
from pydantic_settings import BaseSettings, NoDecode

from afm.core.records import DEFAULT_PROJECT, HTTP_URL, Label, Name
from afm.core.upstream import CallBudget, DollarBudget, Upstream
from afm.core.variables import AFM_VARIABLES
from afm.ports.sandbox import MAX_OUTPUT_BYTES

ItemT = TypeVar("ItemT")


def _split(value: object) -> object:
    return re.findall(r"[^|,\s]+", value) if isinstance(value, str) else value


def _is_cache_url(value: object) -> object:
    if isinstance(value, str) and not re.match(r"(valkeys?|rediss?|unix)://", value):
        raise ValueError("Must start with valkey://, redis://, their TLS forms with an s, or unix://")
    return value


def _leaves_the_call_alone(fields: dict[str, Any]) -> dict[str, Any]:
    if taken := fields.keys() & {"model", "messages", "stream"}:
        raise ValueError(f"{min(taken)} cannot be set here")
    return fields


def _cores() -> int:
    return os.cpu_count() or 1


def _also(*names: str) -> Any:
    """The variable's own name, and then those that the authors' servers read."""
    return Field(validation_alias=AliasChoices(*names))


Several = Annotated[tuple[ItemT, ...], NoDecode, BeforeValidator(_split)]
HttpUrl = Annotated[str, Field(pattern=HTTP_URL)]
Keys = Several[SecretStr]
ChatField = Literal[
    "temperature",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
    "max_tokens",
    "max_completion_tokens",
    "stream_options",
]
ExtraFields = Annotated[dict[str, Any], Field(max_length=100), AfterValidator(_leaves_the_call_alone)]


class ToolSettings(BaseSettings):
    model_config = AFM_VARIABLES

    cache_url: Annotated[SecretStr | None, BeforeValidator(_is_cache_url)] = None
    """Valkey or Redis for the tools' cache, as `valkey://:PASSWORD@HOST:PORT`. Default: a SQLite file in the home."""
    cache_seconds: float = Field(default=7 * 24 * 3600, gt=0, le=10**9)
    """How long a reply from outside is kept."""
    cache_mib: int = Field(default=4096, ge=1)
    """The size of the cache's SQLite file."""
    max_calls: CallBudget | None = None
    """Each run's budget of calls to the outside. A recipe can only lower it."""
    max_dollars: DollarBudget | None = None
    """Each run's budget for calls to the outside. A recipe can only lower it."""
    record: Name | None = None
    """The recording that keeps each reply from outside."""
    replay: Name | None = None
    """The recording that alone gives those replies."""
    provider_rounds: int = Field(default=4, ge=1, le=20)
    """The tries of one call to the outside."""
    provider_patience_seconds: float = Field(default=30, ge=0, le=120)
    """The waits between those tries, in all."""
    provider_concurrency: int = Field(default=64, ge=1, le=4096)
    """Calls in flight to one provider."""

    search_providers: Several[Literal["serper", "brave", "searxng"]] = ()
    """In the order to try them. Default: those that have a key or a URL."""
    search_seconds: float = Field(default=15, gt=0, le=120)
    """The wait for a search provider."""
    serper_keys: Annotated[Keys, _also("AFM_SERPER_KEYS", "WEB_SEARCH_SERPER_API_KEY", "SERPER_API_KEY")] = ()
    """Used in turn."""
    serper_url: Annotated[HttpUrl, _also("AFM_SERPER_URL", "SERPAPI_BASE_URL")] = "https://google.serper.dev/search"
    """Serper's route."""
    serper_price: NonNegativeFloat = 0.001
    """Dollars for one page of ten results."""
    brave_keys: Keys = ()
    """Used in turn."""
    brave_url: HttpUrl = "https://api.search.brave.com/res/v1/web/search"
    """Brave's route."""
    brave_price: NonNegativeFloat = 0.005
    """Dollars for one page of twenty results."""
    searxng_url: HttpUrl | None = None
    """An instance with `json` in its `search.formats`."""
    embedding_model: str = "intfloat/e5-small-v2"
    """The E5 model for new dense indexes. The default knows only English."""

    crawl_providers: Several[Literal["direct", "jina"]] = ()
    """In the order to try them. Default: `direct`, after `jina` if that has a key."""
    crawl_allowed_hosts: Several[str] = ()
    """Internal hosts that may be read: `wiki.corp`, `*.corp` or `wiki.corp:8443`."""
    crawl_seconds: float = Field(default=30, gt=0, le=120)
    """A page's time on the network, over all its redirects."""
    crawl_page_mib: int = Field(default=20, ge=1, le=256)
    """A page's size once it is unpacked."""
    crawl_per_host: int = Field(default=4, ge=1, le=256)
    """Requests in flight to one host, from each replica."""
    jina_keys: Annotated[Keys, _also("AFM_JINA_KEYS", "JINA_API_KEY")] = ()
    """Used in turn."""
    jina_url: HttpUrl = "https://r.jina.ai/"
    """Jina's reader."""
    jina_price: NonNegativeFloat = 0.00005
    """Dollars for 1,000 tokens."""

    chat_seconds: float = Field(default=120, gt=0, le=480)
    """The wait for the summariser or the judge."""
    summary_url: Annotated[HttpUrl | None, _also("AFM_SUMMARY_URL", "SUMMARY_OPENAI_API_BASE_URL")] = None
    """An OpenAI-style server that shortens pages. Unset, sentences are chosen."""
    summary_model: Annotated[Label, _also("AFM_SUMMARY_MODEL", "SUMMARY_MODEL")] = ""
    """The summariser's name there."""
    summary_keys: Annotated[Keys, _also("AFM_SUMMARY_KEYS", "SUMMARY_OPENAI_API_KEY")] = ()
    """Used in turn."""
    summary_input_price: NonNegativeFloat = 0.0
    """Dollars for 1,000 tokens."""
    summary_output_price: NonNegativeFloat = 0.0
    """Dollars for 1,000 tokens."""
    summary_max_tokens: int = Field(default=4096, ge=16, le=1_048_576)
    """The most tokens in one reply of the summariser, its thinking included."""
    summary_omit: Several[ChatField] = ()
    """Fields that are left out of each request to the summariser."""
    summary_extra: ExtraFields = Field(default_factory=dict)
    """Fields that are added to each request to the summariser, as JSON, such as `{"reasoning_effort": "low"}`."""
    summary_allowed_urls: Several[HttpUrl] = ()
    """Summarisers that a caller may name. They get the caller's key, never the server's."""
    judge_url: Annotated[HttpUrl | None, _also("AFM_JUDGE_URL", "GRM_BASE_URL")] = None
    """An OpenAI-style server, for the `judge` verifier and to pick among samples."""
    judge_model: Annotated[Label, _also("AFM_JUDGE_MODEL", "GRM_MODEL_NAME")] = ""
    """The judge's name there."""
    judge_keys: Annotated[Keys, _also("AFM_JUDGE_KEYS", "GRM_API_KEY")] = ()
    """Used in turn."""
    judge_input_price: NonNegativeFloat = 0.0
    """Dollars for 1,000 tokens."""
    judge_output_price: NonNegativeFloat = 0.0
    """Dollars for 1,000 tokens."""
    judge_max_tokens: int = Field(default=4096, ge=16, le=1_048_576)
    """The most tokens in one reply of the judge, its thinking included. If it needs more, the answer is unscored."""
    judge_omit: Several[ChatField] = ()
    """Fields that are left out of each request to the judge."""
    judge_extra: ExtraFields = Field(default_factory=dict)
    """Fields that are added to each request to the judge, as JSON, such as `{"temperature": 0}`."""

    workers: int = Field(default_factory=_cores, ge=1)
    """Processes in each pool that reads pages or verifies answers. Default: the number of cores."""
    worker_seconds: float = Field(default=5, gt=0, le=120)
    """CPU time for verifying one answer."""

    nsjail: str = ""
    """The program. Default: the one on `PATH`, else the `nsjail` extra's, which is a third party's build."""
    sandbox_mode: Literal["warm", "fresh"] = "warm"
    """`fresh` starts an nsjail for each snippet."""
    sandbox_seconds: int = Field(default=20, ge=1, le=300)
    """A snippet's wall time, less the time that it waits for a core."""
    sandbox_cpu_seconds: int = Field(default=10, ge=1, le=300)
    """The CPU time of all of a snippet's processes."""
    sandbox_memory_mib: int = Field(default=1024, ge=384)
    """Each process's address space, and the memory of all together."""
    sandbox_output_bytes: int = Field(default=20_000, ge=1, le=MAX_OUTPUT_BYTES)
    """A snippet's stdout, and its stderr."""
    sandbox_workers: int = Field(default_factory=_cores, ge=1)
    """Snippets that run at once. Default: the number of cores."""
    sandbox_queue: int = Field(default=1024, ge=0)
    """Snippets that wait. More are refused at once."""

    mcp_servers: Path | None = None
    """A JSON file with the usual `mcpServers` object."""
    tool_seconds: float = Field(default=60, gt=0, le=600)
    """The wait for a tool of your own."""

    gateway_search_form: Literal["a2fm", "afm"] = "a2fm"
    """What `POST /search` gives: A²FM's Markdown, or AFM's `organic` list."""
    gateway_corpus: Label = ""
    """What `POST /search` searches. Default: the web if a provider is set, and else `default`."""
    gateway_project: Name = DEFAULT_PROJECT
    """Whose models, corpus and budget the HTTP routes use."""
    gateway_run: Label = "gateway"
    """The run whose budget the authors' routes spend."""

    @property
    def upstream(self) -> Upstream:
        return Upstream(max_calls=self.max_calls, max_dollars=self.max_dollars, record=self.record, replay=self.replay)

    @property
    def search_order(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.search_providers)) or self._searchable()

    @property
    def crawl_order(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.crawl_providers)) or (("jina", "direct") if self.jina_keys else ("direct",))

    def _searchable(self) -> tuple[str, ...]:
        given = {"serper": self.serper_keys, "brave": self.brave_keys, "searxng": self.searxng_url}
        return tuple(name for name, value in given.items() if value)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.record and self.replay:
            raise ValueError("Set AFM_RECORD or AFM_REPLAY, not both")
        for name in set(self.search_providers) - set(self._searchable()):
            needed = "AFM_SEARXNG_URL" if name == "searxng" else f"AFM_{name.upper()}_KEYS"
            raise ValueError(f"AFM_SEARCH_PROVIDERS names {name}, which needs {needed}")
        for role in ("summary", "judge"):
            if getattr(self, f"{role}_url") and not getattr(self, f"{role}_model"):
                raise ValueError(f"AFM_{role.upper()}_URL needs AFM_{role.upper()}_MODEL")
        return self
