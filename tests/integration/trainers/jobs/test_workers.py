"""Jobs through real Valkey and real `afm worker` processes."""

import asyncio
import json
import signal
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from pydantic import SecretStr

from afm.core.errors import AfmError, InvalidInput, Outage
from afm.ports.ledger import MAX_DEATHS
from afm.ports.store import Kind, ListTrajectoriesRequest
from afm.recipe.program import ProgramSpec
from afm.runtime.settings import Settings, load_settings
from afm_trainers.evaluation.episode_job import EPISODE_JOB, EpisodeJobConfig, NamedModel
from afm_trainers.evaluation.stage import evaluate_checkpoint
from afm_trainers.jobs.broker import celery_app
from afm_trainers.jobs.job import JobProgress
from afm_trainers.pipeline import runner
from tests.support.chat import chat_entry, chat_server, instant, question_of
from tests.support.command import AFM, afm
from tests.support.fake_jobs import FAKE_JOB, FakeItem, Plan, fake_items, fake_job, installed_in, logged, most_at_once
from tests.support.postgres import free_port
from tests.support.providers import out_of_credit
from tests.support.runs import run_on
from tests.support.valkey import PASSWORD, valkey_server
from tests.support.workers import afm_worker, until

LEASE = 2


@pytest.fixture
def pool(tmp_path, valkey, start):
    """Starts workers, and makes jobs for them, with the same settings."""
    shared = {"AFM_BROKER_URL": valkey.url, **installed_in(tmp_path / "plugins")}
    with ExitStack() as stack:

        def start_worker(*arguments, home=tmp_path / "home", **settings):
            variables = {f"AFM_{name.upper()}": str(value) for name, value in settings.items()}
            return stack.enter_context(afm_worker(*arguments, home=home, env=shared | variables))

        async def job(items, lease_seconds=LEASE, **settings):
            ours = Settings(broker_url=valkey.url, lease_seconds=lease_seconds)
            said = []
            platform = SimpleNamespace(services=await start(**settings), settings=ours)
            return fake_job(platform, tmp_path, items, say=said.append), said

        yield SimpleNamespace(start_worker=start_worker, job=job)


def begun_by(folder, worker):
    return [text for pid, text in logged(folder) if pid == worker.pid]


async def test_a_job_outlives_a_killed_worker_and_a_restart_of_postgresql(pool, tmp_path, postgres, database_url):
    doomed = pool.start_worker("--concurrency", 3, home=tmp_path / "a", database_url=database_url)
    items = {f"slow{n}": FakeItem(text=f"slow{n}", waits_for="go") for n in range(6)} | fake_items(200, seconds=0.05)
    job, _ = await pool.job(items, database_url=database_url)
    running = asyncio.create_task(job.run(12))
    await until(lambda: len(logged(tmp_path)) == 3)
    survivor = await asyncio.to_thread(pool.start_worker, home=tmp_path / "b", database_url=database_url)
    await until(lambda: len(logged(tmp_path, "end")) >= 40)
    with postgres.stopped():
        await asyncio.sleep(LEASE * 1.5)
    await until(lambda: len(logged(tmp_path, "end")) == 200)
    assert (len(logged(tmp_path)), most_at_once(tmp_path)) == (206, 12)

    doomed.kill()
    await until(lambda: "slow0" in begun_by(tmp_path, survivor))
    (tmp_path / "go").touch()
    assert await running == JobProgress(206, 206, 0, 20.6)
    assert [(name, said.text) async for name, said in job.results()] == [(name, name) for name in items]
    twice = {text for text, times in Counter(text for _, text in logged(tmp_path)).items() if times > 1}
    assert twice == {"slow0", "slow1", "slow2"}


