"""What every model back end promises, through `afm serve model`. `make test-vllm` adds a real vLLM."""

import asyncio
import json
import shlex
import sys
from types import SimpleNamespace

import jsonschema
import pytest
import torch
import transformers
from safetensors.torch import load_file, save

from afm.client.connection import connect
from afm.client.served_policy import ServedPolicy
from afm.core.errors import Conflict, InvalidInput, NotFound
from afm.core.trajectory import Author, Sampling
from afm.ports.model import (
    ClosePolicyRequest,
    FinishReason,
    GenerateRequest,
    GenerateStreamRequest,
    OpenPolicyRequest,
    UpdateWeightsRequest,
)
from afm.ports.policy import TurnRequest
from afm.ports.store import Kind, RegisterVersionRequest
from afm.runtime.settings import Settings
from afm.text.json_grammar import MAX_SCHEMA_OBJECTS
from afm.text.tokenizer import Tokenizer
from afm_cli.host.platform import open_platform
from infra import vllm_cpu
from tests.support.command import ROOT, afm_serve
from tests.support.models import plain_logprobs, plain_model, write_checkpoint
from tests.support.rl import check_samples_follow_the_weights, rl_on

pytestmark = pytest.mark.timeout(1500)

PROMPT = tuple(range(40, 200))  # Several of any engine's cache blocks.
GREEDY = Sampling(temperature=0)
BACKENDS = {
    "embedded": {},
    "stand-in": {"AFM_VLLM_COMMAND": shlex.join([sys.executable, str(ROOT / "tests/support/vllm_stand_in.py")])},
    "real": {f"AFM_{name.upper()}": value for name, value in vllm_cpu.SETTINGS.items()} | vllm_cpu.VARIABLES,
}
BACKENDS["real"]["AFM_VLLM_ARGUMENTS"] += " --dtype float32"


def pytest_generate_tests(metafunc):
    real = metafunc.config.getoption("--real-vllm")
    metafunc.parametrize("served", list(BACKENDS)[: 3 if real else 2], indirect=True, scope="module")
    if "trained" in metafunc.fixturenames:
        metafunc.parametrize("trained", ["adapter", "whole"] if real else ["adapter"])


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    home, folder = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "wide-llama")

    async def register():
        async with open_platform(Settings(home=home), "default") as platform:
            checkpoint = await platform.artifacts.put(folder, Kind.CHECKPOINT)
            await platform.services.store.register_version(RegisterVersionRequest(model="m", checkpoint=checkpoint))
        return checkpoint

    checkpoint = asyncio.run(register())
    flags = ["--model", "m:1", "--backend", "embedded" if request.param == "embedded" else "vllm"]
    with afm_serve("model", *flags, home=home, env=BACKENDS[request.param]) as address:
        yield SimpleNamespace(address=address, home=home, id=checkpoint, folder=folder, plain=plain_model(folder))


@pytest.fixture
async def models(served):
    async with connect(served.address) as services:
        yield services.model


@pytest.fixture
def generate(served, models):
    defaults = {"model": served.id, "token_ids": PROMPT, "max_tokens": 20}
    return lambda **fields: models.generate(GenerateRequest(**defaults | fields))


def logprobs_of(model, sample, temperature=1.0):
    return plain_logprobs(model, [*PROMPT, *sample.token_ids], temperature)[len(PROMPT) - 1 :].tolist()


async def test_greedy_tokens_are_those_of_transformers(served, generate):
    sample = await generate(sampling=GREEDY)
    expected = served.plain.generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False)[0, len(PROMPT) :]
    assert list(sample.token_ids) == expected.tolist()
    assert sample.text == Tokenizer.load(served.folder).decode(sample.token_ids)
    assert (sample.finish_reason, sample.weight_version) == (FinishReason.LENGTH, 0)


async def test_a_prompts_log_probs_are_those_of_transformers_at_temperature_1_though_it_is_cached(served, generate):
    expected = plain_logprobs(served.plain, PROMPT).tolist()
    plain = await generate(sampling=GREEDY, max_tokens=2)
    wanted = [tuple(range(1, len(PROMPT))), (31, 32, 33, 100, 159), (159,), ()]
    for sampling in (GREEDY, Sampling(temperature=0.5, top_p=0.5)):
        asking = (generate(scored_positions=places, sampling=sampling, max_tokens=2) for places in wanted)
        for places, sample in zip(wanted, await asyncio.gather(*asking), strict=True):
            assert sample.prompt_logprobs == pytest.approx([expected[place - 1] for place in places], abs=2e-3)
            assert sampling is not GREEDY or sample.token_ids == plain.token_ids
    for places in ((0,), (5, 5), (6, 5), (len(PROMPT),)):
        with pytest.raises(InvalidInput, match="scored_positions"):
            await generate(scored_positions=places)


