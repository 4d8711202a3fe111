import random
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from afm.core.errors import InvalidInput
from afm.core.trajectory import Author
from afm_trainers.training import attention
from afm_trainers.training import lm_head as head
from afm_trainers.training.examples import Example
from afm_trainers.training.logprobs import LogProbModel
from afm_trainers.training.packing import micro_batches, packed_token_count
from tests.support.command import ROOT
from tests.support.models import ARCHITECTURES, plain_model, write_checkpoint

TEMPERATURE = 0.7


def tokens(chance, fewest, most):
    return chance.choices(range(1, 250), k=chance.randint(fewest, most))


def groups():
    """Shared instructions, prompts, forced prefixes and answers; twins; one that another continues; one apart."""
    chance = random.Random(0)
    instructions, forced, examples = tokens(chance, 9, 9), [[], [5, 6, 7]], []
    for _ in range(3):
        prompt, opening = instructions + tokens(chance, 3, 40), tokens(chance, 2, 2)
        for member in range(4):
            parts = [(Author.PROMPT, prompt), (Author.FORCED, forced[member % 2]), (Author.MODEL, opening)]
            turns = [(author, tokens(chance, 1, 9)) for author in (Author.MODEL, Author.TOOL, Author.MODEL)]
            examples.append(Example.of(parts + turns))
    twin, apart = examples[0], Example.of([(Author.PROMPT, [251]), (Author.MODEL, tokens(chance, 70, 70))])
    examples += [twin, Example.of(parts), Example(twin.token_ids, (False, *[True] * (len(twin.trained) - 1))), apart]
    return chance.sample(examples, len(examples))


def plain_scores(model, example):
    ids, trained = torch.tensor(example.token_ids), torch.tensor(example.trained[1:])
    policy = torch.distributions.Categorical(logits=model(ids[None]).logits[0, :-1][trained] / TEMPERATURE)
    return policy.log_prob(ids[1:][trained]), policy.entropy()


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def assert_equals_plain(scorer, plain, max_tokens=4096, tolerance=1e-4):
    """Each token has a weight of its own in the loss, so that no two can be mixed up."""
    examples = groups()
    weights = [torch.randn(example.trained_tokens) / 100 for example in examples]
    logprobs, entropies = zip(*(plain_scores(plain, example) for example in examples), strict=True)
    (torch.cat(logprobs) @ torch.cat(weights)).backward()
    for batch in micro_batches(examples, max_tokens):
        random.Random(0).shuffle(batch)
        scores = scorer([examples[index] for index in batch], TEMPERATURE)
        expected = [torch.cat([values[index] for index in batch]) for values in (logprobs, entropies, weights)]
        torch.testing.assert_close(list(scores), expected[:2], atol=5 * tolerance, rtol=0)
        assert not scores.entropies_N.requires_grad
        (scores.logprobs_N @ expected[2]).backward()
    assert (gradient(scorer) - gradient(plain)).norm() < tolerance * gradient(plain).norm()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setitem(attention.TILE_QUERIES, "cpu", 12)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5000)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("max_tokens", [1, 90, 4096])
def test_shared_prefixes_in_any_split_give_the_gradient_of_separate_examples(tmp_path, architecture, max_tokens):
    checkpoint = write_checkpoint(tmp_path, architecture)
    assert_equals_plain(LogProbModel(plain_model(checkpoint)), plain_model(checkpoint), max_tokens)


@pytest.mark.parametrize("architecture", ["qwen2", "mistral-window"])
@pytest.mark.parametrize("causal_kernels", [set(), {"cpu"}], ids=["as on a CPU", "as on a GPU"])
def test_tiles_and_chunks_change_nothing(tmp_path, monkeypatch, small_pieces, architecture, causal_kernels):
    monkeypatch.setattr(attention, "CAUSAL_KERNELS", causal_kernels)
    checkpoint = write_checkpoint(tmp_path, architecture)
    assert_equals_plain(LogProbModel(plain_model(checkpoint)), plain_model(checkpoint))


def test_a_head_with_a_bias_and_norms_with_weights(checkpoint, small_pieces):
    def model():
        torch.manual_seed(0)
        changed = plain_model(checkpoint)
        changed.lm_head.bias = torch.nn.Parameter(torch.empty(changed.config.vocab_size))
        for vector in (weight for weight in changed.parameters() if weight.ndim == 1):
            torch.nn.init.uniform_(vector, 0.5, 1.5)
        return changed

    assert_equals_plain(LogProbModel(model()), model())


def test_lora_and_checkpointed_layers_change_nothing(checkpoint):
    def adapted():
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return peft.inject_adapter_in_model(lora, plain_model(checkpoint))

    scorer = LogProbModel(adapted())
    layers = scorer.model.model.layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    assert_equals_plain(scorer, adapted(), max_tokens=90)


def test_bfloat16_stays_near_float32(checkpoint, small_pieces):
    scorer = LogProbModel(plain_model(checkpoint))
    scorer.forward = torch.autocast("cpu", torch.bfloat16)(scorer.forward)
    assert_equals_plain(scorer, plain_model(checkpoint), tolerance=0.05)


def test_a_prompt_is_computed_once_and_the_last_mlp_only_where_there_is_loss(checkpoint):
    group = [Example.of([(Author.PROMPT, range(1, 101)), (Author.MODEL, [first] * 8)]) for first in range(1, 13)]
    scorer, rows = LogProbModel(plain_model(checkpoint)), []
    for layer in scorer.model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    scorer(group)
    assert rows == [100 + 12 * 7, 1 + 12 * 7]
    assert packed_token_count(group) == rows[0]


def test_an_example_with_nothing_trained_gives_a_gradient_of_zero(checkpoint):
    scorer = LogProbModel(plain_model(checkpoint))
    scorer([Example((1, 2), (False, False))]).logprobs_N.sum().backward()
    assert not gradient(scorer).any()


@pytest.mark.parametrize("max_tokens", [1, 50, 90, 200, 4096])
def test_micro_batches_hold_every_example_once_within_the_budget(max_tokens):
    examples = groups()
    batches = micro_batches(examples, max_tokens)
    assert sorted(index for batch in batches for index in batch) == list(range(len(examples)))
    assert all(
        packed_token_count([examples[index] for index in batch]) <= max_tokens for batch in batches if len(batch) > 1
    )


def test_micro_batches_are_cut_between_groups():
    examples = [Example.of([(Author.PROMPT, [index % 3] * 100), (Author.MODEL, [index] * 11)]) for index in range(12)]
    assert micro_batches(examples, 260) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_only_the_models_own_tokens_are_trained():
    authors = (Author.PROMPT, Author.FORCED, Author.MODEL, Author.TOOL, Author.MODEL, Author.TOOL)
    example = Example.of((author, [token]) for token, author in enumerate(authors))
    assert example == Example((0, 1, 2, 3, 4), (False, False, True, False, True))


def test_a_model_that_changes_its_logits_in_an_unknown_way_is_refused():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    with pytest.raises(InvalidInput, match="logit_scale"):
        LogProbModel(transformers.CohereForCausalLM(transformers.CohereConfig(**sizes)))


def test_the_training_core_the_engine_and_their_benchmarks_import_on_a_bare_machine():
    absent = ["grpc", "google.protobuf", "ray", "vllm", "trl", "peft", "sqlalchemy", "tantivy"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import benchmarks.rl, benchmarks.sft"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
