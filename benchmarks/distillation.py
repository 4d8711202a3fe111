"""On-policy distillation against SFT on the teacher's own samples, for the same arithmetic.

Each method trains once at each learning rate, and the one with the lowest reverse KL on validation goes to the test.
KL is computed by plain transformers over the whole vocabulary, at each token of replies sampled at temperature 1.
"""

import argparse
import asyncio
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from afm.agent.prompt import prompt_for
from afm.client.served_policy import ServedPolicy
from afm.core.concurrency import gather_or_cancel
from afm.core.tasks import Task
from afm.core.trajectory import Author
from afm.evaluation.divergence import Divergence
from afm.evaluation.intervals import percentile_interval, resampled_totals, totals_by_cluster
from afm.ports.model import GenerateRequest
from afm.ports.store import Kind
from afm.recipe.loading import load_recipe
from afm.recipe.training import OptimiserSpec
from afm_trainers.core.run import Run, StageResult
from afm_trainers.data.stage import load_split
from afm_trainers.pipeline import runner
from afm_trainers.sft.loss import token_mean_loss
from afm_trainers.training.examples import Example
from afm_trainers.training.model_sizes import ModelSizes
from afm_trainers.training.packing import packed_token_count
from afm_trainers.training.trainer import open_trainer
from benchmarks.harness import own_platform

RECIPE = Path(__file__).parents[1] / "recipes/on-policy-distillation-cpu.yaml"
TEACHER_BATCHES_AT_ONCE = 4  # The teacher's sampling need not wait for training, so it gets larger, cheaper steps.


@dataclass
class StepClock:
    """The processor time from RL's first validation to the end of its last step."""

    began: float = 0.0
    seconds: float = 0.0

    def say(self, message: str) -> None:
        self.began = time.process_time() if "starts at" in message else self.began
        print(message, flush=True)

    def update(self, done: int, total: int | None, note: str = "") -> None:
        self.seconds = time.process_time() - self.began
        print(f"  {done}/{total} {note} ({self.seconds:.0f} s)", flush=True)

    def start(self, stage: str) -> None:
        """Nothing before RL's steps counts."""

    def finish(self, stage: str, result: StageResult, reused: bool) -> None:
        """Nor does anything after them."""


@dataclass
class Trained:
    checkpoint: str
    cost: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Models:
    run: Run
    student: ServedPolicy
    teacher: str

    async def parameters(self, checkpoint: str) -> int:
        config = json.loads((await self.run.artifacts.fetch(Kind.CHECKPOINT, checkpoint) / "config.json").read_bytes())
        sizes = ModelSizes.of(config)
        assert sizes is not None
        return sizes.parameters

    async def prompt(self, task: Task) -> tuple[int, ...]:
        return (await prompt_for(task.conversation, self.student, self.student.habits)).token_ids

    async def sample(self, checkpoint: str, tasks: Sequence[Task], purpose: str) -> list[Example]:
        async def reply(place: int, task: Task) -> Example:
            prompt, seed = await self.prompt(task), self.run.seed_for(purpose, place)
            most = self.student.habits.limits.output_tokens
            request = GenerateRequest(model=checkpoint, token_ids=prompt, max_tokens=most, seed=seed)
            sample = await self.run.services.model.generate(request)
            return Example.of([(Author.PROMPT, prompt), (Author.MODEL, sample.token_ids)])

        return await gather_or_cancel(reply(place, task) for place, task in enumerate(tasks))

    async def plain(self, checkpoint: str) -> Any:
        folder = await self.run.artifacts.fetch(Kind.CHECKPOINT, checkpoint)
        return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


