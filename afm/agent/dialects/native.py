"""The native dialect's defaults. How it is spelled depends on the checkpoint, and is in `afm.agent.native`."""

from collections.abc import Mapping, Sequence

from afm.core.errors import InvalidInput
from afm.core.habits import Limits, ToolHabits
from afm.core.trajectory import Mode, Sampling

_ANSWER_LEAD = "Answer:"


class NativeDialect:
    tags: tuple[str, ...] = ()
    limits = Limits()
    sampling = Sampling()
    tools = ToolHabits(offered=())

    def instructions(self, tools: Sequence[str]) -> str:
        return ""

    def forced_prefixes(self, rationales: Mapping[Mode, str]) -> dict[Mode, str]:
        """Only the words. The template's own markup for the mode goes before them."""
        if Mode.AGENTIC in rationales:
            raise InvalidInput("rationales.agentic: In the native dialect, a forced call has no words before it")
        return {Mode.INSTANT: _ANSWER_LEAD, Mode.REASONING: "", Mode.AGENTIC: ""} | dict(rationales)
