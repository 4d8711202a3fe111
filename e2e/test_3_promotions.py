"""A second model, whose versions are made from the quickstart's checkpoints, is promoted under traffic."""

import json
import uuid
from types import SimpleNamespace

import pytest

from e2e.installation import RELEASE, eventually, holds, resource
from e2e.traffic import ask, calling, failures

# A step passes only once every limit is proven. Wide ones take dozens of requests to prove, and not thousands.
_LIMITS = {"errorRateIncrease": 0.1, "formatRateDrop": 0.3, "latencyRatio": 20, "latencyPercentile": 50, "costRatio": 5}


@pytest.fixture(scope="module")
def model(afm):
    name = f"contest-{uuid.uuid4().hex[:4]}"
    with afm.script("candidates", name) as script:
        versions = json.loads(script.stdout.read())
    afm.command("promote", versions["incumbent"], "--override", "The first version")
    afm.apply(resource("AgentModel", name, model=name, drainSeconds=10))
    afm.until_condition(f"agentmodel/{name}", "Ready")
    yield SimpleNamespace(name=name, **versions)
    afm.delete(f"agentmodel/{name}")


def test_a_worse_checkpoint_fails_the_gate(afm, model):
    status = afm.until_condition(_promote(afm, model, "worse", 50), "Failed", 900)["status"]
    assert (status["reason"], status["decision"]) == ("GateFailed", "fail")
    assert not status.get("steps")
    assert _aliased(afm, model) == [model.incumbent]


def test_one_that_passes_the_gate_but_errs_under_traffic_is_rolled_back(afm, model):
    promotion = _promote(afm, model, "erring", 50)
    afm.until(promotion, lambda found: found["status"]["phase"] == "Canary", "its canary", 900)
    with calling(afm, model.name):
        status = afm.until_condition(promotion, "Failed", 600)["status"]
    (step,) = status["steps"]
    assert status["reason"] == "RolledBack"
    assert step["candidate"]["errorRate"] > step["incumbent"]["errorRate"] == 0
    assert _aliased(afm, model) == [model.incumbent]
    assert {call.get("model") for call in ask(afm, model.name, 20)} == {model.incumbent}


def test_no_request_fails_through_a_good_promotion_a_lost_operator_and_an_upgrade(afm, model):
    secrets = _secrets(afm)
    with calling(afm, model.name) as calls:
        promotion = _promote(afm, model, "good", 25, 60)
        afm.until(
            f"agentmodel/{model.name}", lambda found: found["status"].get("canary", {}).get("ready"), "a canary", 900
        )
        afm.kill_operator()
        status = afm.until_condition(promotion, "Complete", 900)["status"]

        # A changed setting replaces every pod that a request passes through.
        old = {pod["metadata"]["name"] for pod in afm.list("pods") if _is_on_the_way(pod)}
        afm.install(texts=[f"settings.AFM_E2E_UPGRADE={uuid.uuid4().hex}"])
        eventually(lambda: not old & {pod["metadata"]["name"] for pod in afm.list("pods")}, "the old pods' end", 600)

    assert not failures(calls)
    assert (calls[0]["model"], calls[-1]["model"]) == (model.incumbent, model.good)
    assert [step["wantedWeight"] for step in status["steps"]] == [25, 60]
    for step in status["steps"]:
        assert step["observedWeight"] == pytest.approx(step["wantedWeight"], abs=20)
    assert len(afm.list("jobs", f"afm.dev/owner={promotion.partition('/')[2]}")) <= 1
    assert _aliased(afm, model) == [model.incumbent, model.good]
    assert len(old) >= 7
    assert holds(afm.get(f"agentmodel/{model.name}"), "Ready")
    assert _secrets(afm) == secrets != {}


def test_calls_spread_to_a_new_replica(afm, model):
    """A search pod fetches a corpus only when it is first asked to search it."""

    def has_been_asked(pod):
        return afm.run_in(pod, "sh", "-c", 'ls "$AFM_HOME/cache/default" || true')

    with calling(afm, model.name, least=20) as calls:
        (old,) = afm.pods_of("search")
        eventually(lambda: has_been_asked(old), "a call to the first replica", 60)
        afm.kubectl("scale", f"deployment/{RELEASE}-search", "--replicas=2")
        afm.kubectl("rollout", "status", f"deployment/{RELEASE}-search", "--timeout=5m")
        (new,) = [pod for pod in afm.pods_of("search") if pod["metadata"]["uid"] != old["metadata"]["uid"]]
        eventually(lambda: has_been_asked(new), "a call to the new replica", 90)
        afm.kubectl("scale", f"deployment/{RELEASE}-search", "--replicas=1")
        eventually(lambda: len(afm.list("pods", "app.kubernetes.io/component=search")) == 1, "a replica's end")
    assert not failures(calls)


def _promote(afm, model, candidate, *weights):
    name = f"{model.name}-{candidate}"
    steps = [{"weight": weight, "seconds": 10, "minRequests": 50, "patienceSeconds": 300} for weight in weights]
    spec = {"agentModel": model.name, "candidate": getattr(model, candidate), "steps": steps, "limits": _LIMITS}
    afm.apply(resource("Promotion", name, **spec))
    return f"promotion/{name}"


def _aliased(afm, model):
    """Every version that the alias has been moved to."""
    return [f"{model.name}:{move['to_version']}" for move in afm.command("models", model.name)["moves"]]


def _is_on_the_way(pod):
    component = pod["metadata"]["labels"].get("app.kubernetes.io/component")
    return component in ("served-agent", "served-model", "store", "search", "sandbox")


def _secrets(afm):
    """Digests, so that a failure prints no password."""
    found = afm.list("secrets", f"app.kubernetes.io/instance={RELEASE}")
    return {secret["metadata"]["name"]: hash(json.dumps(secret["data"], sort_keys=True)) for secret in found}
