import asyncio
import json
import math
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from pydantic import SecretStr, ValidationError

from afm.core.errors import Outage
from afm.ports.metrics import ListMetricsRequest, PutMetricsRequest, StepMetrics
from afm_services.store.records.metrics import MetricsService
from afm_trainers.metrics import log as log_module
from afm_trainers.metrics.log import metrics_log
from tests.support.command import afm
from tests.support.runs import run_on
from tests.support.stand_ins import reply


def put_request(*steps, stage="rl", **fields):
    made = [StepMetrics(stage=stage, step=step, time=datetime.now(UTC), values={"loss": step / 2}) for step in steps]
    return PutMetricsRequest(run="a", steps=made, **fields)


async def test_a_reader_can_follow_a_run_through_a_resume(store_harness):
    metrics = MetricsService(store_harness.service.database)

    async def listed(**fields):
        page = await metrics.list_metrics(ListMetricsRequest(run="a", **fields))
        return [(step.stage, step.step) for step in page.steps], page.cursor

    for request in (put_request(1, 2, stage="sft"), put_request(7, project="other"), put_request(1, 2, 3)):
        await metrics.put_metrics(request)
    first, cursor = await listed(page_size=3)
    rest, cursor = await listed(cursor=cursor)
    assert (first, rest) == ([("sft", 1), ("sft", 2), ("rl", 1)], [("rl", 2), ("rl", 3)])
    assert await listed(cursor=cursor) == ([], cursor)

    await metrics.put_metrics(put_request(2))
    assert (await listed(cursor=cursor))[0] == [("rl", 2)]
    assert (await listed(stage="rl"))[0] == [("rl", 1), ("rl", 2)]
    with pytest.raises(ValidationError, match="rising order"):
        put_request(2, 2)


async def test_steps_are_sent_while_the_stage_runs_and_outlast_an_outage(platform, monkeypatch):
    monkeypatch.setattr(log_module, "_SEND_SECONDS", 0.01)
    run, failures, delivered = run_on(platform), [Outage("down")] * 3, asyncio.Event()

    async def put_metrics(request):
        if failures:
            raise failures.pop()
        await platform.services.metrics.put_metrics(request)
        delivered.set()

    run.services = replace(run.services, metrics=SimpleNamespace(put_metrics=put_metrics))
    async with metrics_log(run, "sft") as log:
        log.add(1, {"loss": 2.5, "gradient_norm": math.inf})
        await delivered.wait()
        log.add(2, {"loss": 1.5})
    assert run.progress.messages == ["Metrics are kept to be sent later: down"]

    home = platform.settings.home
    lines = afm("metrics", "quickstart", "--json", home=home).stdout.splitlines()
    assert [json.loads(line)["values"] for line in lines] == [{"loss": 2.5}, {"loss": 1.5}]
    assert " ".join(afm("metrics", "quickstart", home=home).stdout.split()).endswith("sft loss 1-2 2.5 1.5 1.5 2.5")
    assert "has no metrics" in afm("metrics", "nobody", home=home, code=2).stderr


async def test_tensorboard_and_mlflow_get_the_curves_and_a_resume_continues_them(platform, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr("tensorboardX.event_file_writer.time", SimpleNamespace(time=lambda: 1.8e9))  # One second.
    run, uri = run_on(platform), (tmp_path / "mlflow").as_uri()
    run.settings = run.settings.model_copy(update={"tensorboard_dir": tmp_path / "board", "mlflow_uri": SecretStr(uri)})
    run.fingerprint = "f"
    for steps in ((1, 2), (3,)):
        async with metrics_log(run, "rl") as log:
            for step in steps:
                log.add(step, {"mode_share/instant": step / 4})
    assert not run.progress.messages

    expected = [(1, 0.25), (2, 0.5), (3, 0.75)]
    events = EventAccumulator(str(tmp_path / "board/default/quickstart/rl")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("mode_share/instant")] == expected
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("default").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "mode_share/instant")
    assert (tracked.info.run_name, [(one.step, one.value) for one in history]) == ("quickstart/rl", expected)


async def test_a_tracker_that_fails_stops_nothing_and_shows_no_password(platform, stand_ins):
    async def refuse(request):
        return reply(403, {"message": "no"})

    run, url = run_on(platform), (await stand_ins(refuse)).url.replace("//", "//me:hunter2@")
    run.settings = run.settings.model_copy(update={"mlflow_uri": SecretStr(url)})
    async with metrics_log(run, "rl") as log:
        log.add(1, {"loss": 1})
    (message,) = run.progress.messages
    assert "not delivered: AFM_MLFLOW_URI" in message
    assert "hunter2" not in message
    assert (await platform.services.metrics.list_metrics(ListMetricsRequest(run="quickstart"))).steps
