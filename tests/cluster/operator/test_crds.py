"""The API server refuses what `afm run` refuses, and takes what it takes."""

import json

import pytest
from ruamel.yaml import YAML

from afm.client.kubernetes import open_kubernetes_api
from afm.core.errors import InvalidInput
from afm.recipe.loading import load_recipe, validate_strictly
from afm.recipe.manifest import AgentPipelineSpec
from tests.support.command import ROOT

QUICKSTART = ROOT / "recipes/quickstart.yaml"
TEAM = {"model": "chat/a"}


def canary_step(**fields):
    return {"cluster": {"rollout": {"steps": [{"weight": 5, **fields}]}}}


# Sections that replace the quickstart's, and what the refusal names.
REFUSED = [
    ({"agent": {"program": {"command": "a"}}}, "spec.rl.algorithm"),
    ({"agent": {"program": {"command": "a", "secrets": ["b"]}}, "rl": {"algorithm": "grpo"}}, "spec.agent.program"),
    ({"seed": -1}, "spec.seed"),
    ({"seed": "1"}, "spec.seed"),
    ({"sft": {"learningRate": 0}}, "spec.sft.learningRate"),
    ({"rl": {"algorithm": "ppo"}}, "spec.rl.algorithm"),
    ({"project": "A B"}, "spec.project"),
    ({"distill": None}, "spec.sft: .*needs spec.distill"),
    ({"evaluate": None}, "spec.promote: .*needs spec.evaluate"),
    ({"agent": {"dialect": "web"}}, "spec.rl.algorithm"),
    ({"agent": {"instructions": "", "instructionsFile": "a"}}, "spec.agent"),
    ({"tasks": {"file": "a", "corpus": "b"}, "agent": {"tools": {"corpus": "web"}}}, "spec.tasks.corpus"),
    ({"tasks": {}}, "spec.tasks: .*file, generator"),
    ({"tasks": {"file": "a", "generator": "b", "production": {}}}, "spec.tasks: .*file, generator"),
    ({"tasks": {"file": "a", "testShare": 1}}, "spec.tasks: .*testShare"),
    ({"tasks": {"file": "a", "options": {"a": 1}}}, "spec.tasks.options"),
    ({"model": {"scratch": {}, "pretrained": "a"}}, "spec.model"),
    ({"model": {"scratch": {"heads": 3}}}, "spec.model.scratch.width"),
    ({"model": {"registered": "chat/a"}}, "spec.model.registered"),
    ({"distill": {}}, "spec.distill"),
    ({"distill": {"team": TEAM, "teacher": "a"}}, "spec.distill"),
    ({"distill": {"team": TEAM, "options": {"a": 1}}}, "spec.distill.options"),
    ({"distill": {"teacher": "a", "routing": {"tries": 2}}}, "spec.distill: .*routing.tries"),
    ({"sft": {"warmupShare": 0.6}}, "spec.sft: .*warmupShare"),
    ({"rl": {"decayShare": 1}}, "spec.rl: .*decayShare"),
    ({"rl": {"maxStaleness": 1}}, "spec.rl.maxStaleness"),
    ({"rl": {"miniBatches": 2}}, "spec.rl.miniBatches"),
    ({"rl": {"groups": {"size": 4}}}, "spec.rl.groups.size"),
    ({"rl": {"apo": {"forcedRollouts": 0, "adaptiveRollouts": 1}}}, "spec.rl.apo"),
    ({"rl": {"algorithm": "grpo", "apo": {"easyFrom": 1}}}, "spec.rl.apo"),
    ({"rl": {"algorithm": "grpo", "miniBatches": 17}}, "spec.rl.miniBatches"),
    ({"rl": {"selection": {"minPassRate": 1}}}, "spec.rl.selection.minPassRate"),
    ({"rl": {"curriculum": {"probeRollouts": 2}}}, "spec.rl.curriculum.probeRollouts"),
    ({"rl": {"algorithm": "grpo", "curriculum": {"probeRollouts": 8}}}, "spec.rl.curriculum.probeRollouts"),
    ({"rl": {"algorithm": "grpo", "apo": {"failingModeShare": 0.5}}}, "spec.rl.apo"),
    ({"rl": {"algorithm": "grpo", "groups": {"size": 1}}}, "spec.rl.groups.size"),
    ({"rl": {"algorithm": "opd"}}, "spec.rl.algorithm"),
    ({"rl": {"algorithm": "opd", "teacher": {}}}, "spec.rl.teacher"),
    ({"rl": {"teacher": {"pretrained": "a/b"}}}, "spec.rl.teacher"),
    ({"rl": {"algorithm": "opd", "teacher": {"pretrained": "a/b"}, "temperature": 0.5}}, "spec.rl.temperature"),
    (
        {"rl": {"algorithm": "opd", "teacher": {"pretrained": "a/b"}, "reward": {"formatWeight": 1}}},
        "spec.rl.algorithm",
    ),
    ({"rl": {"apo": {"failingModeShare": 0.5}, "objective": {"klWeight": 1}}}, "spec.rl.apo.failingModeShare"),
    ({"rl": {"apo": {"failingModeShare": 0.5, "forcedRollouts": 0}}}, "spec.rl.apo.failingModeShare"),
    ({"tasks": None}, "spec.tasks: .*file, generator"),
    ({"rl": None}, "spec.promote.baseline"),
    ({"evaluate": {"split": "validation"}}, "spec.evaluate.split"),
    ({"rl": None, "promote": None, "evaluate": {"checkpoints": ["rl"]}}, "spec.evaluate.checkpoints"),
    ({"agent": {"dialect": "web"}, "rl": None, "promote": None, "evaluate": {"forcedModes": True}}, "forcedModes"),
    ({"promote": {}}, "spec.promote: .*baseline or floor"),
    ({"upstream": {"record": "a", "replay": "b"}}, "spec.upstream"),
    ({"cluster": {"schedule": "daily"}}, "spec.cluster.schedule"),
    ({"cluster": {"pod": {"volumes": [{}]}}}, r"spec.cluster.pod.volumes\[0\]"),
    ({"cluster": {"rl": {"samplers": {}}}}, "spec.cluster.rl.samplers"),
    ({"cluster": {"rl": {"gpusPerNode": 8, "samplers": {"nodes": 2}}}}, "spec.cluster.rl.*samplers"),
    ({"cluster": {"rl": {"rdma": {"ncclNet": "socket"}}}}, "spec.cluster.rl.rdma.*ncclNet"),
    ({"cluster": {"rl": {"rdma": {}, "env": {"NCCL_NET": "IB"}}}}, "spec.cluster.rl.*env"),
    ({"rl": {"groups": {"refills": 1, "maxResamples": 2}}}, "spec.rl.groups: .*maxResamples and refills"),
    ({"rl": {"guards": {"patience": 1, "consecutiveSteps": 2}}}, "spec.rl.guards: .*consecutiveSteps and patience"),
    ({"rl": {"guards": {"patience": 0}}}, "spec.rl.guards.patience"),
    (canary_step(patienceSeconds=1, timeoutSeconds=2), r"steps\[0\]: .*timeoutSeconds and patienceSeconds"),
]
ACCEPTED = [
    {"agent": {"program": {"command": ["a", "b"], "image": "c", "secrets": ["d"]}}, "rl": {"algorithm": "grpo"}},
    {"rl": {"groups": {"refills": 1}, "guards": {"patience": 2}}, **canary_step(patienceSeconds=3)},
    {"rl": {"groups": {"maxResamples": 1}, "guards": {"consecutiveSteps": 2}}, **canary_step(timeoutSeconds=3)},
    {"rl": {"groups": {"refills": 1, "maxResamples": 1}}, **canary_step(patienceSeconds=3, timeoutSeconds=3)},
    {"tasks": {"production": {}}},
    {"tasks": {"file": "a", "production": {"approved": False}}},
    {"tasks": None, "distill": {"imports": [{"file": "a"}]}, "rl": None, "evaluate": None, "promote": None},
    {"agent": {"dialect": "native"}, "rl": {"selection": {"maxPassRate": 1}}},
    {"evaluate": {"forcedModes": True, "checkpoints": ["sft", "rl"], "split": "validation"}, "promote": None},
    {"sft": {"warmupShare": 0.5}},
    {"rl": {"algorithm": "opd", "teacher": {"pretrained": "a/b"}, "groups": {"size": 1}, "temperature": 1}},
    {"rl": {"algorithm": "grpo", "teacher": {"registered": "a:1", "weight": 0.1}, "reward": {"formatWeight": 1}}},
    {"rl": {"curriculum": {}, "apo": {"failingModeShare": 0.25}, "objective": {"klWeight": 0}}},
    {"rl": {"algorithm": "dapo", "curriculum": {"probeRollouts": 7}, "apo": {"failingModeShare": 1}}},
    {"rl": {"algorithm": "grpo", "miniBatches": 16, "apo": {"penaltyExponent": 2}}},
    {"tasks": {"file": "a", "testShare": 0.9, "options": {}}},
    {"rl": None, "promote": {"baseline": "base"}},
    {"distill": {"teacher": "a", "routing": {"tries": None}}},
    {"cluster": {"schedule": "*/5 2 * * MON-FRI", "pod": {"resources": {"limits": {"cpu": 2, "memory": "1Gi"}}}}},
]