async def test_log_probs_are_taken_after_temperature_and_a_seed_repeats(served, generate):
    sampling = Sampling(temperature=0.6)
    first, again, other = [await generate(sampling=sampling, seed=2**64 - seed) for seed in (1, 1, 2)]
    assert first.logprobs == pytest.approx(logprobs_of(served.plain, first, 0.6), abs=2e-3)
    assert first.token_ids == again.token_ids != other.token_ids


async def test_the_likeliest_tokens_are_those_of_transformers(served, generate):
    sample = await generate(sampling=Sampling(temperature=0.6), seed=1, max_tokens=4, top_logprobs=3)
    logits = served.plain(torch.tensor([[*PROMPT, *sample.token_ids[:-1]]])).logits[0, len(PROMPT) - 1 :]
    logprobs, tokens = (logits / 0.6).log_softmax(-1).topk(3)
    assert [list(top.token_ids) for top in sample.top_logprobs] == tokens.tolist()
    assert [top.logprobs for top in sample.top_logprobs] == [pytest.approx(row, abs=2e-3) for row in logprobs.tolist()]


async def test_a_schema_holds_for_its_own_sample_and_leaves_the_rest_of_the_batch_alone(generate):
    properties = {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 99}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    alone = await generate(seed=1)
    beside, *constrained = await asyncio.gather(
        generate(seed=1),
        *(generate(seed=seed, json_schema=json.dumps(schema), max_tokens=80, top_logprobs=20) for seed in (1, 2)),
    )
    assert (beside.token_ids, beside.top_logprobs) == (alone.token_ids, ())
    for sample in constrained:
        assert sample.finish_reason is FinishReason.END_OF_TEXT
        jsonschema.validate(json.loads(sample.text), schema)
        assert sample.top_logprobs[-1].token_ids == sample.token_ids[-1:]


async def test_json_has_no_white_space_in_which_a_model_could_go_on_for_ever(generate):
    """A random model fills whatever room it is given, and a schema's own options give it none."""
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 4}
    for given in (schema, schema | {"x-guidance": {"whitespace_flexible": True}}):
        sample = await generate(seed=1, json_schema=json.dumps(given), max_tokens=40)
        assert (sample.finish_reason, sample.text) == (FinishReason.END_OF_TEXT, json.dumps(json.loads(sample.text)))


async def test_any_object_fits_the_schema_of_json_mode(generate):
    samples = [await generate(seed=seed, json_schema='{"type": "object"}', max_tokens=3) for seed in range(12)]
    assert any(sample.text.startswith('{"') for sample in samples)
    assert all(sample.text.startswith("{") for sample in samples)


@pytest.mark.parametrize(
    "schema",
    [
        "{",
        '{"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}',
        '{"$ref": "#/nowhere"}',
        '{"$ref": "#"}',
    ],
)
async def test_a_schema_that_cannot_be_enforced_is_refused(generate, schema):
    with pytest.raises(InvalidInput, match="json_schema: it cannot be enforced"):
        await generate(json_schema=schema)


async def test_the_longest_chain_of_references_compiles_and_a_longer_one_is_refused(generate):
    def chain(links):
        steps = {str(n): {"$ref": f"#/d/{n + 1}", "minimum": 1} for n in range(links)} | {str(links): {"const": 7}}
        return json.dumps({"$ref": "#/d/0", "d": steps}, separators=(",", ":"))

    assert (await generate(json_schema=chain(MAX_SCHEMA_OBJECTS - 3))).text == "7"
    with pytest.raises(InvalidInput, match="over 1,000 JSON objects"):
        await generate(json_schema=chain(MAX_SCHEMA_OBJECTS - 2))


async def test_a_stop_string_ends_the_sample_and_its_last_token_is_kept(served, generate):
    whole, decode = (await generate(sampling=GREEDY)).token_ids, Tokenizer.load(served.folder).decode
    pieces = [decode([token]) for token in whole]
    last = next(n for n, piece in enumerate(pieces) if n > 1 and piece.isascii() and piece not in decode(whole[:n]))
    stopped = await generate(sampling=GREEDY, stop=(*(f"</never{n}>" for n in range(6)), pieces[last]))
    assert (stopped.token_ids, stopped.finish_reason) == (whole[: last + 1], FinishReason.STOP_STRING)
    assert len(stopped.logprobs) == last + 1


