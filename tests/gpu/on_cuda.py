"""The trainer and the embedded engine on a GPU, against plain transformers on the CPU.

pytest does not find this file by itself, since it needs a GPU. `benchmarks/gpu.sh` runs it.
"""

import asyncio
import json
import os
import random

import pytest
import torch

from afm.core.trajectory import Sampling
from afm.ports.model import GenerateRequest
from afm.recipe.training import OptimiserSpec
from afm.runtime.collectives.nccl import NcclGroup
from afm_services.model.engine.engine import Engine, EngineOptions
from afm_trainers.doctor.gradients import check_gradients
from afm_trainers.doctor.ranks import Rank
from afm_trainers.sft.loss import token_mean_loss
from afm_trainers.training import sharding
from afm_trainers.training.learner import Learner
from afm_trainers.training.state_files import Snapshot, read_shard
from tests.support.architectures import CURRENT, write_architecture
from tests.support.models import ARCHITECTURES, plain_logprobs, plain_model, write_checkpoint
from tests.support.training import examples, in_bfloat16

DEVICE = os.environ.get("AFM_DEVICE", "cuda")
OPTIONS = EngineOptions(256, device=DEVICE)

every_family = pytest.mark.parametrize("family", [*ARCHITECTURES, *CURRENT])
both_precisions = pytest.mark.parametrize("precision", ["float32", "bfloat16"])
with_and_without_lora = pytest.mark.parametrize("lora", [None, {"rank": 8}], ids=["full", "lora"])


