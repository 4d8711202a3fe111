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

PROCESS = Metric(
    "gauge",
    "afm_process_info",
    "Always 1. Its labels name this process's component and version.",
    ("component", "version"),
)
LOST_SPANS = Metric("counter", "afm_lost_spans_total", "Trace spans that could not be delivered to the collector.")

CALLS = Metric(
    "counter", "afm_rpc_calls_total", "Served gRPC calls, by their status code.", ("service", "method", "code")
)
CALL_SECONDS = Metric(
    "histogram",
    "afm_rpc_duration_seconds",
    "Seconds taken to serve a gRPC call.",
    ("service", "method"),
)
OPEN_CALLS = Metric(
    "level", "afm_rpc_calls_in_flight", "Calls to a gRPC service that are running or waiting now.", ("service",)
)
REQUESTS = Metric("counter", "afm_http_requests_total", "HTTP requests that the gateway answered.", ("route", "status"))
REQUEST_SECONDS = Metric(
    "histogram",
    "afm_http_duration_seconds",
    "Seconds taken to answer an HTTP request, up to its last byte.",
    ("route",),
)

EPISODES = Metric(
    "counter", "afm_episodes_total", "Finished episodes, by the reason why they stopped.", (*_EPISODE, "stop_reason")
)
EPISODE_SECONDS = Metric(
    "histogram", "afm_episode_duration_seconds", "Seconds from the start of an episode to its end.", _EPISODE
)
TOKENS = Metric(
    "counter",
    "afm_tokens_total",
    "Input and output tokens of finished episodes. Context that a later turn reads again counts once.",
    (*_EPISODE, "type"),
)
COST = Metric(
    "counter",
    "afm_cost_dollars_total",
    "Dollars that finished episodes cost in tokens and tool fees, at the configured prices.",
    _EPISODE,
)
TOOL_CALLS = Metric(
    "counter", "afm_tool_calls_total", "Tool calls that models made, by tool and outcome.", ("tool", "outcome")
)

SANDBOX_READY = Metric(
    "gauge", "afm_sandbox_ready", "1 if the sandbox's last health check could run code, and 0 if it could not."
)
SNIPPETS = Metric(
    "counter", "afm_snippets_total", "Code snippets that the sandbox ran, by how they ended.", ("status",)
)
VERDICTS = Metric(
    "counter", "afm_verdicts_total", "Answers that a verifier scored, by their verdict.", ("verifier", "verdict")
)
PROVIDER_CALLS = Metric(
    "counter",
    "afm_provider_calls_total",
    "Calls to external providers, such as search engines and judge models.",
    ("provider", "outcome"),
)
PROVIDER_COST = Metric(
    "counter", "afm_provider_dollars_total", "Dollars spent on calls to external providers.", ("project", "provider")
)

STEP = Metric("gauge", "afm_training_step", "The number of the latest step that a training stage has finished.", _STAGE)
PLANNED_STEPS = Metric(
    "gauge", "afm_training_planned_steps", "The number of steps that a training stage will take in all.", _STAGE
)
TRAINING_METRIC = Metric(
    "gauge",
    "afm_training_figure",
    "The latest value of each training metric that `afm metrics` shows. The label `figure` names it.",
    (*_STAGE, "figure"),
)
ITEMS = Metric(
    "counter", "afm_batch_items_total", "Finished items of distillation and evaluation jobs, by outcome.", ("outcome",)
)

LEADER = Metric(
    "gauge", "afm_operator_leader", "1 in the operator replica that is the elected leader, and 0 in the others."
)
RECONCILES = Metric(
    "counter",
    "afm_operator_turns_total",
    "Reconciles (passes of the operator over one resource), by outcome.",
    ("kind", "outcome"),
)
RESOURCES = Metric(
    "gauge",
    "afm_operator_resources",
    "Custom resources at the operator's last resync, by whether they have failed.",
    ("kind", "state"),
)

METRICS = {metric.name: metric for metric in list(globals().values()) if isinstance(metric, Metric)}
