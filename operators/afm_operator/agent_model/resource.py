"""What an AgentModel declares and reports."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from afm.core.records import DEFAULT_PROJECT, PRODUCTION, CelRule, Label, Name, Spec
from afm.ports.store import MAX_VERSION
from afm.recipe.serving import ServingSpec
from afm_operator.core.resources import Status


def _fixed(field: str, default: str = "") -> CelRule:
    now, before = (f"(has({spec}.{field}) ? {spec}.{field} : '{default}')" for spec in ("self", "oldSelf"))
    return CelRule(f"{now} == {before}", "cannot be changed: make another AgentModel", field=f".{field}")


class CanarySpec(Spec):
    promotion: Label = ""
    """The Promotion that asked for it."""
    version: int = Field(ge=1, le=MAX_VERSION)
    weight: int = Field(ge=0, le=100)
    """The percentage of requests that it gets."""
    window: Label = ""
    """The label that both versions' requests are counted under."""
    surge: bool = True
    """With false, its pods are taken from the incumbent's."""


class AgentModelSpec(ServingSpec):
    """A served model that follows an alias of the registry."""

    project: Name = DEFAULT_PROJECT
    model: Name
    """Its name in the registry."""
    alias: Name = PRODUCTION
    canary: CanarySpec | None = None
    """A Promotion sets and removes this."""

    rules = (_fixed("project", DEFAULT_PROJECT), _fixed("model"), _fixed("alias", PRODUCTION))


class CanaryStatus(Spec):
    version: int
    weight: int = 0
    """The percentage of requests that the route gives it now."""
    window: str = ""
    """The label that requests are counted under now."""
    ready: bool = False
    """Whether the route is as spec.canary asks."""
    trouble: str = ""
    """Why its pods do not start, or why it cannot be served."""


class VersionStatus(Spec):
    version: int
    role: Literal["main", "canary", "next", "draining"]
    replicas: int = 0
    ready_replicas: int = 0
    draining_since: datetime | None = None


class AgentModelStatus(Status):
    version: int | None = None
    """The one that answers, apart from a canary's share."""
    alias_version: int | None = None
    """The one that the alias names. It takes over when its pods are ready."""
    address: str | None = None
    """Where to call afm.v1.AgentService."""
    replicas: int | None = None
    """The model pods that the main version has in normal times."""
    ready_replicas: int | None = None
    canary: CanaryStatus | None = None
    lending: bool = False
    """Whether a canary with no surge has taken main's pods, and they are not yet all back with one version."""
    versions: tuple[VersionStatus, ...] = ()
    """Each that has pods."""
