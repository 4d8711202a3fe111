"""What an episode costs."""

from collections.abc import Iterable, Sequence

from pydantic import Field, NonNegativeFloat

from afm.core.habits import ToolId
from afm.core.records import Record, Spec
from afm.core.trajectory import Author, Segment, ToolCall, Trajectory


class Prices(Spec):
    """Prices in dollars. The default token prices are those of the A²FM paper."""

    input_per_thousand: NonNegativeFloat = 0.00028
    """The price in dollars of 1,000 input tokens, which are those of the prompt and of tool results."""
    output_per_thousand: NonNegativeFloat = 0.00084
    """The price in dollars of 1,000 tokens that the model generates."""
    tool_fees: dict[ToolId, NonNegativeFloat] = Field(default_factory=dict)
    """The price in dollars of each tool call that ran, by the tool's name. Tools that are not listed are free."""


class Usage(Record):
    input_tokens: int = 0
    output_tokens: int = 0
    tool_calls: int = 0
    cost: float = 0.0
    full_cost: float = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: value + getattr(other, name) for name, value in self})


def usage_of(trajectory: Trajectory, prices: Prices) -> Usage:
    """An episode in which the model wrote nothing, as when its prompt was refused, costs nothing."""
    if not any(part.author is Author.MODEL for part in trajectory.all_segments):
        return Usage()
    return usage_so_far(trajectory.all_segments, trajectory.tool_calls, prices)


def billed_usage(trajectory: Trajectory, prices: Prices) -> Usage:
    """As a provider charges, which is for the whole context at each turn."""
    usage, read = usage_of(trajectory, prices), 0
    for branch in trajectory.branches:
        context = 0
        for segment in branch.segments:
            read += context * (segment.author is Author.MODEL)
            context += segment.size
    again = (read - usage.input_tokens) * prices.input_per_thousand / 1000
    return usage + Usage(input_tokens=read - usage.input_tokens, cost=again, full_cost=again)


def usage_so_far(segments: Sequence[Segment], calls: Iterable[ToolCall], prices: Prices) -> Usage:
    """Each token counts once: context that a later turn reads again comes from the cache. A new branch is read anew."""
    output_tokens = sum(part.size for part in segments if part.author is Author.MODEL)
    input_tokens = sum(part.size for part in segments) - output_tokens
    cost = (input_tokens * prices.input_per_thousand + output_tokens * prices.output_per_thousand) / 1000
    called = [call.name for call in calls if not call.error]
    fees = sum(fee * called.count(tool) for tool, fee in prices.tool_fees.items())
    return Usage(
        input_tokens=input_tokens, output_tokens=output_tokens, tool_calls=len(called), cost=cost, full_cost=cost + fees
    )