async def test_a_job_waits_for_a_worker_keeps_to_its_budget_and_fails_on_a_faulty_item(pool, tmp_path):
    job, said = await pool.job(fake_items(2500), lease_seconds=60)
    job = replace(job, identity="lasting")
    running = asyncio.create_task(job.run(4, max_dollars=1))
    await until(lambda: said)
    assert said[0].startswith("Waiting for a worker. Start")
    worker = await asyncio.to_thread(pool.start_worker)
    stopped = await running
    assert 10 <= stopped.done == len(logged(tmp_path)) < 10 + 4

    job, counts = replace(job, plan=Plan(folder=tmp_path, greeting="\0")), []
    assert await job.run(200, on_done=counts.append) == JobProgress(2500, 2500, 0, 250)
    assert (counts[-1], len(logged(tmp_path))) == (2500, 2500)
    assert Counter([said.text[0] async for _, said in job.results()]) == {"c": stopped.done, "\0": stopped.left}

    for fault, error, message in (("input", InvalidInput, "No such\0 thing"), ("bug", AfmError, "KeyError: 'slip'")):
        with pytest.raises(error) as failure:
            await replace(job, items={fault: FakeItem(text=fault, fault=fault)}).run(1)
        assert (str(failure.value), begun_by(tmp_path, worker).count(fault)) == (f"Item {fault}: {message}", 1)
    with pytest.raises(Outage, match="in a row"):
        await replace(job, identity="down", items=fake_items(10_000, fault="spoilt")).run(50)
    with pytest.raises(AfmError, match=r"'os\.system' is not installed"):
        await replace(job, job_type=replace(FAKE_JOB, name="os.system")).run(1)
    theirs = EpisodeJobConfig(project="theirs", run="r", stage="evaluate", model="0" * 64, verifier="exact", prices={})
    with pytest.raises(InvalidInput, match="in the project 'default', and its plan names another"):
        await replace(job, job_type=EPISODE_JOB, plan=theirs).run(1)
    command = theirs.model_copy(update={"project": "default", "program": ProgramSpec(command="true")})
    with pytest.raises(InvalidInput, match="names a program, and a worker runs none"):
        await replace(job, job_type=replace(EPISODE_JOB, runs_a_program=lambda _: False), plan=command).run(1)
    assert PASSWORD not in worker.log()


async def test_sigterm_finishes_short_items_and_hands_long_ones_back(pool, tmp_path):
    worker = pool.start_worker(stop_grace_seconds=2)
    items = {name: FakeItem(text=name, waits_for=name) for name in ("short", "long", "unbegun")}
    job, _ = await pool.job(items, lease_seconds=3600)
    running = asyncio.create_task(job.run(2))
    await until(lambda: len(logged(tmp_path)) == 2)
    worker.terminate()
    await until(lambda: "Stopping" in worker.log())
    (tmp_path / "short").touch()
    assert await asyncio.to_thread(worker.wait) == 0
    assert ("Traceback" in worker.log(), (await job.progress()).done) == (False, 1)

    for name in items:
        (tmp_path / name).touch()
    successor = await asyncio.to_thread(pool.start_worker)
    assert ((await running).done, begun_by(tmp_path, successor)) == (3, ["long", "unbegun"])


