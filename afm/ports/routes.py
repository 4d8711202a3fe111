"""The route service: how an alias's requests are split between versions, and the counts of each version's traffic."""

from bisect import bisect_left
from itertools import zip_longest
from typing import Annotated, Protocol, Self

from pydantic import Field, model_validator

from afm.core.records import PRODUCTION, Digest, Label, Name, Record, Request
from afm.ports.store import MAX_VERSION

# From 10 ms to over an hour, four to each doubling. Stored counts depend on these.
LATENCY_BOUNDS = tuple(0.01 * 2 ** (step / 4) for step in range(76))

_Count = Annotated[int, Field(ge=0, lt=2**53)]


class Target(Record):
    version: int = Field(ge=1, le=MAX_VERSION)
    checkpoint: Digest
    address: str = Field(default="", pattern=r"^((dns:///)?[a-z0-9.-]{1,253}:[0-9]{1,5})?$")


class RouteRequest(Request):
    model: Name
    alias: Name = PRODUCTION


class Route(RouteRequest):
    main: Target
    canary: Target | None = None
    weight: int = Field(default=0, ge=0, le=100)
    window: Label = ""

    @model_validator(mode="after")
    def _is_a_split(self) -> Self:
        if self.weight and not self.canary:
            raise ValueError("weight: it needs a canary")
        if self.canary and self.canary.version == self.main.version:
            raise ValueError("canary: it must be another version than main")
        return self

    @property
    def targets(self) -> tuple[Target, ...]:
        return (self.main, self.canary) if self.canary else (self.main,)


class PutRouteRequest(Record):
    route: Route


class ListRoutesRequest(Record):
    pass


class Traffic(Record):
    """What became of the requests that were given to one version. An error has no format, cost or latency."""

    version: int = Field(ge=1, le=MAX_VERSION)
    requests: _Count = 0
    errors: _Count = 0
    well_formed: _Count = 0
    cost: float = Field(default=0.0, ge=0)
    cost_squares: float = Field(default=0.0, ge=0)
    latencies: tuple[_Count, ...] = Field(default=(), max_length=len(LATENCY_BOUNDS))

    @classmethod
    def of_reply(cls, version: int, seconds: float, cost: float, *, well_formed: bool) -> "Traffic":
        bucket = min(bisect_left(LATENCY_BOUNDS, seconds), len(LATENCY_BOUNDS) - 1)
        return cls(
            version=version,
            requests=1,
            well_formed=int(well_formed),
            cost=cost,
            cost_squares=cost**2,
            latencies=(*[0] * bucket, 1),
        )

    @classmethod
    def of_error(cls, version: int) -> "Traffic":
        return cls(version=version, requests=1, errors=1)

    @property
    def replies(self) -> int:
        return self.requests - self.errors

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(
            version=self.version,
            requests=self.requests + other.requests,
            errors=self.errors + other.errors,
            well_formed=self.well_formed + other.well_formed,
            cost=self.cost + other.cost,
            cost_squares=self.cost_squares + other.cost_squares,
            latencies=tuple(map(sum, zip_longest(self.latencies, other.latencies, fillvalue=0))),
        )


class GetTrafficRequest(RouteRequest):
    window: Label = Field(min_length=1)


class ReportTrafficRequest(GetTrafficRequest):
    tally: Name
    traffic: Traffic


class Routes(Protocol):
    async def put_route(self, request: PutRouteRequest) -> None: ...

    async def list_routes(self, request: ListRoutesRequest) -> list[Route]: ...

    async def delete_route(self, request: RouteRequest) -> None: ...

    async def report_traffic(self, request: ReportTrafficRequest) -> None: ...

    async def get_traffic(self, request: GetTrafficRequest) -> list[Traffic]: ...
