"""Whole GRPO steps, sampling included: ours against TRL's `GRPOTrainer`.

A step samples 12 rollouts of a new prompt, none of which stops early, and trains on all. Ours goes through the agent
loop, the embedded engine and the learner, and ends when the engine has the new weights.
"""

import asyncio
import json
import random
import tempfile
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import transformers

from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.toolbox import Toolbox
from afm.client.served_policy import ServedPolicy
from afm.core.concurrency import gather_or_cancel
from afm.core.habits import Framing, Limits
from afm.core.trajectory import Sampling, Verdict
from afm.ports.model import Model
from afm.ports.services import Services
from afm.recipe.agent import AgentSpec
from afm.recipe.rl import RlSpec
from afm.text.tokenizer import Tokenizer
from afm_services.model.engine.engine import Engine, EngineOptions
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.loss_rows import rows_of
from afm_trainers.rl.objective import PolicyObjective
from afm_trainers.training.learner import Learner
from afm_trainers.training.packing import packed_token_count
from afm_trainers.training.rank_worker import in_compute_thread
from benchmarks.comparison import (
    LEARNING_RATE,
    AlternatingClock,
    Setup,
    parse_setup,
    peer_predictions,
    run_alternating,
    train_peer,
)
from benchmarks.harness import print_comparison

ROLLOUTS = 12


@dataclass(frozen=True)
class Shape:
    prompt_tokens: int
    answer_tokens: int
    peer_batch: int
    """Rollouts in each of TRL's passes, at its fastest on a CPU."""

    @property
    def sampled(self) -> int:
        return ROLLOUTS * self.answer_tokens


SHAPES = {"long_prompt": Shape(256, 32, peer_batch=3), "long_answers": Shape(32, 128, peer_batch=6)}


def prompts(setup: Setup, shape: Shape) -> list[str]:
    """Random words of one token each, so that no step finds its prompt in a cache."""
    tokenizer = Tokenizer.load(setup.checkpoint)
    pieces = [tokenizer.decode([token]) for token in range(1000, 10_000)]
    words = [piece for piece in pieces if piece[0] == " " and piece.isascii() and piece[1:].isalpha()]
    words = [word for word in words if len(tokenizer.encode(word)) == 1]
    texts = ["".join(random.Random(step).choices(words, k=shape.prompt_tokens)) for step in range(setup.steps)]
    assert all(len(tokenizer.encode(text)) == shape.prompt_tokens for text in texts)
    return texts


