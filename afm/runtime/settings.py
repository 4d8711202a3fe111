"""Settings of this machine, from AFM_* variables. What a run does is in its recipe."""

import os
from pathlib import Path

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from afm.cost import Prices
from afm.errors import InvalidInput
from afm.records import describe_problems


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="AFM_", env_ignore_empty=True, frozen=True)

    home: Path = Field(default=Path(".afm"), validate_default=True)
    address: str = ""
    """HOST:PORT of running services. Unset, commands start their own."""
    prices: Prices = Field(default_factory=Prices)
    """What the agent service reports as cost, as JSON."""
    stop_grace_seconds: float = Field(default=20, ge=0)

    device: str = ""
    """Unset, CUDA where there is a GPU and else the CPU."""
    engine_cache_mib: int = Field(default=512, ge=1)
    engine_batch_size: int = Field(default=256, ge=1)
    engine_loaded_models: int = Field(default=2, ge=1)

    nsjail: str = ""
    sandbox_seconds: int = Field(default=10, ge=1, le=50)
    sandbox_memory_mib: int = Field(default=1024, ge=64)
    sandbox_output_bytes: int = Field(default=20_000, ge=1, le=2**22)
    sandbox_workers: int = Field(default=os.cpu_count() or 1, ge=1)

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().resolve()


def load_settings(home: Path | None = None) -> Settings:
    try:
        return Settings(home=home) if home else Settings()
    except ValidationError as error:
        lines = (line.partition(":") for line in describe_problems(error).splitlines())
        raise InvalidInput("\n".join(f"AFM_{name.upper()}:{rest}" for name, _, rest in lines)) from None
    except ValueError as error:
        raise InvalidInput(f"An AFM_ variable cannot be read: {error}") from None
