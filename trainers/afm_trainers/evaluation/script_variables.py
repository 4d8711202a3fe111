"""The environment variables of A²FM's inference script, and the model that they and a command's flags name."""

import re
from pathlib import Path

from pydantic import SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from afm.core.env_variables import read_variables
from afm.core.errors import InvalidInput
from afm.core.records import CHAT, validated
from afm.runtime.settings import Settings
from afm.runtime.settings.models import ChatModelSettings
from afm.runtime.settings.tools import HttpUrl

_DEFAULT_OPENAI_MODEL = "gpt-5-mini"  # The script's judge and summariser.


class ScriptVariables(BaseSettings):
    model_config = SettingsConfigDict(env_ignore_empty=True, str_strip_whitespace=True)

    model_url: HttpUrl | None = None
    model_name: str = ""
    model_api_key: SecretStr = SecretStr("")
    openai_api_url: HttpUrl | None = None
    openai_api_key: SecretStr = SecretStr("")
    websearch_url: HttpUrl | None = None
    crawl_page_url: HttpUrl | None = None
    code_exec_url: HttpUrl | None = None

    @classmethod
    def load(cls, model_url: str | None, model: str | None) -> "ScriptVariables":
        """A flag comes before its variable."""
        variables = read_variables(cls, model_url=model_url, model_name=model)
        return variables.for_model(model) if model and not model_url else variables

    def for_model(self, model: str) -> "ScriptVariables":
        """The same for another model. The URL is dropped if the name is a reference to the registry or chat/NAME."""
        is_reference = re.fullmatch(rf"{CHAT}.*|.*@.*|.*:\d+", model)
        return self.model_copy(update={"model_name": model, "model_url": None if is_reference else self.model_url})

    @property
    def tool_urls(self) -> dict[str, str]:
        urls = {"search": self.websearch_url, "crawl_page": self.crawl_page_url, "code_exec": self.code_exec_url}
        return {route: url for route, url in urls.items() if url}

    def summariser(self, settings: Settings) -> dict[str, str]:
        """The summarising model's URL, key and name, which A²FM's crawl server requires of its callers."""
        key = self.openai_api_key.get_secret_value() if self.openai_api_url else ""
        return {
            "api_url": self.openai_api_url or "",
            "api_key": key,
            "model": settings.summary_model or _DEFAULT_OPENAI_MODEL,
        }

    def with_judge_and_summariser(self, settings: Settings) -> Settings:
        """OPENAI_API_URL is the judge and the summariser, where the platform's own settings name none."""
        changes: dict[str, object] = {}
        for role in ("judge", "summary"):
            if self.openai_api_url and not getattr(settings, f"{role}_url"):
                changes[f"{role}_url"] = self.openai_api_url
                changes[f"{role}_model"] = getattr(settings, f"{role}_model") or _DEFAULT_OPENAI_MODEL
                changes[f"{role}_keys"] = (self.openai_api_key,) if self.openai_api_key else ()
        return settings.model_copy(update=changes)

    def with_model(
        self,
        settings: Settings,
        dialect: str | None,
        instructions: Path | None,
        limits: dict[str, object],
        **chat: object,
    ) -> tuple[Settings, str]:
        """The settings, with the model at the URL among their chat models, and the reference to ask for."""
        if not self.model_url:
            if dialect or instructions:
                raise InvalidInput("--dialect and --instructions describe a model at a URL. A checkpoint has its own")
            return settings, self.model_name
        if not self.model_name:
            raise InvalidInput("A model at a URL needs its name there: set MODEL_NAME or --model")
        flags = {"dialect": dialect, "instructions_file": instructions, "limits": limits}
        agent = {name: value for name, value in flags.items() if value is not None}
        fields = {"url": self.model_url, "model": self.model_name, "key": self.model_api_key, "agent": agent, **chat}
        models = {**settings.chat_models, self.model_name: validated(ChatModelSettings, fields)}
        return settings.model_copy(update={"chat_models": models}), CHAT + self.model_name
