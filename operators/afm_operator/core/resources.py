"""What all of our custom resources share: their API group, their labels, and the form of their status."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from afm.core.records import Spec

GROUP = "afm.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
OWNER_KIND_LABEL = f"{GROUP}/owner-kind"
OWNER_LABEL = f"{GROUP}/owner"

Manifest = dict[str, Any]


class Condition(Spec):
    type: str
    """The name of the condition, such as `Ready` or `Failed`."""
    status: Literal["True", "False"]
    """Whether the condition holds, as `True` or `False`."""
    reason: str
    """The cause of the current status, as one CamelCase word for programs to match."""
    message: str = ""
    """The cause of the current status, in words for people."""
    observed_generation: int = 0
    """The `metadata.generation` of the resource when this condition was set."""
    last_transition_time: datetime
    """The time at which this condition's status last changed."""


class Status(Spec):
    observed_generation: int = 0
    """The `metadata.generation` of the spec that this status describes."""
    phase: str = ""
    """The state of the resource in one word, as `kubectl get` shows it."""
    conditions: tuple[Condition, ...] = ()
    """The standard Kubernetes conditions, which `kubectl wait` can wait for."""

    def find(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)

    def holds(self, type: str) -> bool:
        return any(condition.type == type and condition.status == "True" for condition in self.conditions)


class Column(NamedTuple):
    name: str
    path: str
    type: str = "string"
    wide: bool = False


SpecT = TypeVar("SpecT", bound=Spec)
StatusT = TypeVar("StatusT", bound=Status)


@dataclass(frozen=True)
class ResourceType(Generic[SpecT, StatusT]):
    """A kind's names and models, without the code that reconciles it."""

    name: str
    short_name: str
    spec: type[SpecT]
    status: type[StatusT]

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"
