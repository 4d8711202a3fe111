"""What a resource may say of its pods. docs/operating/pipelines.md describes it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from afm.core.records import CelRule, Label, Spec

ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)]
Quantity = Annotated[int, Field(ge=0)] | Annotated[str, Field(pattern=r"^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$")]


class Resources(Spec):
    requests: dict[Label, Quantity] = Field(default_factory=dict, max_length=20)
    limits: dict[Label, Quantity] = Field(default_factory=dict, max_length=20)


class Toleration(Spec):
    key: Label | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: Label | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = None


class Volume(Spec):
    """Files to read, such as a recipe's tasks."""

    claim: ObjectName | None = None
    config_map: ObjectName | None = None
    mount_path: str = Field(default="/data", pattern=r"^/[^:]+$", max_length=512)
    """A recipe's relative paths start at /data."""

    rules = (CelRule("has(self.claim) != has(self.configMap)", "Set exactly one of claim, configMap"),)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.claim) == bool(self.config_map):
            raise ValueError("Set exactly one of claim, configMap")
        return self


class PodSpec(Spec):
    resources: Resources = Field(default_factory=Resources)
    """Of each pod, GPUs aside."""
    node_selector: dict[Label, Label] = Field(default_factory=dict, max_length=50)
    tolerations: tuple[Toleration, ...] = Field(default=(), max_length=50)
    secrets: tuple[ObjectName, ...] = Field(default=(), max_length=20)
    """Secrets whose keys become variables."""
    env: dict[Label, Annotated[str, Field(max_length=32_768)]] = Field(default_factory=dict, max_length=100)
    """Variables that are not secret."""
    volumes: tuple[Volume, ...] = Field(default=(), max_length=20)