def quickstart_with(sections, name):
    recipe = YAML(typ="safe").load(QUICKSTART)
    spec = {key: section for key, section in (recipe["spec"] | sections).items() if section is not None}
    return recipe | {"metadata": {"name": name}, "spec": spec}


@pytest.fixture
async def namespace(api_server, crds):
    async with open_kubernetes_api(api_server.new_namespace(), api_server.kubeconfig) as cluster:
        yield cluster


async def test_the_api_server_and_the_models_agree(namespace):
    for sections, named in REFUSED:
        recipe = quickstart_with(sections, "refused")
        with pytest.raises(InvalidInput):
            validate_strictly(AgentPipelineSpec, recipe["spec"])
        with pytest.raises(InvalidInput, match=named):
            await namespace.create(recipe)
    for number, sections in enumerate(ACCEPTED):
        recipe = quickstart_with(sections, f"accepted-{number}")
        validate_strictly(AgentPipelineSpec, recipe["spec"])
        assert (await namespace.create(recipe))["spec"] == recipe["spec"]


def test_every_recipe_means_the_same_after_kubectl_and_a_misspelt_field_is_named(api_server, crds, tmp_path):
    apply = ("apply", "--namespace", api_server.new_namespace(), "--dry-run=server", "--output=json")
    files = sorted((ROOT / "recipes").rglob("*.yaml"))
    stored = json.loads(api_server.kubectl(*apply, *(f"--filename={file}" for file in files)))["items"]
    for file, resource in zip(files, stored, strict=True):
        (tmp_path / "stored.json").write_text(json.dumps(quickstart_with({}, "a") | {"spec": resource["spec"]}))
        assert load_recipe(tmp_path / "stored.json", folder=file.parent).spec == load_recipe(file).spec

    misspelt = json.dumps(quickstart_with({"rl": {"stepz": 1}}, "a"))
    assert 'unknown field "spec.rl.stepz"' in api_server.attempt("kubectl", *apply, "-f-", input=misspelt).stderr