@pytest.fixture(autouse=True)
def one_thread_and_no_network(monkeypatch):
    torch.set_num_threads(1)
    for library in ("NCCL", "GLOO"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")


def write_start(folder, family, precision):
    exact = (write_architecture if family in CURRENT else write_checkpoint)(folder / "exact", family)
    return exact if precision == "float32" else in_bfloat16(exact, folder / "rounded")


def train(learner, steps):
    losses = []
    for _ in range(steps):
        losses.append(learner.backward(examples(), token_mean_loss(examples()))["loss"])
        learner.step(0, 1)
    return losses


async def sample(engine):
    """Short and long prompts, most with a start in common. Gives each sequence, and the log-probs of its end."""
    chance = random.Random(0)
    shared = chance.choices(range(1, 250), k=150)
    cuts = [(150, 0)] * 4 + [(0, 1), (0, 9), (64, 70), (140, 33)]
    prompts = [(*shared[:cut], *chance.choices(range(1, 250), k=own)) for cut, own in cuts]
    requests = [
        GenerateRequest(token_ids=prompt, max_tokens=16, seed=seed, sampling=Sampling(temperature=min(1, seed % 4)))
        for seed, prompt in enumerate(prompts)
    ]
    replies = await asyncio.gather(*map(engine.generate, requests))
    return [(prompt + reply.token_ids, reply.logprobs) for prompt, reply in zip(prompts, replies, strict=True)]


@torch.no_grad()
def distance(samples, checkpoint):
    """The mean, in nats, from the log-probs of transformers in float32."""
    model = plain_model(checkpoint).float()
    gaps = [plain_logprobs(model, tokens)[-len(own) :] - torch.tensor(own) for tokens, own in samples]
    return float(torch.cat(gaps).abs().mean())


async def buckets_of(learner):
    for bucket in learner.weight_buckets():
        yield bucket


@both_precisions
@every_family
def test_gradients_equal_those_of_transformers(tmp_path, family, precision):
    result = check_gradients(Rank("gradients", DEVICE, True, tmp_path), write_start(tmp_path, family, precision))
    assert result.ok, result.detail


@with_and_without_lora
@both_precisions
@every_family
async def test_the_engine_follows_training_from_memory_and_from_a_file(tmp_path, family, precision, lora):
    start, trained = write_start(tmp_path, family, precision), tmp_path / "trained"
    engine, rounding = Engine(start, OPTIONS), 1e-4 if precision == "float32" else 0.05
    assert distance(await sample(engine), start) < rounding

    learner = Learner(start, OptimiserSpec(learning_rate=2e-2, lora=lora), DEVICE, memory=1)  # So that it offloads.
    losses = train(learner, 3)
    assert losses[-1] < losses[0]
    trained.mkdir()
    learner.save_checkpoint(trained)
    await engine.load_buckets(buckets_of(learner), 1)
    samples = await sample(engine)
    assert distance(samples, trained) < rounding < distance(samples, start)

    await engine.update_weights(start / "model.safetensors", 2)
    assert distance(await sample(engine), start) < rounding


async def test_schemas_penalties_and_drafts_give_the_tokens_that_the_cpu_gives(tmp_path):
    checkpoint = write_checkpoint(tmp_path, "qwen2")
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    requests = [
        GenerateRequest(token_ids=[5, 6, 7] * 30, max_tokens=60, seed=1, **fields)
        for fields in (
            {"json_schema": json.dumps(schema)},
            {"top_logprobs": 3},
            {"sampling": Sampling(temperature=0)},
            {"sampling": Sampling(temperature=0.7, top_p=0.8, presence_penalty=1, frequency_penalty=0.5)},
        )
    ]
    engines = Engine(checkpoint, OPTIONS), Engine(checkpoint, EngineOptions(256, device="cpu", drafts=False))
    found, expected = [await asyncio.gather(*map(engine.generate, requests)) for engine in engines]
    assert [reply.token_ids for reply in found] == [reply.token_ids for reply in expected]
    assert engines[0].computed_tokens != engines[1].computed_tokens


async def test_the_engine_samples_while_another_thread_trains(tmp_path):
    start = write_start(tmp_path, "qwen2", "float32")
    learner, engines = Learner(start, OptimiserSpec(), DEVICE, memory=1), [Engine(start, OPTIONS) for _ in range(8)]
    training = asyncio.create_task(asyncio.to_thread(train, learner, 40))
    samples = [await sample(engine) for engine in engines]
    await training
    assert max(distance(each, start) for each in samples) < 1e-4


@with_and_without_lora
def test_training_goes_on_from_a_saved_state(tmp_path, lora):
    start, spec = write_start(tmp_path, "qwen2", "float32"), OptimiserSpec(learning_rate=1e-2, lora=lora)
    first, second = (Learner(start, spec, DEVICE) for _ in range(2))
    train(first, 2)
    snapshot = Snapshot(first.optimiser, tmp_path, in_memory=True)
    expected = train(first, 3)
    snapshot.write()
    read_shard(second.optimiser, tmp_path, 0, 1)
    assert train(second, 3) == pytest.approx(expected, rel=1e-4)


@with_and_without_lora
@both_precisions
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_fsdp_on_a_group_of_one_rank_changes_no_loss(tmp_path, monkeypatch, family, precision, lora):
    start, spec = write_start(tmp_path, family, precision), OptimiserSpec(learning_rate=1e-2, lora=lora)
    expected = train(Learner(start, spec, DEVICE, memory=1), 3)
    backend = "gloo" if DEVICE == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, (tmp_path / "group").as_uri(), rank=0, world_size=1)
    monkeypatch.setattr(sharding, "world_size", lambda: 2)  # Or it would not shard.
    try:
        found = train(Learner(start, spec, DEVICE, memory=1), 3)
    finally:
        torch.distributed.destroy_process_group()
    assert found == pytest.approx(expected, rel=1e-4 if precision == "float32" else 0.02)


def test_the_nccl_library_takes_the_calls_of_a_weight_broadcast():
    """With one GPU there can be no receiver."""
    group, weight = NcclGroup(torch, torch.device(DEVICE), 0, 1, 30), torch.arange(5, device=DEVICE).bfloat16()
    group.send({"weight": weight})
    group.close()
    assert weight.tolist() == [0, 1, 2, 3, 4]
