"""TensorBoard and MLflow. Each opens at its first write, on the thread that writes, and fails only with Outage."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from afm.core.errors import Outage
from afm.core.extras import require_extra
from afm.ports.metrics import StepMetrics
from afm.runtime.settings import Settings
from afm_trainers.core.run import Run

_MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # What fails is sent again anyway, and its own retries would hold up the end of a stage for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class Tracker(Protocol):
    def write(self, steps: Sequence[StepMetrics]) -> None: ...

    def close(self) -> None: ...


def require_trackers(settings: Settings) -> None:
    if settings.tensorboard_dir:
        require_extra("tensorboard")
    if settings.mlflow_uri.get_secret_value():
        require_extra("mlflow")


def trackers_for(run: Run, stage: str) -> Iterator[Tracker]:
    require_trackers(run.settings)
    if folder := run.settings.tensorboard_dir:
        yield _TensorBoard(folder / run.project / run.recipe.name / stage)
    if uri := run.settings.mlflow_uri.get_secret_value():
        yield _Mlflow(uri, run.project, f"{run.recipe.name}/{stage}", run.fingerprint)


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def write(self, steps: Sequence[StepMetrics]) -> None:
        from tensorboardX import SummaryWriter

        with _as_outage("AFM_TENSORBOARD_DIR"):
            # After a resume, TensorBoard forgets the steps that are done again.
            # Files are named by the second, so without the suffix a quick resume would overwrite the last one.
            self._writer = self._writer or SummaryWriter(
                str(self._folder), purge_step=steps[0].step, flush_secs=5, filename_suffix=f".{time.time_ns()}"
            )
            for step in steps:
                for name, value in step.values.items():
                    self._writer.add_scalar(name, value, step.step, step.time.timestamp())

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class _Mlflow:
    """A project is an experiment. A stage is a run, which it finds again when it resumes with the same settings."""

    def __init__(self, uri: str, experiment: str, name: str, fingerprint: str) -> None:
        self._uri = uri
        self._experiment = experiment
        self._name = name
        self._fingerprint = fingerprint
        self._client: Any = None
        self._run_id = ""

    def write(self, steps: Sequence[StepMetrics]) -> None:
        for name, value in _MLFLOW_DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, round(step.time.timestamp() * 1000), step.step)
            for step in steps
            for name, value in step.values.items()
        ]
        with _as_outage("AFM_MLFLOW_URI"):
            self._client = self._client or MlflowClient(self._uri)
            self._run_id = self._run_id or self._find_run()
            self._client.log_batch(self._run_id, metrics)

    def close(self) -> None:
        if self._run_id:
            with suppress(Outage), _as_outage("AFM_MLFLOW_URI"):
                self._client.set_terminated(self._run_id)

    def _find_run(self) -> str:
        found = self._client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else self._client.create_experiment(self._experiment)
        same = f"tags.afm_fingerprint = '{self._fingerprint}' and attributes.run_name = '{self._name}'"
        runs = self._client.search_runs([experiment], same, max_results=1) or [
            self._client.create_run(experiment, run_name=self._name, tags={"afm_fingerprint": self._fingerprint})
        ]
        return str(runs[0].info.run_id)


@contextmanager
def _as_outage(variable: str) -> Iterator[None]:
    """The library's own message is left out: it may repeat a URI that holds a password."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        cause = getattr(error, "error_code", None) or getattr(error, "strerror", None) or type(error).__name__
        raise Outage(f"{variable} cannot be written to ({cause})") from None
