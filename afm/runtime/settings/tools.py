"""Settings of the tool and reward services."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, NonNegativeFloat, SecretStr, model_validator
from pydantic_settings import BaseSettings, NoDecode

from afm.core.env_variables import AFM_VARIABLES
from afm.core.records import DEFAULT_PROJECT, HTTP_URL, Label, Name
from afm.core.upstream import CallBudget, DollarBudget, Upstream
from afm.ports.sandbox import MAX_OUTPUT_BYTES
from afm.recipe.field_aliases import require_variables_agree

ItemT = TypeVar("ItemT")

_RETRY_NAMES = ("AFM_PROVIDER_RETRY_SECONDS", "AFM_PROVIDER_PATIENCE_SECONDS")


def _split(value: object) -> object:
    return re.findall(r"[^|,\s]+", value) if isinstance(value, str) else value


def _is_cache_url(value: object) -> object:
    if isinstance(value, str) and not re.match(r"(valkeys?|rediss?|unix)://", value):
        raise ValueError("Must start with valkey://, redis://, their TLS forms with an s, or unix://")
    return value


def _has_no_reserved_fields(fields: dict[str, Any]) -> dict[str, Any]:
    if taken := fields.keys() & {"model", "messages", "stream"}:
        raise ValueError(f"{min(taken)} cannot be set here")
    return fields


def _cores() -> int:
    return os.cpu_count() or 1


def _variable_names(*names: str) -> Any:
    """The variable's own name, and then the names that the AFM authors' servers read."""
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
ExtraFields = Annotated[dict[str, Any], Field(max_length=100), AfterValidator(_has_no_reserved_fields)]


class ToolSettings(BaseSettings):
    model_config = AFM_VARIABLES

    cache_url: Annotated[SecretStr | None, BeforeValidator(_is_cache_url)] = None
    """The Valkey or Redis server that caches replies to external calls, as `valkey://:PASSWORD@HOST:PORT`. Default: a
    SQLite file in the home directory."""
    cache_seconds: float = Field(default=7 * 24 * 3600, gt=0, le=10**9)
    """The seconds for which the reply to an external call stays in the cache."""
    cache_mib: int = Field(default=4096, ge=1)
    """The largest size in MiB of the cache's SQLite file."""
    max_calls: CallBudget | None = None
    """The most external calls that each run may make. A recipe can lower this limit, but not raise it."""
    max_dollars: DollarBudget | None = None
    """The most dollars that each run may spend on external calls. A recipe can lower this limit, but not raise it."""
    record: Name | None = None
    """The name of a recording in which the reply to each external call is saved, so that it can be replayed later."""
    replay: Name | None = None
    """The name of a recording that answers all external calls. No provider is called."""
    provider_rounds: int = Field(default=4, ge=1, le=20)
    """The most attempts at one external call, including the first."""
    provider_retry_seconds: Annotated[float, require_variables_agree(*_RETRY_NAMES)] = Field(
        default=30, ge=0, le=120, validation_alias=AliasChoices(*_RETRY_NAMES)
    )
    """The most seconds, in all, to wait between the attempts at one external call."""
    provider_concurrency: int = Field(default=64, ge=1, le=4096)
    """The most calls that are in flight to one provider at the same time."""

    search_providers: Several[Literal["serper", "brave", "searxng"]] = ()
    """The web search providers to use, in the order in which they are tried. Default: those that have a key or a
    URL."""
    search_seconds: float = Field(default=15, gt=0, le=120)
    """The most seconds to wait for a search provider's reply."""
    serper_keys: Annotated[Keys, _variable_names("AFM_SERPER_KEYS", "WEB_SEARCH_SERPER_API_KEY", "SERPER_API_KEY")] = ()
    """API keys for the search provider Serper. Several keys are used in rotation."""
    serper_url: Annotated[HttpUrl, _variable_names("AFM_SERPER_URL", "SERPAPI_BASE_URL")] = (
        "https://google.serper.dev/search"
    )
    """The URL of Serper's search API."""
    serper_price: NonNegativeFloat = 0.001
    """The price in dollars of one page of ten Serper results, which counts against budgets."""
    brave_keys: Keys = ()
    """API keys for the search provider Brave. Several keys are used in rotation."""
    brave_url: HttpUrl = "https://api.search.brave.com/res/v1/web/search"
    """The URL of Brave's search API."""
    brave_price: NonNegativeFloat = 0.005
    """The price in dollars of one page of twenty Brave results, which counts against budgets."""
    searxng_url: HttpUrl | None = None
    """The URL of a SearXNG instance to search the web with. It must have `json` in its `search.formats`."""
    embedding_model: str = "intfloat/e5-small-v2"
    """The E5 embedding model with which new dense indexes are built. The default knows only English."""

    crawl_providers: Several[Literal["direct", "jina"]] = ()
    """The ways to read a web page, in the order in which they are tried. Default: `direct`, after `jina` if that has a
    key."""
    crawl_allowed_hosts: Several[str] = ()
    """Hosts on internal networks that the crawler may read, such as `wiki.corp`, `*.corp` or `wiki.corp:8443`."""
    openenv_allowed_hosts: Several[str] = ()
    """Hosts on internal networks whose OpenEnv servers a task may name, such as `localhost:8000` or `*.envs.corp`."""
    openenv_keys: dict[HttpUrl, SecretStr] = Field(default_factory=dict)
    """The bearer tokens of OpenEnv servers that need one, as a JSON object from each server's base URL to its token.
    A token is sent only to that URL."""
    crawl_seconds: float = Field(default=30, gt=0, le=120)
    """The most seconds that downloading one page may take, including its redirects."""
    crawl_page_mib: int = Field(default=20, ge=1, le=256)
    """The largest size in MiB of a crawled page, after it is decompressed."""
    crawl_per_host: int = Field(default=4, ge=1, le=256)
    """The most requests that each crawler replica has in flight to one host."""
    jina_keys: Annotated[Keys, _variable_names("AFM_JINA_KEYS", "JINA_API_KEY")] = ()
    """API keys for Jina's page reader. Several keys are used in rotation."""
    jina_url: HttpUrl = "https://r.jina.ai/"
    """The URL of Jina's page reader API."""
    jina_price: NonNegativeFloat = 0.00005
    """The price in dollars of 1,000 tokens from Jina's page reader, which counts against budgets."""

    chat_seconds: float = Field(default=120, gt=0, le=480)
    """The most seconds to wait for a reply from the summariser, the judge or a simulated user."""
    summary_url: Annotated[HttpUrl | None, _variable_names("AFM_SUMMARY_URL", "SUMMARY_OPENAI_API_BASE_URL")] = None
    """The URL of an OpenAI-compatible server that summarises crawled pages. If unset, the sentences most relevant to
    the query are picked instead."""
    summary_model: Annotated[Label, _variable_names("AFM_SUMMARY_MODEL", "SUMMARY_MODEL")] = ""
    """The name of the summariser model on the server at `AFM_SUMMARY_URL`."""
    summary_keys: Annotated[Keys, _variable_names("AFM_SUMMARY_KEYS", "SUMMARY_OPENAI_API_KEY")] = ()
    """API keys for the summariser's server. Several keys are used in rotation."""
    summary_input_price: NonNegativeFloat = 0.0
    """The price in dollars of 1,000 tokens that are sent to the summariser."""
    summary_output_price: NonNegativeFloat = 0.0
    """The price in dollars of 1,000 tokens that the summariser generates."""
    summary_max_tokens: int = Field(default=4096, ge=16, le=1_048_576)
    """The most tokens in one reply of the summariser, its thinking included."""
    summary_omit: Several[ChatField] = ()
    """Request fields that are never sent to the summariser, for servers that reject them."""
    summary_extra: ExtraFields = Field(default_factory=dict)
    """Fields that are added to each request to the summariser, as JSON, such as `{"reasoning_effort": "low"}`."""
    summary_allowed_urls: Several[HttpUrl] = ()
    """The URLs of other summarisers that a caller may name in a request. They are sent the caller's key, never this
    server's."""
    judge_url: Annotated[HttpUrl | None, _variable_names("AFM_JUDGE_URL", "GRM_BASE_URL")] = None
    """The URL of an OpenAI-compatible server for the judge model, which the `judge` verifier uses and which can pick
    the best of several samples."""
    judge_model: Annotated[Label, _variable_names("AFM_JUDGE_MODEL", "GRM_MODEL_NAME")] = ""
    """The name of the judge model on the server at `AFM_JUDGE_URL`."""
    judge_keys: Annotated[Keys, _variable_names("AFM_JUDGE_KEYS", "GRM_API_KEY")] = ()
    """API keys for the judge's server. Several keys are used in rotation."""
    judge_input_price: NonNegativeFloat = 0.0
    """The price in dollars of 1,000 tokens that are sent to the judge."""
    judge_output_price: NonNegativeFloat = 0.0
    """The price in dollars of 1,000 tokens that the judge generates."""
    judge_max_tokens: int = Field(default=4096, ge=16, le=1_048_576)
    """The most tokens in one reply of the judge, its thinking included. If it needs more, the answer is unscored."""
    judge_omit: Several[ChatField] = ()
    """Request fields that are never sent to the judge, for servers that reject them."""
    judge_extra: ExtraFields = Field(default_factory=dict)
    """Fields that are added to each request to the judge, as JSON, such as `{"temperature": 0}`."""
    simulated_user_url: HttpUrl | None = None
    """The URL of an OpenAI-compatible server for the model that plays the user in the environment `simulated-user`."""
    simulated_user_model: Label = ""
    """The name of the simulated user's model on the server at `AFM_SIMULATED_USER_URL`."""
    simulated_user_keys: Keys = ()
    """API keys for the simulated user's server. Several keys are used in rotation."""
    simulated_user_input_price: NonNegativeFloat = 0.0
    """The price in dollars of 1,000 tokens that are sent to the simulated user's model."""
    simulated_user_output_price: NonNegativeFloat = 0.0
    """The price in dollars of 1,000 tokens that the simulated user's model generates."""
    simulated_user_max_tokens: int = Field(default=4096, ge=16, le=1_048_576)
    """The most tokens in one message of a simulated user, its thinking included. If it needs more, the episode is
    unscored."""
    simulated_user_omit: Several[ChatField] = ()
    """Request fields that are never sent to the simulated user's model, for servers that reject them."""
    simulated_user_extra: ExtraFields = Field(default_factory=dict)
    """Fields that are added to each request to the simulated user's model, as JSON, such as `{"temperature": 0.7}`."""

    workers: int = Field(default_factory=_cores, ge=1)
    """The number of processes in each pool that parses pages or verifies answers. Default: the number of cores."""
    worker_seconds: float = Field(default=5, gt=0, le=120)
    """The most seconds of CPU time that verifying one answer may take."""

    nsjail: str = ""
    """The path of the nsjail program that isolates the model's code. Default: the one on `PATH`, or else that of the
    `nsjail` extra, which is a third party's build."""
    sandbox_mode: Literal["warm", "fresh"] = "warm"
    """How code snippets are started. `warm` forks each from a jail that is already running, and `fresh` starts a new
    nsjail for each, which is slower."""
    sandbox_seconds: int = Field(default=20, ge=1, le=300)
    """The most seconds of wall time that a code snippet may take, not counting time spent waiting for a core."""
    sandbox_cpu_seconds: int = Field(default=10, ge=1, le=300)
    """The most seconds of CPU time that a code snippet may use, over all of its processes."""
    sandbox_memory_mib: int = Field(default=1024, ge=384)
    """The memory limit of a code snippet in MiB. It applies to each process's address space, and to the memory of all
    of them together."""
    sandbox_output_bytes: int = Field(default=20_000, ge=1, le=MAX_OUTPUT_BYTES)
    """The most bytes that a code snippet may write to stdout, and separately to stderr."""
    sandbox_workers: int = Field(default_factory=_cores, ge=1)
    """The number of code snippets that run at the same time. Default: the number of cores."""
    sandbox_queue: int = Field(default=1024, ge=0)
    """The most code snippets that may wait for their turn. Any more are refused at once."""

    mcp_servers: Path | None = None
    """The path of a JSON file whose `mcpServers` object lists the MCP servers that provide your own tools."""
    tool_seconds: float = Field(default=60, gt=0, le=600)
    """The most seconds to wait for a call to one of your own tools."""

    gateway_search_form: Literal["a2fm", "afm"] = "a2fm"
    """The format of replies to `POST /search`: Markdown as A²FM's server gives it, or an `organic` list as AFM's
    does."""
    gateway_corpus: Label = ""
    """The corpus that `POST /search` searches. Default: the web if a provider is set, and otherwise the corpus
    `default`."""
    gateway_project: Name = DEFAULT_PROJECT
    """The project whose models, corpus and budget the gateway's HTTP routes use."""
    gateway_run: Label = "gateway"
    """The name of the run whose budget pays for the external calls of the gateway's tool routes, such as `POST
    /search`."""
    gateway_shows_tool_results: bool = True
    """Whether the reasoning in the gateway's replies includes the raw results of the tools that the platform ran. Set
    it to `false` if callers must not see them. Only the tag dialects put them there."""

    @property
    def upstream(self) -> Upstream:
        return Upstream(max_calls=self.max_calls, max_dollars=self.max_dollars, record=self.record, replay=self.replay)

    @property
    def search_order(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.search_providers)) or self._configured_search_providers()

    @property
    def crawl_order(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.crawl_providers)) or (("jina", "direct") if self.jina_keys else ("direct",))

    def _configured_search_providers(self) -> tuple[str, ...]:
        given = {"serper": self.serper_keys, "brave": self.brave_keys, "searxng": self.searxng_url}
        return tuple(name for name, value in given.items() if value)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.record and self.replay:
            raise ValueError("Set AFM_RECORD or AFM_REPLAY, not both")
        for name in set(self.search_providers) - set(self._configured_search_providers()):
            needed = "AFM_SEARXNG_URL" if name == "searxng" else f"AFM_{name.upper()}_KEYS"
            raise ValueError(f"AFM_SEARCH_PROVIDERS names {name}, which needs {needed}")
        for role in ("summary", "judge", "simulated_user"):
            if getattr(self, f"{role}_url") and not getattr(self, f"{role}_model"):
                raise ValueError(f"AFM_{role.upper()}_URL needs AFM_{role.upper()}_MODEL")
        return self
