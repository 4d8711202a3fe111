import asyncio
import random
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from afm.core.errors import Conflict, InvalidInput, Outage
from afm.core.trajectory import Sampling
from afm.ports.model import FinishReason, GenerateRequest
from afm.text.tokenizer import Tokenizer
from afm_services.model.engine import matrices, scheduler
from afm_services.model.engine.engine import Engine, EngineOptions
from afm_services.model.engine.generation import Generation
from afm_services.model.engine.layout import KvCache, StepLayout, TokenSpan
from afm_services.model.engine.sampler import sample_tokens
from afm_services.model.vocabulary import Vocabulary
from afm_trainers.training.pretrained import write_pretrained_model
from tests.support.models import ARCHITECTURES, plain_logprobs, plain_model, write_checkpoint

GREEDY = Sampling(temperature=0)
OPTIONS = EngineOptions(context_length=256, device="cpu")


def prompts(count=12, longest=150):
    """Of many lengths, and half of them with a start in common."""
    chance = random.Random(0)
    shared = [chance.randrange(1, 250) for _ in range(40)]
    own = [[chance.randrange(1, 250) for _ in range(chance.randrange(1, longest))] for _ in range(count)]
    return [(shared if index % 2 else []) + tokens for index, tokens in enumerate(own)]


def request(prompt, max_tokens=24, **fields):
    return GenerateRequest(token_ids=prompt, max_tokens=max_tokens, **fields)


def transformers_greedy(model, prompt, max_tokens=24):
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens)
    return tuple(output[0, len(prompt) :].tolist())


async def assert_greedy_equals_transformers(engine, checkpoint, all_prompts):
    samples = await asyncio.gather(*(engine.generate(request(prompt, sampling=GREEDY)) for prompt in all_prompts))
    model = plain_model(checkpoint)
    assert [sample.token_ids for sample in samples] == [transformers_greedy(model, prompt) for prompt in all_prompts]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_greedy_output_equals_transformers(tmp_path, architecture):
    checkpoint = write_checkpoint(tmp_path, architecture)
    await assert_greedy_equals_transformers(Engine(checkpoint, OPTIONS), checkpoint, prompts())


async def test_greedy_output_equals_transformers_on_a_pretrained_model(tmp_path):
    write_pretrained_model(tmp_path, "distilbert/distilgpt2", torch.float32)
    texts = ["The capital of France is", "Once upon a time, in a land far from here, there lived a", "def main():"]
    encoded = [list(Tokenizer.load(tmp_path).encode(text)) for text in texts]
    await assert_greedy_equals_transformers(Engine(tmp_path, EngineOptions(64, batch_size=4)), tmp_path, encoded)


