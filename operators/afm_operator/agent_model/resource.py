"""What an AgentModel declares and reports."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from afm.core.records import DEFAULT_PROJECT, PRODUCTION, CelRule, Label, Name, Spec
from afm.ports.store import MAX_VERSION
from afm.recipe.serving import ServingSpec
from afm_operator.core.resources import Status


def _immutable(field: str, default: str = "") -> CelRule:
    now, before = (f"(has({spec}.{field}) ? {spec}.{field} : '{default}')" for spec in ("self", "oldSelf"))
    return CelRule(f"{now} == {before}", "cannot be changed: make another AgentModel", field=f".{field}")


class CanarySpec(Spec):
    promotion: Label = ""
    """The name of the Promotion that started this canary."""
    version: int = Field(ge=1, le=MAX_VERSION)
    """The number of the registered version that runs as the canary."""
    weight: int = Field(ge=0, le=100)
    """The percentage of requests that the canary version should receive."""
    window: Label = ""
    """The label under which both versions' requests are counted, so that each canary step is measured separately."""
    surge: bool = True
    """Whether the canary gets additional pods. If false, its pods replace some of the current version's."""


class AgentModelSpec(ServingSpec):
    """A served model that follows an alias of the registry."""

    project: Name = DEFAULT_PROJECT
    """The project that the model belongs to. It cannot be changed later."""
    model: Name
    """The name of the model in the registry. It cannot be changed later."""
    alias: Name = PRODUCTION
    """The registry alias to follow: the version that it points to is served. It cannot be changed later."""
    canary: CanarySpec | None = None
    """A second version that receives a share of the requests. A Promotion sets and removes this field."""

    rules = (_immutable("project", DEFAULT_PROJECT), _immutable("model"), _immutable("alias", PRODUCTION))


class CanaryStatus(Spec):
    version: int
    """The number of the registered version that runs as the canary."""
    weight: int = 0
    """The percentage of requests that the canary version receives now."""
    window: str = ""
    """The label under which requests are being counted now."""
    ready: bool = False
    """Whether requests are being split as `spec.canary` asks."""
    trouble: str = ""
    """The reason why the canary's pods do not start, or why its version cannot be served."""


class VersionStatus(Spec):
    version: int
    """The number of the version in the registry."""
    role: Literal["main", "canary", "next", "draining"]
    """What the version's pods are for: `main` serves, `canary` takes a share of the requests, `next` is starting in
    order to take over, and `draining` finishes its last episodes."""
    replicas: int = 0
    """The number of model pods that this version should have."""
    ready_replicas: int = 0
    """The number of this version's model pods that are ready."""
    draining_since: datetime | None = None
    """The time at which this version stopped receiving new requests."""


class AgentModelStatus(Status):
    version: int | None = None
    """The main version, which answers all requests except a canary's share."""
    alias_version: int | None = None
    """The version that the alias points to. It becomes the main version when its pods are ready."""
    address: str | None = None
    """The HOST:PORT at which to call `afm.v1.AgentService`."""
    replicas: int | None = None
    """The number of model pods that the main version has when it lends none to a canary."""
    ready_replicas: int | None = None
    """The number of the main version's model pods that are ready."""
    canary: CanaryStatus | None = None
    """The state of the canary version, while there is one."""
    lending: bool = False
    """Whether a canary with `surge: false` has taken pods from the main version, and they are not yet all back with one
    version."""
    versions: tuple[VersionStatus, ...] = ()
    """The state of each version that has pods."""