@contextmanager
def store_at(port, home):
    command = [*AFM, "serve", "store", "--port", str(port), "--home", str(home)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "Serving store" in process.stdout.readline()
            yield
        finally:
            process.kill()


async def test_restarts_of_the_store_and_the_broker_are_ridden_out(pool, tmp_path, valkey):
    port = free_port()
    # With a lease shorter than the restart, the worker might leave, and only the broker could call it back.
    job, said = await pool.job(
        fake_items(6, waits_for="go"), lease_seconds=120, addresses={"store": f"127.0.0.1:{port}"}
    )
    with store_at(port, tmp_path / "store"):
        pool.start_worker(home=tmp_path / "worker", address=f"127.0.0.1:{port}")
        running = asyncio.create_task(job.run(3))
        await until(lambda: len(logged(tmp_path)) == 3)
    valkey.process.kill()
    (tmp_path / "go").touch()
    await until(lambda: len(logged(tmp_path, "end")) == 3)
    with store_at(port, tmp_path / "store"):
        assert (await running, len(logged(tmp_path))) == (JobProgress(6, 6, 0, 0.6), 6)

        said.clear()
        running = asyncio.create_task(replace(job, identity="next").run(3))
        await until(lambda: said)
        assert ("Cannot use the broker" in said[0], PASSWORD in said[0]) == (True, False)
        with valkey_server(tmp_path, valkey.port):
            assert (await running).done == 6


async def test_an_item_that_keeps_killing_workers_is_given_up_by_name(pool, tmp_path):
    job, _ = await pool.job(
        {"fatal": FakeItem(text="Boom", fault="kill")} | fake_items(3, seconds=0.1), lease_seconds=1
    )
    workers = await asyncio.gather(*(asyncio.to_thread(pool.start_worker) for _ in range(MAX_DEATHS + 1)))
    with pytest.raises(AfmError, match=r"(?s)Gave up on 1 of.*fatal .*Boom"):
        await job.run(4)
    assert Counter(worker.poll() for worker in workers) == {-signal.SIGKILL: MAX_DEATHS, None: 1}
    assert (await job.progress()).done == 3


async def test_a_broker_that_refuses_the_password_ends_the_job(pool, valkey):
    job, _ = await pool.job(fake_items(1))
    job.settings = Settings(broker_url=valkey.url.replace(PASSWORD, "s3cret"), job_retry_seconds=0)
    with pytest.raises(Outage, match=r"Cannot use the broker.*password") as failure:
        await job.run(1)
    assert "s3cret" not in str(failure.value)


@pytest.mark.parametrize("url", ["amqp://:s3cret@127.0.0.1", "redis://:s3cret/x@127.0.0.1", "valkey://:s3cret@/0"])
def test_a_bad_broker_url_is_refused_and_not_shown(url, monkeypatch):
    monkeypatch.setenv("AFM_BROKER_URL", url)
    with pytest.raises(InvalidInput, match="AFM_BROKER_URL: Must be") as failure:
        load_settings()
    assert "s3cret" not in str(failure.value)


def test_another_applications_broker_is_not_used(monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    app = celery_app(SecretStr("valkey://127.0.0.1:1/3"))
    assert {app.connection_for_read().as_uri(), app.connection_for_write().as_uri()} == {"redis://127.0.0.1:1/3"}


def test_a_worker_needs_a_broker(tmp_path):
    assert "needs AFM_BROKER_URL" in afm("worker", home=tmp_path, code=2).stderr


async def test_workers_evaluate_as_the_command_does(pool, tmp_path, valkey, platform, checkpoint, stand_ins):
    server = await stand_ins(chat_server(lambda body: instant(question_of(body)[0])))
    models = json.dumps({"a": chat_entry(server)})
    worker = pool.start_worker(chat_models=models)

    (tmp_path / "t.csv").write_text("question,answer\nA?,a\nB?,a")
    command = ["eval", tmp_path / "t.csv", "--model", "chat/a", "-k", 2, "--json"]
    here, there = [
        (await asyncio.to_thread(afm, *command, home=platform.settings.home, env=variables)).stdout
        for variables in ({"AFM_CHAT_MODELS": models}, {"AFM_CHAT_MODELS": models, "AFM_BROKER_URL": valkey.url})
    ]
    assert (there, json.loads(there)["models"][0]["adaptive"]["accuracy"]) == (here, 0.5)
    await until(lambda: "leaving after 16 items" in worker.log())

    stored, evaluations = await platform.artifacts.put(checkpoint, Kind.CHECKPOINT), []
    for name, settings in (("here", platform.settings), ("there", Settings(broker_url=valkey.url))):
        run = run_on(platform, "evaluate.maxTasks=4")
        await runner.execute(run, runner.select_stages(run, await runner.plan(run, brings_corpus=True), ["tasks"]))
        metadata = run.recipe.metadata.model_copy(update={"name": name})
        run = replace(run, recipe=run.recipe.model_copy(update={"metadata": metadata}), settings=settings)
        evaluations.append(await evaluate_checkpoint(run, "promote", "", stored))
        assert len((await run.services.store.list_trajectories(ListTrajectoriesRequest(run=name))).trajectories) == 4
    assert evaluations[0] == evaluations[1]
    await until(lambda: "leaving after 4 items" in worker.log())
    worker.terminate()
    assert (await asyncio.to_thread(worker.wait), "failed" in worker.log()) == (0, False)


async def test_spent_credit_stops_a_job_on_workers_and_what_they_did_is_kept(pool, tmp_path, valkey, stand_ins):
    credit = 12
    server = await stand_ins(chat_server(lambda _: instant("a") if len(server.requests) <= credit else out_of_credit()))
    models = json.dumps({"a": chat_entry(server)})
    pool.start_worker(chat_models=models)
    (tmp_path / "t.csv").write_text("question,answer\n" + "".join(f"Q{n}?,a\n" for n in range(60)))
    command = ["eval", tmp_path / "t.csv", "--model", "chat/a", "--no-forced-modes", "--concurrency", 4, "--json"]
    place = {"home": tmp_path / "home", "env": {"AFM_CHAT_MODELS": models, "AFM_BROKER_URL": valkey.url}}
    stopped = await asyncio.to_thread(afm, *command, **place, code=1)
    assert ("credit balance is too low" in stopped.stderr, len(server.requests) < 30) == (True, True)
    asked, credit = len(server.requests), 1000
    resumed = json.loads((await asyncio.to_thread(afm, *command, "--resume", **place)).stdout)["models"][0]["adaptive"]
    assert (resumed["accuracy"], resumed["unscored"], len(server.requests) - asked) == (1, 0, 48)


async def test_a_job_cannot_have_a_worker_play_another_projects_model(services, settings):
    theirs = NamedModel(name="m:1", conditions={"project": "theirs"}, habits_digest="")
    config = EpisodeJobConfig(project="ours", run="r", stage="evaluate", model=theirs, verifier="exact", prices={})
    with pytest.raises(InvalidInput, match="in the project 'ours', and its model in another"):
        await EPISODE_JOB.open(config, services, settings).__aenter__()
