"""Settings of this machine, from AFM_* variables. What a run does is in its recipe."""

import os
import re
from pathlib import Path

from pydantic import Field, ValidationError, field_validator

from afm.cost import Prices
from afm.errors import InvalidInput
from afm.records import DEVICE, describe_problems
from afm.runtime.tool_settings import ToolSettings


class Settings(ToolSettings):
    home: Path = Field(default=Path(".afm"), validate_default=True)
    address: str = ""
    """HOST:PORT of running services. Unset, commands start their own."""
    prices: Prices = Field(default_factory=Prices)
    """What the agent service reports as cost, as JSON."""
    stop_grace_seconds: float = Field(default=20, ge=0)

    device: str = Field(default="", pattern=DEVICE)
    """Unset, CUDA where there is a GPU and else the CPU."""
    engine_cache_mib: int = Field(default=512, ge=1)
    engine_batch_size: int = Field(default=256, ge=1)
    engine_loaded_models: int = Field(default=2, ge=1)

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return Path(os.path.expanduser(home)).resolve()  # noqa: PTH111  Path's own raises for an unknown user.


def load_settings(home: Path | None = None) -> Settings:
    try:
        return Settings(home=home) if home else Settings()
    except ValidationError as error:
        # A problem is led by its field, by the other name of the variable that was set, or by nothing.
        problems = re.sub(r"(?m)^([a-z_]+)[.\d]*:", lambda field: f"AFM_{field[1].upper()}:", describe_problems(error))
        raise InvalidInput(problems) from None
    except ValueError as error:
        raise InvalidInput(f"An AFM_ variable cannot be read: {error}") from None