@pytest.mark.parametrize("cache_mib", [0, 64])
async def test_scored_prompts_equal_transformers_in_small_steps_and_with_little_room(tmp_path, monkeypatch, cache_mib):
    monkeypatch.setattr(scheduler, "STEP_TOKENS", 50)
    monkeypatch.setattr(scheduler, "STEP_SCORED_TOKENS", 7)
    checkpoint, chance = write_checkpoint(tmp_path, "qwen2"), random.Random(0)
    engine, model = Engine(checkpoint, EngineOptions(256, cache_mib, device="cpu")), plain_model(checkpoint)
    asked = [
        request(prompt, 8, scored_positions=sorted(chance.sample(range(1, len(prompt)), len(prompt) // share)))
        for prompt in prompts()
        for share in (2, 20, 999)
    ]
    for one, sample in zip(asked, await asyncio.gather(*map(engine.generate, asked)), strict=True):
        expected = plain_logprobs(model, one.token_ids + sample.token_ids).tolist()
        wanted = [expected[place - 1] for place in one.scored_positions] + expected[len(one.token_ids) - 1 :]
        assert sample.prompt_logprobs + sample.logprobs == pytest.approx(wanted, abs=2e-4)

    prompt, before = list(range(1, 200)), engine.computed_tokens
    for reply in ([5, 6, 7], [8, 9, 10]):
        await engine.generate(request(prompt + reply, 1, scored_positions=(199, 200, 201)))
    assert engine.computed_tokens - before == 202 + 202 - 192  # The prompt's whole blocks are computed once.


def test_rollouts_of_one_prompt_read_it_together():
    shared, others = list(range(8)), list(range(20, 28))
    spans = [TokenSpan([*shared, own], 260, 1) for own in range(10, 14)] + [TokenSpan([*others, 30], 260, 1)]
    groups = StepLayout(spans, KvCache(32), torch.device("cpu")).groups
    assert [(group.size, group.row_index.tolist()) for group in groups] == [(1, [0, 1, 2]), (2, [3, 4])]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_reading_a_prompt_together_changes_no_logprob(tmp_path, architecture):
    checkpoint, chance = write_checkpoint(tmp_path, architecture), random.Random(0)
    start = chance.choices(range(1, 250), k=150)
    starts = [start] * 4 + [start[:cut] + chance.choices(range(1, 250), k=70) for cut in (64, 80, 100, 140, 150, 150)]
    requests = [request(prompt, seed=seed) for seed, prompt in enumerate(starts)]
    engine, model = Engine(checkpoint, OPTIONS), plain_model(checkpoint)
    for asked, sample in zip(requests, await asyncio.gather(*map(engine.generate, requests)), strict=True):
        expected = plain_logprobs(model, asked.token_ids + sample.token_ids)[-len(sample.token_ids) :]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
async def test_packed_weights_give_what_plain_ones_do_also_after_an_update(tmp_path, monkeypatch, dtype, tolerance):
    monkeypatch.setattr(matrices, "MIN_KERNEL_BYTES", 0)
    first, second = (write_checkpoint(tmp_path / str(seed), "qwen2", seed) for seed in (1, 2))
    for checkpoint in (first, second):
        plain_model(checkpoint).to(dtype).save_pretrained(checkpoint)

    async def logprobs():
        engine, asked = Engine(first, OPTIONS), request(prompts()[0], seed=1)
        before = await engine.generate(asked)
        await engine.update_weights(second / "model.safetensors", 1)
        return before.logprobs, (await engine.generate(asked)).logprobs

    before, after = await logprobs()
    monkeypatch.setattr(matrices, "MIN_KERNEL_BYTES", 2**40)
    assert before != after
    assert before + after == pytest.approx(sum(await logprobs(), ()), abs=tolerance)


async def test_a_full_cache_and_split_prompts_change_no_output(checkpoint, monkeypatch):
    monkeypatch.setattr(scheduler, "STEP_TOKENS", 23)
    engine = Engine(checkpoint, EngineOptions(context_length=112, cache_mib=0, device="cpu"))
    all_prompts = [prompt[-7:] for prompt in prompts(8)] + prompts(12, longest=45)
    await assert_greedy_equals_transformers(engine, checkpoint, all_prompts)


async def test_requests_that_outgrow_the_cache_take_turns(checkpoint):
    engine = Engine(checkpoint, EngineOptions(context_length=112, cache_mib=0, device="cpu"))
    pair = await asyncio.gather(*(engine.generate(request([n, 5], 100, sampling=GREEDY)) for n in range(1, 7)))
    assert [sample.token_ids for sample in pair] == [
        transformers_greedy(plain_model(checkpoint), [n, 5], 100) for n in range(1, 7)
    ]
    assert engine.computed_tokens > sum(1 + len(sample.token_ids) for sample in pair)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
async def test_logprobs_are_those_of_the_distribution_drawn_from(checkpoint, temperature):
    engine, model = Engine(checkpoint, OPTIONS), plain_model(checkpoint)
    requests = [request(prompt, sampling=Sampling(temperature=temperature), seed=1) for prompt in prompts()]
    for asked, sample in zip(requests, await asyncio.gather(*map(engine.generate, requests)), strict=True):
        expected = plain_logprobs(model, asked.token_ids + sample.token_ids, temperature)[-len(sample.token_ids) :]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


async def test_a_seed_gives_the_same_sample_alone_and_in_a_batch(checkpoint):
    requests = [request(prompts()[0], seed=seed) for seed in range(6)]
    together = await asyncio.gather(*map(Engine(checkpoint, OPTIONS).generate, requests))
    alone = [await Engine(checkpoint, OPTIONS).generate(asked) for asked in requests]
    assert [sample.token_ids for sample in together] == [sample.token_ids for sample in alone]
    assert len({sample.token_ids for sample in together}) == 6


def test_draws_follow_the_probabilities_and_top_p_renormalises():
    logits = torch.tensor([0.0, 0.1, 0.6, 0.3]).log().expand(1000, 4)
    draws = [(index + 0.5) / 1000 for index in range(1000)]
    assert Counter(sample_tokens(logits, [Sampling()] * 1000, draws)[0]) == {1: 100, 2: 600, 3: 300}
    tokens, logprobs = sample_tokens(logits, [Sampling(top_p=0.8)] * 1000, draws)
    assert Counter(tokens) == {2: 667, 3: 333}
    assert torch.tensor(logprobs).exp().unique().tolist() == pytest.approx([1 / 3, 2 / 3])
    assert sample_tokens(logits[:2], [Sampling()] * 2, [0.0, 1 - 2**-53])[0] == [3, 1]


@pytest.mark.parametrize(
    ("text", "stop", "kept"),
    [
        ("The quick brown fox", "ck bro", "The quick brown"),
        ("a日本語", "日本", "a日本"),
        ("The lazy dog", "The ", "The lazy"),
    ],
)
def test_a_stop_string_may_span_tokens_and_the_whole_last_token_is_kept(checkpoint, text, stop, kept):
    tokenizer = Tokenizer.load(checkpoint)
    generation = Generation(request(tokenizer.encode(stop), stop=[stop]), Vocabulary(checkpoint))
    for token in tokenizer.encode(text):
        if not generation.finish_reason:
            generation.append(token, -1.0)
    sample = generation.response(0)
    assert (sample.text, sample.token_ids, sample.finish_reason) == (
        kept,
        tokenizer.encode(kept),
        FinishReason.STOP_STRING,
    )


async def test_a_request_joins_a_running_batch_and_a_cancelled_one_leaves_it(checkpoint):
    engine = Engine(checkpoint, OPTIONS)
    long = asyncio.create_task(engine.generate(request([1, 5], 250, sampling=GREEDY)))
    while engine.computed_tokens < 5:
        await asyncio.sleep(0)
    await engine.generate(request([7, 8], 3))
    assert not long.done()
    long.cancel()
    await engine.update_weights(checkpoint / "model.safetensors", 1)
    assert engine.computed_tokens < 30


async def test_a_group_computes_its_prompt_once(checkpoint):
    engine = Engine(checkpoint, OPTIONS)
    await asyncio.gather(*(engine.generate(request(range(1, 130), 1, seed=seed)) for seed in range(12)))
    assert engine.computed_tokens == 129


@pytest.mark.parametrize("batch_size", [5, 256])
async def test_twins_are_computed_once_until_they_part_and_sample_what_they_would_alone(checkpoint, batch_size):
    cool = Sampling(temperature=0.03)
    requests = [request(prompts()[0], 24 - seed % 3 * 8, sampling=cool, seed=seed) for seed in range(12)][::-1]
    together, apart = Engine(checkpoint, EngineOptions(256, batch_size=batch_size)), Engine(checkpoint, OPTIONS)
    samples = await asyncio.gather(*map(together.generate, requests))
    alone = [await apart.generate(asked) for asked in requests]
    assert [sample.token_ids for sample in samples] == [sample.token_ids for sample in alone]
    assert len({sample.token_ids[:1] for sample in samples}) < len({sample.token_ids[:8] for sample in samples}) < 12
    if batch_size >= len(requests):
        assert together.computed_tokens < apart.computed_tokens


async def test_a_twin_goes_on_when_the_others_are_cancelled(checkpoint):
    engine, asked = Engine(checkpoint, OPTIONS), request([1, 5], 40, sampling=GREEDY)
    first, second, third = (asyncio.create_task(engine.generate(asked)) for _ in range(3))
    while engine.computed_tokens < 5:
        await asyncio.sleep(0)
    first.cancel()
    third.cancel()
    assert (await second).token_ids == transformers_greedy(plain_model(checkpoint), [1, 5], 40)


async def test_a_weight_update_drains_the_engine_and_clears_its_cache(checkpoint, tmp_path):
    newer = write_checkpoint(tmp_path, seed=1)
    engine, prompt = Engine(checkpoint, OPTIONS), prompts()[1]
    before, _, after = await asyncio.gather(
        engine.generate(request(prompt, sampling=GREEDY)),
        engine.update_weights(newer / "model.safetensors", 7),
        engine.generate(request(prompt, sampling=GREEDY)),
    )
    assert (before.weight_version, before.token_ids) == (0, transformers_greedy(plain_model(checkpoint), prompt))
    assert (after.weight_version, after.token_ids) == (7, transformers_greedy(plain_model(newer), prompt))
    assert before.token_ids != after.token_ids
    with pytest.raises(Conflict, match="not above"):
        await engine.update_weights(newer / "model.safetensors", 7)


async def test_weights_that_do_not_fit_change_nothing_and_broken_ones_are_an_outage(checkpoint, tmp_path):
    engine = Engine(checkpoint, OPTIONS)
    broken = {name: value * torch.nan for name, value in load_file(checkpoint / "model.safetensors").items()}
    save_file(dict(list(broken.items())[1:]), tmp_path / "partial")
    save_file(broken, tmp_path / "broken")
    with pytest.raises(InvalidInput, match="do not fit"):
        await engine.update_weights(tmp_path / "partial", 1)
    await assert_greedy_equals_transformers(engine, checkpoint, prompts(2))

    await engine.update_weights(tmp_path / "broken", 1)
    with pytest.raises(Outage, match="not finite"):
        await engine.generate(request(range(1, 30)))
    await engine.update_weights(checkpoint / "model.safetensors", 2)
    await assert_greedy_equals_transformers(engine, checkpoint, [[1, 2], *prompts(2)])


@pytest.mark.parametrize(("prompt", "message"), [([1] * 250, "do not fit the context"), ([99_999], "vocabulary")])
async def test_impossible_requests_are_refused(checkpoint, prompt, message):
    with pytest.raises(InvalidInput, match=message):
        await Engine(checkpoint, OPTIONS).generate(request(prompt))
