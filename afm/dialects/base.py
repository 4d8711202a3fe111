from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from afm.habits import ToolName
from afm.trajectory import Mode, Segment, ToolCall


@dataclass(frozen=True)
class Turn:
    """What one stretch of the model's text asks for. At most one of `calls` and `answer` is set."""

    mode: Mode | None = None
    calls: tuple[ToolCall, ...] = ()
    answer: str | None = None


class Dialect(Protocol):
    tags: tuple[str, ...]
    stop_strings: tuple[str, ...]

    def instructions(self, tools: Sequence[ToolName]) -> str: ...

    def forced_prefixes(self, rationales: Mapping[Mode, str]) -> dict[Mode, str]:
        """The text that opens each mode. A mode with no rationale given gets the dialect's own."""

    def read_turn(self, text: str) -> Turn: ...

    def render_results(self, escaped_results: Sequence[str]) -> str: ...

    def is_well_formed(self, mode: Mode, segments: Sequence[Segment]) -> bool: ...
