import asyncio
import random

import pytest
import transformers
from safetensors.torch import load_file, save_file

from afm.core.errors import InvalidInput
from afm.ports.model import GenerateRequest
from afm_services.model.engine import attention, unbatched
from afm_services.model.engine.engine import Engine, EngineOptions
from afm_services.model.engine.networks import FusedLlama
from tests.support.architectures import CURRENT, LIKE_LLAMA, RECURRENT, write_architecture
from tests.support.models import plain_logprobs, plain_model, write_checkpoint

OPTIONS = EngineOptions(context_length=256, device="cpu")


def requests():
    """Of many lengths. Three have one prompt, which is long enough for them to read it together."""
    chance = random.Random(0)
    long, short = chance.choices(range(1, 250), k=130), chance.choices(range(1, 250), k=20)
    prompts = [long, long, long, long[:40] + short, short, [7]]
    plain = [GenerateRequest(token_ids=prompt, max_tokens=5, seed=seed) for seed, prompt in enumerate(prompts)]
    return [*plain, GenerateRequest(token_ids=long, max_tokens=2, scored_positions=(42, 43, 44, *range(90, 130)))]


async def assert_samples_as_transformers_does_alone(engine, checkpoint, asked):
    model = plain_model(checkpoint).requires_grad_(False)
    for request, sample in zip(asked, await asyncio.gather(*map(engine.generate, asked)), strict=True):
        expected = plain_logprobs(model, request.token_ids + sample.token_ids).tolist()
        assert sample.logprobs == pytest.approx(expected[-len(sample.token_ids) :], abs=2e-4)
        scored = [expected[place - 1] for place in request.scored_positions]
        assert sample.prompt_logprobs == pytest.approx(scored, abs=2e-4)


@pytest.mark.parametrize("architecture", CURRENT)
async def test_requests_together_equal_transformers_before_and_after_an_update(
    tmp_path, monkeypatch, caplog, architecture
):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 50_000)
    monkeypatch.setattr(unbatched, "PIECE_TOKENS", 43)
    first, second = (write_architecture(tmp_path / str(seed), architecture, seed) for seed in (1, 2))
    engine = Engine(first, OPTIONS)
    assert isinstance(engine._network, FusedLlama) == (architecture in LIKE_LLAMA)
    assert ("transformers' own forward pass" in caplog.text) == (architecture in RECURRENT)
    await assert_samples_as_transformers_does_alone(engine, first, requests())
    await engine.update_weights(second / "model.safetensors", 1)
    await assert_samples_as_transformers_does_alone(engine, second, requests()[3:])


async def test_an_update_may_have_its_experts_stacked_but_may_not_lack_one(tmp_path):
    first, second = (write_architecture(tmp_path / str(seed), "mixtral", seed) for seed in (1, 2))
    engine, weights = Engine(first, OPTIONS), load_file(second / "model.safetensors")
    del weights["model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    save_file(weights, tmp_path / "partial")
    with pytest.raises(InvalidInput, match=r"experts\.3\.w2\.weight is missing"):
        await engine.update_weights(tmp_path / "partial", 1)
    save_file(plain_model(second).state_dict(), tmp_path / "stacked")
    await engine.update_weights(tmp_path / "stacked", 1)
    await assert_samples_as_transformers_does_alone(engine, second, requests()[3:])


async def test_recurrent_requests_wait_for_room_and_a_cancelled_one_leaves_nothing_behind(tmp_path):
    checkpoint = write_architecture(tmp_path, "qwen3.5")
    engine = Engine(checkpoint, EngineOptions(context_length=256, cache_mib=0, device="cpu"))
    filling = asyncio.create_task(engine.generate(GenerateRequest(token_ids=[1, 5], max_tokens=250, seed=0)))
    while engine.computed_tokens < 4:
        await asyncio.sleep(0)
    waiting = asyncio.create_task(assert_samples_as_transformers_does_alone(engine, checkpoint, requests()))
    while engine.computed_tokens < 10:
        await asyncio.sleep(0)
    assert engine.computed_tokens < 130
    assert filling.cancel()
    await waiting


def test_a_recurrent_model_of_an_untested_kind_is_refused_before_its_weights_are_read(tmp_path):
    transformers.MambaConfig().save_pretrained(write_checkpoint(tmp_path))
    with pytest.raises(InvalidInput, match=r"does not run mamba models.*AFM_MODEL_BACKEND=vllm"):
        Engine(tmp_path, OPTIONS)