def rewards(shape: Shape, completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    scores = [zlib.crc32(repr(list(ids)).encode()) / 2**32 for ids in completion_ids]
    assert [len(ids) for ids in completion_ids] == [shape.answer_tokens] * ROLLOUTS
    assert len(set(scores)) == ROLLOUTS
    return scores


def ours(shape: Shape, setup: Setup, clock: AlternatingClock) -> None:
    asyncio.run(_our_steps(shape, setup, clock))


async def _our_steps(shape: Shape, setup: Setup, clock: AlternatingClock) -> None:
    spec = RlSpec.model_validate({"algorithm": "grpo", "learningRate": LEARNING_RATE, "steps": setup.steps})
    limits = Limits(output_tokens=shape.answer_tokens, context_length=1024)
    habits = AgentSpec(instructions="", limits=limits).habits().model_copy(update={"framing": Framing(after="")})
    learner = await in_compute_thread(lambda: Learner(setup.checkpoint, spec, setup.device))
    engine = await in_compute_thread(
        lambda: Engine(setup.checkpoint, EngineOptions(limits.context_length, device=setup.device))
    )
    policy = ServedPolicy(cast(Model, engine), "default", "policy", habits, Tokenizer.load(setup.checkpoint))
    roll_out = partial(run_episode, policy=policy, tools=Toolbox(cast(Services, None), habits.tools))

    for step, prompt in enumerate(prompts(setup, shape)):
        clock.begin()
        began, computed = time.perf_counter(), engine.computed_tokens
        seeds = range(step * ROLLOUTS, (step + 1) * ROLLOUTS)
        options = [EpisodeOptions(sampling=Sampling(temperature=1, top_p=1), seed=seed) for seed in seeds]
        trajectories = await gather_or_cancel(roll_out(prompt, options=own) for own in options)
        scores = rewards(shape, [rollout.segments[1].token_ids for rollout in trajectories])
        scored = [
            rollout.model_copy(update={"score": score, "verdict": Verdict.WRONG})
            for rollout, score in zip(trajectories, scores, strict=True)
        ]
        sampled = time.perf_counter()

        rows = rows_of([RolloutGroup.of(scored, spec, shape.answer_tokens)], spec.objective)
        examples = [row.example for row in rows]
        sums = await in_compute_thread(partial(learner.backward, examples, PolicyObjective(rows, spec.objective)))
        await in_compute_thread(partial(learner.step, step, setup.steps))
        trained = time.perf_counter()

        with tempfile.TemporaryDirectory() as folder:
            await in_compute_thread(partial(learner.save_weights, Path(folder, "weights")))
            await engine.update_weights(Path(folder, "weights"), step + 1)
        assert [len(example.token_ids) for example in examples] == [
            shape.prompt_tokens + shape.answer_tokens
        ] * ROLLOUTS
        clock.end(
            sampling_seconds=sampled - began,
            training_seconds=trained - sampled,
            publishing_seconds=time.perf_counter() - trained,
            sampler_gap=sums["sampler_gap"] / sums["tokens"],
            operations=setup.operations(
                engine.computed_tokens - computed + 3 * packed_token_count(examples), 4 * shape.sampled
            ),
        )


def peer(shape: Shape, setup: Setup, clock: AlternatingClock) -> None:
    import datasets
    import trl

    def trainer(model: Any, settings: dict[str, Any]) -> Any:
        passes = ROLLOUTS // settings["per_device_train_batch_size"]
        return trl.GRPOTrainer(
            model,
            partial(rewards, shape),
            trl.GRPOConfig(**settings, gradient_accumulation_steps=passes),
            datasets.Dataset.from_dict({"prompt": prompts(setup, shape)}),
            processing_class=transformers.AutoTokenizer.from_pretrained(setup.checkpoint),
        )

    def metrics(sampling: int, training: int) -> dict[str, float]:
        predictions = shape.sampled + 3 * peer_predictions(setup, training, shape.sampled)
        return {"operations": setup.operations(sampling + 3 * training, predictions)}

    train_peer(
        setup,
        clock,
        trainer,
        metrics,
        per_device_train_batch_size=shape.peer_batch if setup.device == "cpu" else ROLLOUTS,
        num_generations=ROLLOUTS,
        max_completion_length=shape.answer_tokens,
        shuffle_dataset=False,
        beta=0.0,
    )


def _never_end(checkpoint: Path) -> None:
    """TRL needs an end token, so both sides get a new one, which is outside what the model can sample."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(checkpoint)
    size = transformers.AutoConfig.from_pretrained(checkpoint).vocab_size
    tokenizer.add_tokens([f"<|unused {token}|>" for token in range(len(tokenizer), size)])
    tokenizer.add_special_tokens({"eos_token": "<|never|>"})
    tokenizer.save_pretrained(checkpoint)
    for path in (checkpoint / "config.json", checkpoint / "generation_config.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"eos_token_id": tokenizer.eos_token_id}))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        setup, given = parse_setup(
            __doc__, Path(folder), 3, lambda parser: parser.add_argument("--shape", choices=SHAPES)
        )
        _never_end(setup.checkpoint)
        results = {}
        for name in [given.shape] if given.shape else SHAPES:
            print(f"{name}: {SHAPES[name]}, in {setup.precision}", flush=True)
            results[name] = run_alternating(setup, ours=partial(ours, SHAPES[name]), peer=partial(peer, SHAPES[name]))
    if not given.only:
        first = next(iter(results.values()))
        print_comparison(60 / first["ours"]["seconds"], 60 / first["peer"]["seconds"], unit="steps a minute", **results)


if __name__ == "__main__":
    main()