async def train_on_policy(run: Run, clock: StepClock) -> tuple[Models, Trained]:
    """A forward pass takes two operations for each weight and token, and training six."""
    await runner.execute(run, await runner.plan(run, brings_corpus=False))
    details, base = run.results["rl"].details, run.artifact("base", "checkpoint")
    models = Models(run, await ServedPolicy.load(run.services.model, run.project, base), details["teacher"])
    read = sum(step["episode_tokens"] * step["rollouts"] for step in details["steps"])
    sampled = sum(step["sampled_tokens"] for step in details["steps"])
    assert run.spec.rl is not None
    # The student reads a group's prompt once. The teacher is charged for it in every rollout, as if it had no cache.
    students = sampled + (read - sampled) / run.spec.rl.groups.size
    operations = 8 * await models.parameters(base) * students + 2 * await models.parameters(models.teacher) * read
    cost = {"steps": len(details["steps"]), "tokens": sampled, "tflop": operations / 1e12, "cpu_seconds": clock.seconds}
    return models, Trained(run.artifact("rl", "checkpoint"), cost)


async def teachers_batches(models: Models, tflop: float) -> tuple[list[list[Example]], dict[str, float]]:
    """As many as can be sampled and trained on once for that much, in the shape of RL's batches."""
    run, spec = models.run, models.run.spec.rl
    assert spec is not None
    tasks = await load_split(run, "train")
    queries = cycle(random.Random(run.spec.seed).sample(tasks, len(tasks)))
    per_token = 2 * await models.parameters(models.teacher) + 6 * await models.parameters(models.student.name)
    await models.sample(models.teacher, tasks[:1], "loading")
    size, began, spent = spec.queries_per_step * spec.groups.size, time.process_time(), 0.0
    batches: list[list[Example]] = []
    while spent < tflop:
        at_once = min(TEACHER_BATCHES_AT_ONCE, int((tflop - spent) * len(batches) / spent) + 1) if batches else 1
        drawn = [task for task in islice(queries, at_once * spec.queries_per_step) for _ in range(spec.groups.size)]
        examples = await models.sample(models.teacher, drawn, f"sft {len(batches)}")
        for first in range(0, len(examples), size):
            batches.append(examples[first : first + size])
            spent += per_token * packed_token_count(batches[-1]) / 1e12
    tokens = sum(example.trained_tokens for batch in batches for example in batch)
    cost = {"steps": len(batches), "tokens": tokens, "tflop": spent, "cpu_seconds": time.process_time() - began}
    return batches, cost


async def train_on_samples(
    models: Models, batches: Sequence[Sequence[Example]], sampling: dict[str, float], learning_rate: float
) -> Trained:
    """The SFT stage's trainer and loss, on the sampled ids. So a reply that was cut off does not teach ending there."""
    run = models.run
    assert run.spec.rl is not None
    shared = {name: getattr(run.spec.rl, name) for name in OptimiserSpec.model_fields}
    spec = OptimiserSpec.model_validate(shared | {"learning_rate": learning_rate})
    async with open_trainer(run, "sft", spec, models.student.name) as trainer:
        began = time.process_time()
        for step, batch in zip(count(), batches):
            await trainer.update(batch, token_mean_loss(batch), step, len(batches))
        checkpoint = await trainer.save()
        return Trained(checkpoint, sampling | {"cpu_seconds": sampling["cpu_seconds"] + time.process_time() - began})


@torch.inference_mode()
def logprobs_in(model: Any, example: Example) -> torch.Tensor:
    """Of the whole vocabulary, at each token of the reply."""
    ids = torch.tensor([example.token_ids[:-1]])
    logprobs: torch.Tensor = model(ids, logits_to_keep=example.trained_tokens).logits[0].float().log_softmax(1)
    return logprobs


def kl_at_each_token(of: torch.Tensor, other: torch.Tensor) -> list[float]:
    return (of.exp() * (of - other)).sum(1).tolist()


