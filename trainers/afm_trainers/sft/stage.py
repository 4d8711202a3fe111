"""Teaches the student its teacher's runs, with loss on the teacher's own tokens alone."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from statistics import fmean

from afm.dialects import dialect_named
from afm.errors import InvalidInput
from afm.habits import Habits
from afm.ports.store import Kind
from afm.tokenizer import Tokenizer
from afm.trajectory import Trajectory
from afm_trainers.jsonl_artifacts import get_collection
from afm_trainers.run import Run, StageOutput
from afm_trainers.training.examples import Example, ExampleWriter
from afm_trainers.training.learner import Loss
from afm_trainers.training_run import training

_RECENT_STEPS = 20


def token_mean_loss(batch: Sequence[Example]) -> Loss:
    """Divided by the whole batch's tokens, so that its split into micro-batches does not matter."""
    tokens = sum(example.trained_tokens for example in batch)
    return lambda _, logprobs: -logprobs.sum() / tokens


async def train_sft(run: Run) -> StageOutput:
    spec = run.spec.sft
    assert spec is not None
    base, dataset = run.artifact("base", "checkpoint"), run.artifact("distill", "dataset")
    async with training(run, "sft", spec, base, [dataset]) as state:
        examples, too_long = await _load_examples(run, state.learner.end_token)
        steps = math.ceil(spec.epochs * len(examples) / spec.batch_size)
        stream = _shuffled_epochs(examples, random.Random(run.seed_for("sft")))
        losses = []
        for step in range(1, steps + 1):
            batch = list(islice(stream, spec.batch_size))
            losses.append((await state.advance(steps, batch, token_mean_loss(batch)))["loss"])
            run.progress.update(step, steps, f"loss {fmean(losses[-_RECENT_STEPS:]):.4f}")
        checkpoint = await state.save()
    version = await run.register(checkpoint, "sft")
    return StageOutput(
        headline=f"{steps:,} steps on {len(examples):,} examples, loss {fmean(losses[-_RECENT_STEPS:]):.4f}: {version}",
        artifacts={"checkpoint": checkpoint},
        details={"version": version, "examples": len(examples), "too_long": too_long, "losses": losses},
    )


async def _load_examples(run: Run, end_token: int | None) -> tuple[list[Example], int]:
    """An example that does not fit the context is counted and dropped, never cut."""
    base = await run.artifacts.fetch(Kind.CHECKPOINT, run.artifact("base", "checkpoint"))
    habits = Habits.load(base)
    write = ExampleWriter(habits, Tokenizer.load(base), dialect_named(habits.dialect).tags, end_token)
    dataset = run.artifact("distill", "dataset")
    examples = list(map(write, await get_collection(run.artifacts, Kind.DATASET, dataset, "trajectories", Trajectory)))
    fitting = [example for example in examples if len(example.token_ids) <= habits.limits.context_length]
    if not fitting:
        shortest = min(len(example.token_ids) for example in examples)
        raise InvalidInput(f"spec.agent.limits.contextLength: no example fits; the shortest has {shortest} tokens")
    if too_long := len(examples) - len(fitting):
        run.progress.say(f"Left out {too_long:,} examples that are longer than spec.agent.limits.contextLength.")
    return fitting, too_long


def _shuffled_epochs(examples: Sequence[Example], chance: random.Random) -> Iterator[Example]:
    return chain.from_iterable(chance.sample(examples, len(examples)) for _ in count())
