"""Budgets and recordings of external calls, which go to search providers, web pages, summarisers and judges."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from afm.core.records import CelRule, Label, Name, Record, Request, Spec

MAX_CALLS = 10**12
MAX_DOLLARS = 10**9

CallBudget = Annotated[int, Field(ge=0, le=MAX_CALLS)]
DollarBudget = Annotated[float, Field(ge=0, le=MAX_DOLLARS)]


class Upstream(Spec):
    max_calls: CallBudget | None = None
    """The most external calls that the run may make, over all of its stages and restarts. If unset, the recipe sets no
    limit."""
    max_dollars: DollarBudget | None = None
    """The most dollars that the run may spend on external calls, over all of its stages and restarts. If unset, the
    recipe sets no limit."""
    record: Name | None = None
    """The name of a recording in which the reply to each external call is saved, so that it can be replayed later."""
    replay: Name | None = None
    """The name of a recording that answers all external calls. No provider is called."""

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
    """A request whose answer may take an external call."""

    run: Label = ""
    upstream: Upstream = Field(default_factory=Upstream)
