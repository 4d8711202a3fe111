"""Settings of the tool and reward services. docs/tools.md describes them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeFloat, SecretStr, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from afm.ports.sandbox import MAX_OUTPUT_BYTES
from afm.records import DEFAULT_PROJECT, HTTP_URL, Label, Name
from afm.upstream import CallBudget, DollarBudget, Upstream

ItemT = TypeVar("ItemT")


def _split(value: object) -> object:
    return re.findall(r"[^|,\s]+", value) if isinstance(value, str) else value


def _is_cache_url(value: object) -> object:
    if isinstance(value, str) and not re.match(r"(valkeys?|rediss?|unix)://", value):
        raise ValueError("Must start with valkey://, redis://, their TLS forms with an s, or unix://")
    return value


def _also(*names: str) -> Any:
    """The variable's own name, and then those that the authors' servers read."""
    return Field(validation_alias=AliasChoices(*names))


Several = Annotated[tuple[ItemT, ...], NoDecode, BeforeValidator(_split)]
HttpUrl = Annotated[str, Field(pattern=HTTP_URL)]
Keys = Several[SecretStr]

_CORES = os.cpu_count() or 1


class ToolSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="AFM_", env_nested_delimiter="__", env_ignore_empty=True, frozen=True, validate_by_name=True
    )

    cache_url: Annotated[SecretStr | None, BeforeValidator(_is_cache_url)] = None
    cache_seconds: float = Field(default=7 * 24 * 3600, gt=0, le=10**9)
    cache_mib: int = Field(default=4096, ge=1)
    max_calls: CallBudget | None = None
    max_dollars: DollarBudget | None = None
    record: Name | None = None
    replay: Name | None = None
    provider_rounds: int = Field(default=4, ge=1, le=20)
    provider_patience_seconds: float = Field(default=30, ge=0, le=120)
    provider_concurrency: int = Field(default=64, ge=1, le=4096)

    search_providers: Several[Literal["serper", "brave", "searxng"]] = ()
    search_seconds: float = Field(default=15, gt=0, le=120)
    serper_keys: Annotated[Keys, _also("AFM_SERPER_KEYS", "WEB_SEARCH_SERPER_API_KEY", "SERPER_API_KEY")] = ()
    serper_url: Annotated[HttpUrl, _also("AFM_SERPER_URL", "SERPAPI_BASE_URL")] = "https://google.serper.dev/search"
    serper_price: NonNegativeFloat = 0.001
    brave_keys: Keys = ()
    brave_url: HttpUrl = "https://api.search.brave.com/res/v1/web/search"
    brave_price: NonNegativeFloat = 0.005
    searxng_url: HttpUrl | None = None
    embedding_model: str = "intfloat/e5-small-v2"

    crawl_providers: Several[Literal["direct", "jina"]] = ()
    crawl_allowed_hosts: Several[str] = ()
    crawl_seconds: float = Field(default=30, gt=0, le=120)
    crawl_page_mib: int = Field(default=20, ge=1, le=256)
    crawl_per_host: int = Field(default=4, ge=1, le=256)
    jina_keys: Annotated[Keys, _also("AFM_JINA_KEYS", "JINA_API_KEY")] = ()
    jina_url: HttpUrl = "https://r.jina.ai/"
    jina_price: NonNegativeFloat = 0.00005
    """For 1,000 tokens, as the prices of the summariser and the judge are."""

    chat_seconds: float = Field(default=120, gt=0, le=480)
    summary_url: Annotated[HttpUrl | None, _also("AFM_SUMMARY_URL", "SUMMARY_OPENAI_API_BASE_URL")] = None
    summary_model: Annotated[Label, _also("AFM_SUMMARY_MODEL", "SUMMARY_MODEL")] = ""
    summary_keys: Annotated[Keys, _also("AFM_SUMMARY_KEYS", "SUMMARY_OPENAI_API_KEY")] = ()
    summary_input_price: NonNegativeFloat = 0.0
    summary_output_price: NonNegativeFloat = 0.0
    summary_allowed_urls: Several[HttpUrl] = ()
    judge_url: Annotated[HttpUrl | None, _also("AFM_JUDGE_URL", "GRM_BASE_URL")] = None
    judge_model: Annotated[Label, _also("AFM_JUDGE_MODEL", "GRM_MODEL_NAME")] = ""
    judge_keys: Annotated[Keys, _also("AFM_JUDGE_KEYS", "GRM_API_KEY")] = ()
    judge_input_price: NonNegativeFloat = 0.0
    judge_output_price: NonNegativeFloat = 0.0

    workers: int = Field(default=_CORES, ge=1)
    """Processes in each pool that reads pages or verifies answers."""
    worker_seconds: float = Field(default=5, gt=0, le=120)
    """CPU time for one answer."""

    nsjail: str = ""
    sandbox_mode: Literal["warm", "fresh"] = "warm"
    sandbox_seconds: int = Field(default=20, ge=1, le=300)
    sandbox_cpu_seconds: int = Field(default=10, ge=1, le=300)
    sandbox_memory_mib: int = Field(default=1024, ge=384)
    sandbox_output_bytes: int = Field(default=20_000, ge=1, le=MAX_OUTPUT_BYTES)
    sandbox_workers: int = Field(default=_CORES, ge=1)
    sandbox_queue: int = Field(default=1024, ge=0)

    mcp_servers: Path | None = None
    """A JSON file with the usual `mcpServers` object."""
    tool_seconds: float = Field(default=60, gt=0, le=600)

    gateway_search_form: Literal["a2fm", "afm"] = "a2fm"
    gateway_corpus: Label = ""
    gateway_project: Name = DEFAULT_PROJECT
    gateway_run: Label = "gateway"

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
