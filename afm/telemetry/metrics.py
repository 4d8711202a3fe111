"""Every metric. Recording one does nothing until the process has somewhere to put it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

Reading = tuple[str, float, tuple[str, ...]]
"""A metric's name, a value, and the values of its labels."""

OPEN_LABELS = frozenset({"project", "model", "run", "tool", "provider", "verifier"})
"""Users choose their values. Those of every other label come from a list in the code."""

sink: Callable[[Reading], None] | None = None


@dataclass(frozen=True)
class Metric:
    kind: Literal["counter", "gauge", "level", "histogram"]
    """A gauge is given its value, and a level its changes."""
    name: str
    help: str
    labels: tuple[str, ...] = ()

    def record(self, value: float, *labels: str) -> None:
        if sink:
            sink((self.name, value, labels))


class Forwarder:
    """Holds the readings of a process that Prometheus cannot find, for the one that started it to `replay`."""

    def __init__(self, is_wanted: bool) -> None:
        global sink
        self._readings: list[Reading] = []
        if is_wanted:
            sink = self._readings.append

    def take(self) -> list[Reading]:
        taken = self._readings[:]
        del self._readings[: len(taken)]
        return taken


def replay(readings: Iterable[Reading]) -> None:
    if sink:
        for reading in readings:
            sink(reading)


_EPISODE = ("purpose", "project", "model", "mode")
_STAGE = ("project", "run", "stage")

PROCESS = Metric("gauge", "afm_process_info", "What this process is.", ("component", "version"))
LOST_SPANS = Metric("counter", "afm_lost_spans_total", "Spans that the collector did not take.")

CALLS = Metric("counter", "afm_rpc_calls_total", "gRPC calls that were served.", ("service", "method", "code"))
CALL_SECONDS = Metric("histogram", "afm_rpc_duration_seconds", "How long they took.", ("service", "method"))
OPEN_CALLS = Metric("level", "afm_rpc_calls_in_flight", "Those that are running or waiting.", ("service",))
REQUESTS = Metric("counter", "afm_http_requests_total", "The gateway's requests.", ("route", "status"))
REQUEST_SECONDS = Metric("histogram", "afm_http_duration_seconds", "How long they took, to the last byte.", ("route",))

EPISODES = Metric("counter", "afm_episodes_total", "Episodes that came to an end.", (*_EPISODE, "stop_reason"))
EPISODE_SECONDS = Metric("histogram", "afm_episode_duration_seconds", "How long they took.", _EPISODE)
TOKENS = Metric("counter", "afm_tokens_total", "Their tokens, each counted once.", (*_EPISODE, "type"))
COST = Metric("counter", "afm_cost_dollars_total", "Their tokens and tools' fees, at the set prices.", _EPISODE)
TOOL_CALLS = Metric("counter", "afm_tool_calls_total", "Tool calls that models wrote.", ("tool", "outcome"))

SANDBOX_READY = Metric("gauge", "afm_sandbox_ready", "1 while a trial snippet runs in the jail.")
SNIPPETS = Metric("counter", "afm_snippets_total", "Snippets that the sandbox ran.", ("status",))
VERDICTS = Metric("counter", "afm_verdicts_total", "Answers that were scored.", ("verifier", "verdict"))
PROVIDER_CALLS = Metric("counter", "afm_provider_calls_total", "Calls to outside providers.", ("provider", "outcome"))
PROVIDER_COST = Metric("counter", "afm_provider_dollars_total", "What they cost.", ("project", "provider"))

STEP = Metric("gauge", "afm_training_step", "The last step that was trained.", _STAGE)
PLANNED_STEPS = Metric("gauge", "afm_training_planned_steps", "The steps of the whole stage.", _STAGE)
FIGURES = Metric("gauge", "afm_training_figure", "The latest of each figure of `afm metrics`.", (*_STAGE, "figure"))
ITEMS = Metric("counter", "afm_batch_items_total", "Items of distillation and evaluation.", ("outcome",))

LEADER = Metric("gauge", "afm_operator_leader", "1 in the replica that acts.")
TURNS = Metric("counter", "afm_operator_turns_total", "The operator's looks at a resource.", ("kind", "outcome"))
RESOURCES = Metric(
    "gauge", "afm_operator_resources", "Resources at the last resync: failed, or not.", ("kind", "state")
)

METRICS = {metric.name: metric for metric in list(globals().values()) if isinstance(metric, Metric)}
