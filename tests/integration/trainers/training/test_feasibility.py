"""What is refused, or said, of a model before the first stage; and models in the forms that they are published in."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from afm.core.errors import InvalidInput
from afm.core.yarn import yarn_overrides
from afm.ports.model import GenerateRequest
from afm.recipe.training import OptimiserSpec
from afm_services.model.engine.engine import Engine, EngineOptions
from afm_trainers.pipeline import runner
from afm_trainers.pipeline.dry_run import describe_run
from afm_trainers.sft.loss import token_mean_loss
from afm_trainers.training.feasibility import check_architecture
from afm_trainers.training.learner import Learner
from afm_trainers.training.pretrained import write_pretrained_model
from tests.support.architectures import WITH_IMAGES, write_architecture, write_with_images
from tests.support.models import plain_logprobs, plain_model, write_checkpoint
from tests.support.runs import run_on
from tests.support.training import examples


def run_from(platform, folder, *settings):
    return run_on(platform, f"model={{pretrained: {folder}}}", *settings)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.JambaConfig(), "do not run jamba models: they have layers of the kind .* Choose a model"),
        (transformers.CohereConfig(), "change their logits by logit_scale"),
        (transformers.T5Config(), "no causal language model of the type t5"),
        (transformers.LlamaConfig(quantization_config={"quant_method": "awq"}), "by awq .* Name the original model"),
    ],
    ids=["recurrent", "logits", "not causal", "quantized"],
)
async def test_a_dry_run_and_a_run_refuse_a_model_that_cannot_be_trained(platform, tmp_path, config, message):
    config.save_pretrained(write_checkpoint(tmp_path / "model"))
    with pytest.raises(InvalidInput, match=f"spec.model.pretrained: .*{message}"):
        await describe_run(run_from(platform, tmp_path / "model"), ())
    with pytest.raises(InvalidInput, match=message):
        await runner.plan(run_from(platform, tmp_path / "model"), True)


async def test_a_model_that_is_only_evaluated_must_suit_the_back_end_that_samples_it(platform, tmp_path):
    transformers.JambaConfig().save_pretrained(write_checkpoint(tmp_path / "model"))
    run = run_from(platform, tmp_path / "model", *(f"{stage}=null" for stage in ("sft", "rl", "promote")))
    with pytest.raises(InvalidInput, match="The embedded engine does not run jamba models"):
        await check_architecture(run)
    run.settings = run.settings.model_copy(update={"vllm_urls": ("http://127.0.0.1:8000",)})
    await check_architecture(run)


async def test_a_run_that_cannot_fit_is_refused_unless_its_training_is_left_to_another_command(platform, tmp_path):
    transformers.MixtralConfig().save_pretrained(write_checkpoint(tmp_path / "model"))

    def run_within(gib):
        run = run_from(platform, tmp_path / "model")
        run.settings = run.settings.model_copy(update={"trainer_memory_gib": gib})
        return run

    with pytest.raises(InvalidInput, match=r"spec\.sft: .* there are 80\. You could raise spec\.sft\.workers to"):
        await describe_run(run_within(80), ())
    with pytest.raises(InvalidInput, match=r"spec\.sft: "):
        await runner.plan(run_within(80), True)
    assert await runner.plan(run_within(80), True, ("tasks", "distill", "base"))
    assert "Would run: tasks" in "".join(await describe_run(run_within(2000), ()))


@pytest.mark.parametrize(
    ("architecture", "notes"), [("granite-4", []), ("qwen3.5-moe", ["own forward pass", "leaves its routed experts"])]
)
async def test_the_user_is_told_of_a_slower_path_and_of_what_lora_leaves(platform, tmp_path, architecture, notes):
    run = run_from(platform, write_architecture(tmp_path / "model", architecture), "sft.lora={rank: 2}")
    await describe_run(run, ())
    said = [message for message in run.progress.messages if message.startswith("This model")]
    assert all(note in message for note, message in zip(notes, said, strict=True))


async def assert_trains_and_samples(start, trained):
    learner, batch = Learner(start, OptimiserSpec(learning_rate=1e-2), "cpu"), examples(3)
    learner.backward(batch, token_mean_loss(batch))
    learner.step(0, 1)
    trained.mkdir()
    learner.save_checkpoint(trained)
    model, (first, *_) = plain_model(trained), batch
    expected = plain_logprobs(model, first.token_ids)[torch.tensor(first.trained[1:])]
    assert learner.logprobs(batch)[0] == pytest.approx(expected.tolist(), abs=2e-4)

    engine = Engine(start, EngineOptions(context_length=64, device="cpu"))
    await engine.update_weights(trained / "model.safetensors", 1)
    sample = await engine.generate(GenerateRequest(token_ids=first.token_ids, max_tokens=4, seed=0))
    expected = plain_logprobs(model, first.token_ids + sample.token_ids)[-len(sample.token_ids) :]
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("architecture", WITH_IMAGES)
async def test_a_model_that_also_reads_images_trains_and_samples_on_text(tmp_path, architecture):
    published = write_with_images(tmp_path / "published", architecture)
    write_pretrained_model(tmp_path / "base", str(published), torch.float32)
    await assert_trains_and_samples(tmp_path / "base", tmp_path / "trained")
    with pytest.raises(InvalidInput, match="YaRN"):
        yarn_overrides(published, 10**6)


async def test_gpt_oss_in_mxfp4_becomes_a_plain_checkpoint(tmp_path):
    published = write_architecture(tmp_path / "published", "gpt-oss")
    weights, config = load_file(published / "model.safetensors"), json.loads((published / "config.json").read_text())
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights, published / "model.safetensors", metadata={"format": "pt"})
    (published / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))

    write_pretrained_model(tmp_path / "base", str(published), torch.float32)
    assert load_file(tmp_path / "base" / "model.safetensors")["model.layers.0.mlp.experts.down_proj"].max() == 6 / 32
    await assert_trains_and_samples(tmp_path / "base", tmp_path / "trained")