async def measure(
    models: Models, checkpoints: dict[str, str], split: Literal["validation", "test"], most: int
) -> tuple[list[str], dict[str, dict[str, list[list[float]]]]]:
    """Reverse KL is on each student's own replies, and forward KL on the teacher's."""
    tasks, teacher = await load_split(models.run, split, most), await models.plain(models.teacher)
    teachers = [(one, logprobs_in(teacher, one)) for one in await models.sample(models.teacher, tasks, split)]
    found = {}
    for name, checkpoint in checkpoints.items():
        own, student = await models.sample(checkpoint, tasks, split), await models.plain(checkpoint)
        found[name] = {
            "reverse": [kl_at_each_token(logprobs_in(student, one), logprobs_in(teacher, one)) for one in own],
            "forward": [kl_at_each_token(known, logprobs_in(student, one)) for one, known in teachers],
        }
        for direction, values in found[name].items():
            kl = Divergence.of([task.cluster for task in tasks], values)
            each = f"{kl.tokens / kl.tasks:.1f} tokens and {sum(map(sum, values)) / kl.tasks:.2f} nats a reply"
            print(f"{split}, {name}: {direction} KL {kl}; {each}; {kl.tasks} tasks", flush=True)
    return [task.cluster for task in tasks], found


def difference(clusters: Sequence[str], after: Sequence[Sequence[float]], before: Sequence[Sequence[float]]) -> str:
    """Paired by task."""
    rows = [(sum(one), len(one), sum(other), len(other)) for one, other in zip(after, before, strict=True)]
    totals = totals_by_cluster(clusters, rows)
    whole, drawn = totals.sum(axis=0), resampled_totals(totals).T
    low, high = percentile_interval(drawn[0] / drawn[1] - drawn[2] / drawn[3], len(totals))
    return f"{whole[0] / whole[1] - whole[2] / whole[3]:+.3f} [{low:+.3f}, {high:+.3f}]"


async def main(options: argparse.Namespace) -> None:
    tries: dict[str, dict[str, Trained]] = {"on-policy": {}, "sft": {}}
    async with own_platform(engine_cache_mib=256) as platform:
        for rate in options.learning_rates:
            # RL's own validation is cut to nothing, since it would count as its cost and choose among its steps.
            unvalidated = ["rl.validationTasks=1", "rl.validateEvery=1000000", f"rl.learningRate={rate}"]
            recipe, clock = load_recipe(RECIPE, [f"tasks.file={options.file}", *options.set, *unvalidated]), StepClock()
            run = Run(recipe, platform.services, platform.artifacts, clock, platform.settings, platform.address)
            models, trained = await train_on_policy(run, clock)
            tries["on-policy"][f"on-policy at {rate}"] = trained
            print(f"on-policy at {rate}: {trained}", flush=True)
        batches, sampling = await teachers_batches(
            models, max(one.cost["tflop"] for one in tries["on-policy"].values())
        )
        for rate in options.learning_rates:
            trained = tries["sft"][f"sft at {rate}"] = await train_on_samples(models, batches, sampling, float(rate))
            print(f"sft at {rate}: {trained}", flush=True)

        every = {name: one.checkpoint for own in tries.values() for name, one in own.items()}
        _, found = await measure(models, every, "validation", options.validation_tasks)
        reverse = {name: sum(map(sum, one["reverse"])) / sum(map(len, one["reverse"])) for name, one in found.items()}
        on_policy, sft = (min(own, key=reverse.__getitem__) for own in tries.values())
        chosen = {"before": models.student.name, on_policy: every[on_policy], sft: every[sft]}
        clusters, found = await measure(models, chosen, "test", options.test_tasks)
    for direction in ("reverse", "forward"):
        for after, before in ((on_policy, "before"), (sft, "before"), (on_policy, sft)):
            change = difference(clusters, found[after][direction], found[before][direction])
            print(f"{direction} KL, {after} less {before}: {change}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="A task file of a few hundred short questions.")
    parser.add_argument("--learning-rates", nargs="+", default=["2e-5", "6e-5"], help="Each method tries them all.")
    parser.add_argument("--validation-tasks", type=int, default=40, help="The most that choose the learning rate.")
    parser.add_argument("--test-tasks", type=int, default=100, help="The most that the result is measured on.")
    parser.add_argument("--set", action="append", default=[], help="Changes a field of the recipe, as in `afm run`.")
    asyncio.run(main(parser.parse_args()))
