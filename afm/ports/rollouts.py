"""The rollout service: gives a program a URL and a key, and takes its calls to whoever records them."""

from collections.abc import AsyncIterator
from enum import StrEnum
from typing import Annotated, Protocol, Self

from pydantic import Field, NonNegativeFloat, model_validator

from afm.core.errors import AfmError, Forbidden, InvalidInput, Outage
from afm.core.records import Label, Name, Prose, Record, Request, Seed, Share, Text
from afm.core.rollouts import RolloutLimits
from afm.core.trajectory import Trajectory
from afm.core.upstream import Spending
from afm.ports.agent import AskRequest, AskStreamResponse

ROLLOUT_STAGE = "rollout"
"""That of the trajectories which FinishRollout stores."""
_DETAIL_CHARACTERS = 2000

_Key = Annotated[str, Field(max_length=512, repr=False)]


class FailureKind(StrEnum):
    INVALID = "invalid"
    OVER_LIMIT = "over_limit"
    OUTAGE = "outage"


_ERRORS = {FailureKind.INVALID: InvalidInput, FailureKind.OVER_LIMIT: Forbidden, FailureKind.OUTAGE: Outage}


class CallFailure(Record):
    kind: FailureKind
    detail: Prose = Field(default="", max_length=_DETAIL_CHARACTERS)

    @classmethod
    def of(cls, kind: FailureKind, cause: object) -> "CallFailure":
        return cls(kind=kind, detail=str(cause)[:_DETAIL_CHARACTERS])

    @property
    def error(self) -> AfmError:
        return _ERRORS[self.kind](self.detail)


class RolloutAccess(Record):
    id: str
    url: str
    key: _Key
    model: str = ""

    @property
    def variables(self) -> dict[str, str]:
        """With these in its environment, a program's client calls the rollout's model."""
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": self.key,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": self.key,
            "AFM_MODEL": self.model.replace("/", "-"),  # Some frameworks read a provider's name before a slash.
        }

    def through(self, gateway_url: str) -> "RolloutAccess":
        """For a program that knows the gateway by another URL than the service does. A blank one changes nothing."""
        return self.model_copy(update={"url": rollout_url(gateway_url, self.id)}) if gateway_url else self


def rollout_url(gateway_url: str, rollout: str) -> str:
    return f"{gateway_url.rstrip('/')}/rollouts/{rollout}"


class OpenRolloutRequest(Request):
    model: Label = ""
    run: Name
    task_id: Label = ""
    question: Text = ""
    limits: RolloutLimits = Field(default_factory=RolloutLimits)
    temperature: float | None = Field(default=None, gt=0, le=2)
    seed: Seed | None = None
    max_cost: NonNegativeFloat | None = None


class FinishRolloutRequest(Request):
    key: _Key
    reward: Share | None = None
    answer: Text = ""
    failure: Text = ""
    forwarded: bool = False

    @model_validator(mode="after")
    def _has_one_outcome(self) -> Self:
        if self.failure and (self.reward or self.answer):
            raise ValueError("failure: A program that failed has neither an answer nor a reward")
        return self


class RolloutCall(Record):
    ask: AskRequest | None = None
    stream: bool = False
    retries: int | None = Field(default=None, ge=0, lt=2**32)
    choice: int = Field(default=0, ge=0, lt=2**32)
    failure: CallFailure | None = None


class CallRolloutRequest(Record):
    key: _Key
    call: RolloutCall = Field(default_factory=RolloutCall)
    forwarded: bool = False


class CallRolloutResponse(Record):
    event: AskStreamResponse | None = None
    failure: CallFailure | None = None
    model: str = ""

    @property
    def is_last(self) -> bool:
        return self.event is None or self.event.result is not None


class HoldRolloutRequest(Request):
    model: Label = ""
    run: Label = ""
    number: int = 0
    reply: CallRolloutResponse | None = None
    spent: Spending | None = None
    close: bool = False

    @model_validator(mode="after")
    def _is_no_refund(self) -> Self:
        if self.spent and min(self.spent.calls, self.spent.dollars) < 0:
            raise ValueError("spent: Must not be negative")
        return self


class HoldRolloutResponse(Record):
    access: RolloutAccess | None = None
    number: int = 0
    call: RolloutCall | None = None


class Rollouts(Protocol):
    async def open_rollout(self, request: OpenRolloutRequest) -> RolloutAccess: ...

    async def finish_rollout(self, request: FinishRolloutRequest) -> Trajectory: ...

    def hold_rollout(self, requests: AsyncIterator[HoldRolloutRequest]) -> AsyncIterator[HoldRolloutResponse]: ...

    def call_rollout(self, request: CallRolloutRequest) -> AsyncIterator[CallRolloutResponse]: ...
