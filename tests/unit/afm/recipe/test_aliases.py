"""A field's plain name and its earlier one mean the same, and are stored in the same way."""

import json
from types import SimpleNamespace

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from afm.core.errors import InvalidInput
from afm.recipe.loading import load_recipe
from afm.recipe.schema import recipe_schema
from afm.runtime.settings import load_settings
from afm_operator.training_job.resource import TrainingJobSpec
from afm_trainers.pipeline.stages import STAGES, settings_digest
from tests.support.command import ROOT

DAPO = ROOT / "recipes/dapo-cpu.yaml"
EARLIER = {"groups": {"refills": 2}, "guards": {"patience": 7}}, {"patienceSeconds": 9}
PLAIN = {"groups": {"maxResamples": 2}, "guards": {"consecutiveSteps": 7}}, {"timeoutSeconds": 9}
BOTH = {name: EARLIER[0][name] | PLAIN[0][name] for name in PLAIN[0]}, EARLIER[1] | PLAIN[1]
# What the first release computes for EARLIER.
RL_DIGEST = "447a138227b6e898d3ea38bbc2026d3089d078712ecdc88e55a271ea9881e75f"
JOB_REVISION = "e4f05d2448f0"


def recipe_with(rl, step):
    stages = {"tasks": {"generator": "rehearsal"}, "model": {"scratch": {}}, "rl": {"algorithm": "dapo", **rl}}
    spec = stages | {"cluster": {"rollout": {"steps": [{"weight": 5, **step}]}}}
    return {"apiVersion": "afm.dev/v1alpha1", "kind": "AgentPipeline", "metadata": {"name": "a"}, "spec": spec}


def loaded(folder, document):
    YAML().dump(document, folder / "recipe.yaml")
    return load_recipe(folder / "recipe.yaml").spec


@pytest.mark.parametrize("names", [EARLIER, PLAIN, BOTH], ids=["earlier", "plain", "both"])
def test_either_name_is_valid_and_gives_the_releases_digests(tmp_path, names):
    document = recipe_with(*names)
    Draft202012Validator(recipe_schema()).validate(document)
    spec = loaded(tmp_path, document)
    assert spec.written() == recipe_with(*EARLIER)["spec"]
    stage = next(stage for stage in STAGES if stage.name == "rl")
    assert settings_digest(stage, SimpleNamespace(spec=spec)) == RL_DIGEST
    del document["spec"]["cluster"]
    assert TrainingJobSpec.model_validate({"stage": "rl", "recipe": document["spec"]}).revision == JOB_REVISION


@pytest.mark.parametrize(
    ("rl", "step", "message"),
    [
        ({"groups": {"refills": 1, "maxResamples": 2}}, {}, "rl.groups: maxResamples and refills are two names"),
        ({"guards": {"patience": 1, "consecutiveSteps": 2}}, {}, "rl.guards: consecutiveSteps and patience are"),
        ({}, {"patienceSeconds": 1, "timeoutSeconds": 2}, "steps.0: timeoutSeconds and patienceSeconds are"),
        ({"guards": {"consecutiveSteps": 0}}, {}, "rl.guards.consecutiveSteps: Input should be"),
        ({"guards": {"patience": 0}}, {}, "rl.guards.patience: Input should be"),
        ({"guards": {"consecutiveSteps": "3"}}, {}, "rl.guards.consecutiveSteps: Input should be a valid integer"),
        ({"groups": {"max_resamples": 1}}, {}, "rl.groups.max_resamples: Unknown field"),
    ],
)
def test_a_refusal_uses_the_names_that_were_written(tmp_path, rl, step, message):
    with pytest.raises(InvalidInput, match=message):
        loaded(tmp_path, recipe_with(rl, step))


def test_set_replaces_the_files_value_under_either_name():
    assert load_recipe(DAPO, ["rl.groups.refills=7"]).spec.rl.groups.refills == 7
    assert load_recipe(DAPO, ["rl.groups.maxResamples=7"]).spec.rl.groups.refills == 7
    assert load_recipe(DAPO, ["rl.groups.size=3"]).spec.rl.groups.refills == 1
    with pytest.raises(InvalidInput, match="maxResamples and refills"):
        load_recipe(DAPO, ["rl.groups.refills=7", "rl.groups.maxResamples=8"])


@pytest.mark.parametrize("kind", ["job", "provider"])
def test_a_variable_has_two_names_that_must_agree(monkeypatch, kind):
    plain, earlier = f"AFM_{kind.upper()}_RETRY_SECONDS", f"AFM_{kind.upper()}_PATIENCE_SECONDS"
    for one, other in [("7", ""), ("", "7"), ("7", "7.0")]:
        monkeypatch.setenv(plain, one)
        monkeypatch.setenv(earlier, other)
        assert getattr(load_settings(), f"{kind}_retry_seconds") == 7
    monkeypatch.setenv(earlier, "8")
    with pytest.raises(InvalidInput, match=f"{plain} and {earlier} are two names"):
        load_settings()


def test_a_chat_models_retry_time_has_two_names_that_must_agree(monkeypatch):
    def retry_seconds(**fields):
        monkeypatch.setenv("AFM_CHAT_MODELS", json.dumps({"a": {"url": "http://localhost", "model": "a", **fields}}))
        return load_settings().chat_models["a"].patience_seconds

    for name in ("retry_seconds", "retrySeconds", "patience_seconds", "patienceSeconds"):
        assert retry_seconds(**{name: 7}) == 7
    with pytest.raises(InvalidInput, match="retry_seconds and patience_seconds are two names"):
        retry_seconds(retry_seconds=7, patience_seconds=8)
