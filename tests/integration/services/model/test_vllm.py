"""Replicas of vLLM: finding them, choosing among them, and starting and watching them."""

import asyncio
import json
import shlex
import sys

import psutil
import pytest
import torch
import transformers
from safetensors.torch import save

from afm.core.errors import Conflict, InvalidInput, Outage
from afm.core.habits import Limits
from afm.core.trajectory import Author, Sampling
from afm.core.yarn import yarn_overrides
from afm.ports.model import Adapter, GenerateRequest, OpenPolicyRequest, UpdateWeightsRequest
from afm.ports.store import Kind
from afm.recipe.training import OptimiserSpec
from afm.runtime.settings import Settings
from afm_services.model.engine.engine import Engine, EngineOptions
from afm_services.model.vllm.launch import LaunchConfig
from afm_trainers.training.examples import Example
from afm_trainers.training.learner import Learner
from tests.support.command import ROOT
from tests.support.models import HABITS, plain_logprobs, plain_model, write_checkpoint
from tests.support.stand_ins import KEY, reply
from tests.support.vllm_stand_in import Vllm

STAND_IN = shlex.join([sys.executable, str(ROOT / "tests/support/vllm_stand_in.py")])


@pytest.fixture
async def stored(platform, checkpoint):
    return await platform.artifacts.put(checkpoint, Kind.CHECKPOINT)


def request_for(model, affinity=""):
    return GenerateRequest(
        model=model, token_ids=(5, 6), max_tokens=2, affinity=affinity, sampling=Sampling(temperature=0)
    )


def samples_at(server):
    return server.paths.count("/v1/completions")


async def test_an_episode_stays_on_its_replica_until_that_fails(start, stand_ins, checkpoint, stored):
    servers = [await stand_ins(Vllm(checkpoint, name, KEY)) for name in (stored, stored, stored, "another")]
    models = (await start(vllm_urls=[f"{server.url}/v1" for server in servers], vllm_key=KEY)).model

    async def home_of(episode):
        before = list(map(samples_at, servers))
        await models.generate(request_for(stored, episode))
        return next(n for n, server in enumerate(servers) if samples_at(server) > before[n])

    homes = [await home_of(f"episode {n}") for n in range(40)]
    assert set(homes) == {0, 1, 2}
    assert [await home_of(f"episode {n}") for n in range(40)] == homes
    await servers[0].stop()
    moved = [await home_of(f"episode {n}") for n in range(40)]
    assert [new for new, old in zip(moved, homes, strict=True) if old] == [old for old in homes if old]
    assert set(moved) == {1, 2}
    with pytest.raises(Conflict, match="servers of its own"):
        await models.open_policy(OpenPolicyRequest(checkpoint=stored))


async def test_servers_that_cannot_do_the_job_are_an_outage_with_its_cause(start, stand_ins, checkpoint, stored):
    async def too_old(request):
        listing = {"data": [{"id": stored}]}
        return reply(200, listing if request.method == "GET" else {"choices": [{"text": "a", "finish_reason": "stop"}]})

    for handler, cause in (
        (Vllm(checkpoint, "another"), f"--served-model-name {stored}"),
        (too_old, "lacks token ids"),
    ):
        models = (await start(vllm_urls=(await stand_ins(handler)).url)).model
        with pytest.raises(Outage, match=cause):
            await models.generate(request_for(stored))


def own_servers():
    return [child for child in psutil.Process().children() if "--served-model-name" in child.cmdline()]


async def test_a_server_that_dies_is_started_again_and_an_idle_one_makes_room(start, platform, stored, tmp_path):
    other = await platform.artifacts.put(write_checkpoint(tmp_path / "other", seed=1), Kind.CHECKPOINT)
    models = (await start(model_backend="vllm", vllm_command=STAND_IN, engine_loaded_models=1)).model
    first = await models.generate(request_for(stored))
    (killed,) = own_servers()
    killed.kill()
    assert await models.generate(request_for(stored)) == first
    (again,) = own_servers()
    assert again.pid != killed.pid

    await models.generate(request_for(other))
    assert [other in server.cmdline() for server in own_servers()] == [True]