async def test_the_end_token_is_kept_as_an_id_and_left_out_of_the_text(served, generate):
    flat = Sampling(temperature=2, presence_penalty=2, frequency_penalty=2)
    samples = await asyncio.gather(*(generate(token_ids=(9,), sampling=flat, seed=n, max_tokens=200) for n in range(8)))
    ended = [sample for sample in samples if sample.finish_reason is FinishReason.END_OF_TEXT]
    assert {sample.token_ids[-1] for sample in ended} == {served.plain.config.eos_token_id}
    assert ended[0].text == Tokenizer.load(served.folder).decode(ended[0].token_ids[:-1])


async def test_penalties_fall_on_the_tokens_of_this_turn(served, generate):
    sample = await generate(
        sampling=Sampling(temperature=0, presence_penalty=-1.5, frequency_penalty=-2), max_tokens=60
    )
    logits = served.plain(torch.tensor([[*PROMPT, *sample.token_ids]])).logits[0, len(PROMPT) - 1 : -1].detach()
    plain = logits.argmax(1).tolist()
    for position in range(len(logits)):
        counts = torch.tensor(sample.token_ids[:position], dtype=torch.long).bincount(minlength=logits.shape[1])
        logits[position] += 1.5 * (counts > 0) + 2 * counts
    assert list(sample.token_ids) == logits.argmax(1).tolist() != plain


async def test_a_stream_spells_out_the_start_of_the_same_sample(served, models, generate):
    request = GenerateRequest(model=served.id, token_ids=PROMPT, max_tokens=60, sampling=GREEDY)
    *pieces, last = [piece async for piece in models.generate_stream(GenerateStreamRequest(generate=request))]
    streamed = tuple(token for piece in pieces for token in piece.token_ids)
    assert streamed == last.result.token_ids[: len(streamed) or None]
    assert last.result.token_ids == (await models.generate(request)).token_ids

    policy, texts = await ServedPolicy.load(models, "default", served.id), []
    turn = await policy.write_turn(TurnRequest([policy.segment(Author.PROMPT, "fox")], 60, GREEDY, (), 1, texts.append))
    assert turn.text.startswith("".join(texts))
    assert texts


async def test_what_does_not_fit_the_model_is_refused(generate):
    with pytest.raises(InvalidInput, match="do not fit the context of 256"):
        await generate(max_tokens=97)
    with pytest.raises(InvalidInput, match="vocabulary"):
        await generate(token_ids=(10**6,))
    with pytest.raises(NotFound):
        await generate(model="0" * 64)


async def test_a_policy_takes_new_weights_and_forgets_its_cache(served, models, generate):
    weights = {name: tensor * 1.2 for name, tensor in load_file(served.folder / "model.safetensors").items()}
    changed = transformers.AutoModelForCausalLM.from_pretrained(served.folder)
    changed.load_state_dict(weights, strict=False)
    policy = await models.open_policy(OpenPolicyRequest(checkpoint=served.id))

    async def update(tensors, version):
        async def pieces():
            yield UpdateWeightsRequest(policy=policy, weight_version=version, data=save(tensors))

        await models.update_weights(pieces())

    before = await generate(model=policy, seed=1)
    *during, _ = await asyncio.gather(*(generate(model=policy, seed=n) for n in range(4)), update(weights, 3))
    after = await generate(model=policy, seed=1)
    assert (before.weight_version, after.weight_version, (await generate()).weight_version) == (0, 3, 0)
    for sample in (before, *during, after):
        expected = logprobs_of(changed if sample.weight_version else served.plain, sample)
        assert sample.logprobs == pytest.approx(expected, abs=5e-3)

    with pytest.raises(Conflict, match="not above"):
        await update(weights, 3)
    with pytest.raises(InvalidInput, match="do not fit the model"):
        await update(dict(list(weights.items())[1:]), 4)

    async def naming(path):
        yield UpdateWeightsRequest(policy=policy, weight_version=4).model_copy(update={"scratch_file": path})

    with pytest.raises(InvalidInput, match="scratch_file"):
        await models.update_weights(naming(f"../artifacts/default/{served.id}/model.safetensors"))
    await models.close_policy(ClosePolicyRequest(policy=policy))
    with pytest.raises(NotFound):
        await generate(model=policy)


async def test_after_each_of_two_rl_steps_the_samples_come_from_the_new_weights(served, trained):
    settings = ["rl.steps=3", "rl.validateEvery=1", "rl.queriesPerStep=1", "rl.groups.refills=20"]
    settings += ["rl.lora={rank: 4, alpha: 16}"] if trained == "adapter" else []
    async with open_platform(Settings(home=served.home, addresses={"model": served.address}), "default") as platform:
        await check_samples_follow_the_weights(rl_on(platform, served.folder, f"metadata.name={trained}", *settings))
