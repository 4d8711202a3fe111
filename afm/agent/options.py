"""What a caller may ask of an episode, and what it is told while the episode runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from afm.agent.native.streaming import Part
from afm.core.cost import Prices
from afm.core.errors import InvalidInput
from afm.core.habits import NATIVE, Habits
from afm.core.messages import MAX_JSON_NESTING, Conversation, Message, is_json_object, why_no_reply_can_follow
from afm.core.records import CHAT
from afm.core.trajectory import Mode, Sampling, Segment, ToolCall
from afm.ports.policy import NAMED_TOOL, Policy


@dataclass(frozen=True)
class TextDelta:
    """A piece of the turn that the model is writing."""

    text: str
    part: Part = "raw"
    """A tag dialect's text is raw. The native dialect's is thinking or content, with no markup."""


Event = Mode | TextDelta | Segment | ToolCall | Message
"""A message is a tool's result, in the native dialect, whose segments hold the template's markup too."""


@dataclass(frozen=True)
class EpisodeOptions:
    forced_mode: Mode | None = None
    sampling: Sampling | None = None
    """Replaces the checkpoint's own, as `habits` does."""
    seed: int | None = None
    on_event: Callable[[Event], None] | None = None
    habits: Habits | None = None
    shorten: bool = False
    """Whether a full context that the model cannot summarise may be shortened. Never in training, which must see what
    the sampler saw."""
    max_cost: float | None = None
    prices: Prices = field(default_factory=Prices)
    steps: Mapping[Mode, int] = field(default_factory=dict)
    """Lowers the limit on steps in a mode."""
    prompt: Segment | None = None
    """From `prompt_for`, where several episodes share a question."""
    wall_seconds: float | None = None
    """For a caller who cannot wait longer. Queues count towards it, so past it the episode is an outage."""
    tool_choice: str = "auto"
    """`required` forces a call, and `function:NAME` a call of that tool. For `none`, leave the caller's tools out."""
    json_schema: str = ""
    """If set, the answer is JSON that fits this schema."""
    stop: tuple[str, ...] = ()
    """The answer ends before the first of these. They never cut thinking or a call."""
    top_logprobs: int = 0
    prefill: str = ""
    """The text with which the reply's content starts. No stop string is looked for in it."""
    max_thinking_tokens: int | None = None
    """In each turn. Above 0, the turn is made to start with thinking. A forced mode or call comes before it."""

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")


def check_mode(habits: Habits, mode: Mode | None) -> None:
    if mode and mode not in habits.forced_prefixes:
        if habits.dialect == NATIVE:
            raise InvalidInput(f"mode: this model cannot be forced into {mode} mode")
        raise InvalidInput(f"mode: the {habits.dialect} dialect has no {mode} mode")


def check_options(question: str | Conversation, policy: Policy, options: EpisodeOptions) -> None:
    """Raises InvalidInput for what cannot be honoured."""
    conversation, habits, mode = Conversation.of(question), options.habits or policy.habits, options.forced_mode
    check_mode(habits, mode)
    if reason := why_no_reply_can_follow(conversation.messages):
        raise InvalidInput(f"messages: {reason}")
    _check_start(policy, habits, options)
    choice = options.tool_choice
    tools = [*habits.tools.offered, *(tool.name for tool in conversation.tools)]
    if options.forces_call:
        if choice != "required" and choice not in (NAMED_TOOL + name for name in tools):
            raise InvalidInput("tool_choice: Must be auto, none, required, or one of the tools on offer")
        if not tools:
            raise InvalidInput("tool_choice: There is no tool to call")
        if mode not in (None, Mode.AGENTIC):
            raise InvalidInput(f"tool_choice: No tool can be called in {mode} mode")
    if habits.dialect == NATIVE and mode is Mode.AGENTIC and not tools:
        raise InvalidInput("mode: The agentic mode needs a tool to call")
    if policy.name.startswith(CHAT) and options.top_logprobs:
        raise InvalidInput("top_logprobs: A chat model gives no log-probs")
    if policy.name.startswith(CHAT) and options.json_schema and habits.dialect != NATIVE:
        raise InvalidInput("json_schema: A chat model takes one only in the native dialect")
    if policy.name.startswith(CHAT) and options.json_schema and not is_json_object(options.json_schema):
        raise InvalidInput(f"json_schema: Must be a JSON object, nested at most {MAX_JSON_NESTING} deep")


def _check_start(policy: Policy, habits: Habits, options: EpisodeOptions) -> None:
    """Both options are honoured by forcing text in the model's own template."""
    if habits.dialect != NATIVE or policy.name.startswith(CHAT):
        if options.prefill:
            raise InvalidInput("prefill: Only a checkpoint in the native dialect can go on with a reply that has begun")
        if options.max_thinking_tokens is not None:
            raise InvalidInput("max_thinking_tokens: Only a checkpoint in the native dialect can be held to this")
    if options.prefill != options.prefill.rstrip():
        raise InvalidInput("prefill: The start of a reply cannot end with white space")
    if options.prefill and (
        options.forced_mode or options.forces_call or options.json_schema or options.max_thinking_tokens
    ):
        raise InvalidInput("prefill: A reply that has begun cannot be given a mode, a schema, a call or thinking")
