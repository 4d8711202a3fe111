"""The limits of a rollout, in which a team's own program calls a model and its calls are recorded."""

from pydantic import Field

from afm.core.records import Spec

# With these, the trajectory always fits one message to the store.
MAX_RECORDED_TOKENS = 1_000_000
MAX_RECORDED_ITEMS = 12_000
"""Messages, tool calls and tools, over all branches."""


class RolloutLimits(Spec):
    seconds: float = Field(default=600, gt=0, le=86_400)
    """The seconds that the program may take for one task. Time that it spends waiting for the model does not count."""
    calls: int = Field(default=100, ge=1, le=1000)
    """The most calls to the model that the program may make for one task, including those of its sub-agents."""
    output_tokens: int | None = Field(default=None, ge=1, le=MAX_RECORDED_TOKENS)
    """The most tokens that the model may generate for one task, over all of the program's calls. Default: the model's
    own `limits.outputTokens`."""
