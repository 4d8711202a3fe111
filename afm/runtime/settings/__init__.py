"""Settings of this machine, from AFM_* variables. What a run does is in its recipe."""

import os
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt, SecretStr, field_validator
from pydantic_settings import NoDecode

from afm.core.cost import Prices
from afm.core.records import DEFAULT_PROJECT, Label, Name
from afm.core.variables import read_variables
from afm.runtime.settings.access import AccessSettings
from afm.runtime.settings.jobs import JobSettings
from afm.runtime.settings.models import ModelSettings
from afm.runtime.settings.store import StoreSettings
from afm.runtime.settings.tools import Several, ToolSettings
from afm.telemetry.settings import TelemetrySettings

ServiceName = Literal["model", "agent", "search", "crawl", "sandbox", "reward", "store", "tools"]
LOOPBACK = "127.0.0.1"


class Settings(ToolSettings, AccessSettings, ModelSettings, StoreSettings, JobSettings, TelemetrySettings):
    home: Path = Field(default=Path(".afm"), validate_default=True)
    """Where state lives."""
    host: Annotated[str, AfterValidator(lambda host: str(ip_address(host)))] = LOOPBACK
    """The IP address that this process's services bind, and tell to others. Beyond loopback, calls need keys."""
    address: str = ""
    """HOST:PORT of running services. Unset, commands start their own."""
    addresses: dict[ServiceName, str] = Field(default_factory=dict)
    """`AFM_ADDRESSES__MODEL` and so on: HOST:PORT of a single service, which is then not started here. With
    `dns:///NAME:PORT`, calls take turns among the name's addresses."""
    calls_at_once: dict[ServiceName, PositiveInt] = Field(default_factory=dict)
    """`AFM_CALLS_AT_ONCE__AGENT` and so on: how many calls of a service one process takes before it refuses more.
    Default: 256 for the agent, and 20,000 for the others."""
    ray_address: str = Field(default="", pattern=r"^([^\s/]+:[0-9]{1,5})?$")
    """HOST:PORT of a Ray cluster's head. Unset, Ray is started here if a stage has several workers."""
    trainer_memory_gib: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """What each training worker may plan to use. Default: 85% of its device's. Lower it if a sampler shares the GPU."""
    prices: Prices = Field(default_factory=Prices)
    """What `afm ask`, `afm eval FILE` and the agent service report as cost: a recipe's `evaluate.prices`, as JSON."""
    agent_model: Label = ""
    """What the agent service takes a request with no model to mean."""
    agent_project: Name = DEFAULT_PROJECT
    """The project in which it does so."""
    store_requests: Annotated[bool | Several[Name], NoDecode] = Field(default=False, union_mode="left_to_right")
    """Whether the agent service stores requests, which feedback needs: `true`, or the projects for which it does."""
    stop_grace_seconds: float = Field(default=20, ge=0)
    """How long running calls, and a worker's items, may finish after SIGTERM or Ctrl-C."""
    tensorboard_dir: Path | None = None
    """Training's figures also go to `PROJECT/RUN/STAGE` in this folder. It needs the `tensorboard` extra."""
    mlflow_uri: SecretStr = SecretStr("")
    """Training's figures also go to the run `RUN/STAGE` of the experiment `PROJECT` here. It needs the `mlflow`
    extra."""

    @property
    def is_on_loopback(self) -> bool:
        return ip_address(self.host).is_loopback

    @property
    def needs_keys(self) -> bool:
        return not self.open_access and bool(self.service_key or self.sandbox_key or not self.is_on_loopback)

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return Path(os.path.expanduser(home)).resolve()  # noqa: PTH111  Path's own raises for an unknown user.


def load_settings(home: Path | None = None, host: str | None = None) -> Settings:
    return read_variables(Settings, home=home, host=host)
