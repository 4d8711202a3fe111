"""How a run may use what lies outside the platform: search providers, web pages, summarisers and judges."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from afm.core.records import CelRule, Label, Name, Record, Request, Spec

MAX_CALLS = 10**12
MAX_DOLLARS = 10**9

CallBudget = Annotated[int, Field(ge=0, le=MAX_CALLS)]
DollarBudget = Annotated[float, Field(ge=0, le=MAX_DOLLARS)]


class Upstream(Spec):
    max_calls: CallBudget | None = None
    """The budget of calls, over all of the run's stages and restarts."""
    max_dollars: DollarBudget | None = None
    """The budget of dollars, over all of the run's stages and restarts."""
    record: Name | None = None
    """The recording that keeps each reply."""
    replay: Name | None = None
    """The recording that alone gives the replies."""

    rules = (CelRule("!has(self.record) || !has(self.replay)", "Set record or replay, not both"),)

    @model_validator(mode="after")
    def _goes_one_way(self) -> Self:
        if self.record and self.replay:
            raise ValueError("Set record or replay, not both")
        return self

    def within(self, server: "Upstream") -> "Upstream":
        """The lower of each budget. A server that replays calls out for nobody; else the caller's recording wins."""
        recording = self if (self.record or self.replay) and not server.replay else server
        budgets = {
            name: min(
                (limit for limit in (getattr(self, name), getattr(server, name)) if limit is not None), default=None
            )
            for name in ("max_calls", "max_dollars")
        }
        return recording.model_copy(update=budgets)


class Spending(Record):
    calls: int = Field(default=0, ge=-MAX_CALLS, le=MAX_CALLS)
    dollars: float = Field(default=0.0, ge=-MAX_DOLLARS, le=MAX_DOLLARS)


class UpstreamRequest(Request):
    """A request whose answer may take a call to the outside."""

    run: Label = ""
    upstream: Upstream = Field(default_factory=Upstream)