async def test_a_policys_server_that_dies_comes_back_with_its_adapter(start, stored):
    models = (await start(model_backend="vllm", vllm_command=STAND_IN)).model
    policy = await models.open_policy(OpenPolicyRequest(checkpoint=stored, adapter=Adapter(rank=2, alpha=4)))

    async def update(module, rank):
        shapes = {"A": (rank, 32), "B": (32, rank)}
        tensors = {f"base_model.model.{module}.lora_{part}.weight": torch.randn(shapes[part]) for part in shapes}
        yield UpdateWeightsRequest(policy=policy, weight_version=1, data=save(tensors))

    for misfit in (update("model.layers.0.self_attn.o_proj", 3), update("nowhere", 2)):
        with pytest.raises(InvalidInput, match="do not fit the model"):
            await models.update_weights(misfit)
    before = await models.generate(request_for(policy))
    await models.update_weights(update("model.layers.0.self_attn.o_proj", 2))
    adapted = await models.generate(request_for(policy))
    own_servers()[0].kill()
    assert await models.generate(request_for(policy)) == adapted
    assert adapted.logprobs != before.logprobs


async def test_weights_that_come_at_once_reach_a_server_that_is_slow_to_start(start, checkpoint, stored, tmp_path):
    second_is_slow = shlex.join(["sh", "-c", f'mkdir {tmp_path}/first || sleep 4; exec {STAND_IN} "$@"', "sh"])
    models = (await start(model_backend="vllm", vllm_command=second_is_slow, vllm_replicas=2)).model
    policy = await models.open_policy(OpenPolicyRequest(checkpoint=stored))

    async def update():
        yield UpdateWeightsRequest(
            policy=policy, weight_version=1, data=(checkpoint / "model.safetensors").read_bytes()
        )

    await models.update_weights(update())
    assert len(own_servers()) == 2


@pytest.mark.parametrize(
    ("command", "error", "message"),
    [
        ("no-such-vllm", Conflict, r"no-such-vllm was not found.*\[vllm\]"),
        (shlex.join([sys.executable, "-c", "raise MemoryError('too large')"]), Outage, "not start.*too large"),
    ],
)
async def test_a_server_that_cannot_start_says_why(start, stored, command, error, message):
    models = (await start(model_backend="vllm", vllm_command=command)).model
    with pytest.raises(error, match=message):
        await models.generate(request_for(stored))


async def test_a_context_beyond_the_models_positions_is_stretched_by_yarn(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path)
    assert yarn_overrides(folder, 256) == {}
    HABITS.model_copy(update={"limits": Limits(context_length=1024)}).save(folder)
    launch = LaunchConfig(Settings(vllm_command=sys.executable, vllm_replicas=2), "m", folder, trainable=False)
    command = launch.command(1)
    overrides = json.loads(command[command.index("--hf-overrides") + 1])
    rope = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256, "rope_theta": 10_000}
    assert (overrides["rope_parameters"], command[command.index("--max-model-len") + 1]) == (rope, "1024")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [launch.environment(replica, "")["CUDA_VISIBLE_DEVICES"] for replica in (0, 1)] == ["4,5", "6,7"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")
    share = launch.command(1)[command.index("--gpu-memory-utilization") + 1]
    assert (share, launch.environment(1, "")["CUDA_VISIBLE_DEVICES"]) == ("0.225", "4")
    apart = LaunchConfig(Settings(vllm_gpus="2,3", vllm_replicas=2), "m", folder, trainable=False)
    assert [apart.environment(replica, "")["CUDA_VISIBLE_DEVICES"] for replica in (0, 1)] == ["2", "3"]

    prompt = tuple(n % 200 + 1 for n in range(900))
    engine = await asyncio.to_thread(Engine, folder, EngineOptions(context_length=1024))
    sample = await engine.generate(GenerateRequest(token_ids=prompt, max_tokens=8, seed=1))
    stretched = transformers.AutoModelForCausalLM.from_pretrained(folder, rope_parameters=rope)
    with torch.no_grad():
        gaps = [
            torch.dist(plain_logprobs(model, [*prompt, *sample.token_ids])[899:], torch.tensor(sample.logprobs))
            for model in (stretched, plain_model(folder))
        ]
    assert gaps[0] < gaps[1] / 20
    example = Example.of([(Author.PROMPT, prompt), (Author.MODEL, sample.token_ids)])
    (trainers,) = Learner(folder, OptimiserSpec(), "cpu").logprobs([example])
    assert torch.dist(torch.tensor(trainers), torch.tensor(sample.logprobs)) < gaps[1] / 20


def test_learned_positions_cannot_be_stretched(tmp_path):
    with pytest.raises(InvalidInput, match="1,024 positions"):
        yarn_overrides(write_checkpoint(tmp_path, "gpt2"), 2048)
