"""On-policy distillation against SFT on the teacher's own samples, for the same arithmetic.

Each method trains once at each learning rate, and the one with the lowest reverse KL on validation goes to the test.
KL is measured at each token of replies sampled at temperature 1.

With --home, each training and each round of replies is kept, and is not done again while its settings are the same.
"""

import argparse
import asyncio
import gc
import json
import math
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from afm.agent.prompt import prompt_for
from afm.client.served_policy import ServedPolicy
from afm.core.concurrency import gather_or_cancel
from afm.core.records import digest_of
from afm.core.tasks import Task
from afm.core.trajectory import Author
from afm.ports.model import GenerateRequest
from afm.ports.store import Kind, RegisterVersionRequest
from afm.recipe.loading import load_recipe
from afm.recipe.rl import RlSpec
from afm.recipe.training import OptimiserSpec
from afm.runtime.files.scratch import publish_text
from afm_cli.host.platform import Platform
from afm_trainers.core.run import Run, StageResult, TrainingFailed
from afm_trainers.data.stage import load_split
from afm_trainers.pipeline import runner
from afm_trainers.rl.teacher_checkpoint import open_teacher
from afm_trainers.sft.loss import token_mean_loss
from afm_trainers.training.examples import Example
from afm_trainers.training.model_sizes import ModelSizes
from afm_trainers.training.packing import packed_token_count
from afm_trainers.training.rank_worker import in_compute_thread
from afm_trainers.training.trainer import open_trainer
from benchmarks.harness import own_platform
from benchmarks.kl_scoring import Scores, Totals, estimate, per_token, plain_totals, pooled_totals, score_replies

RECIPE = Path(__file__).parents[1] / "recipes/on-policy-distillation-cpu.yaml"
TEACHER_BATCHES_AT_ONCE = 4  # The teacher's sampling need not wait for training, so it gets larger, cheaper steps.
# RL's own validation would count as its cost and choose among its steps. Nor does SFT pay for saving a state.
BARE_RL = ("rl.validationTasks=1", "rl.validateEvery=1000000", "rl.saveEvery=1000000")

Split = Literal["train", "validation", "test"]
Trained = dict[str, Any]
"""The `checkpoint`, and what it cost: `steps`, `tokens`, `tflop` and `cpu_seconds`."""


@dataclass
class StepClock:
    """The processor time from RL's first validation to the end of its last step. It is unknown if RL resumed."""

    began: float = math.nan
    seconds: float = math.nan

    def say(self, message: str) -> None:
        """What RL says of its one validation task is only noise."""
        if "starts at" in message:
            self.began = time.process_time()
        elif "no nearer" not in message:
            print(message, flush=True)

    def update(self, done: int, total: int | None, note: str = "") -> None:
        self.seconds = time.process_time() - self.began
        print(f"  {done}/{total} {note} ({self.seconds:.0f} s)", flush=True)

    def start(self, stage: str) -> None:
        """Nothing before RL's steps counts."""

    def finish(self, stage: str, result: StageResult, reused: bool) -> None:
        """Nor does anything after them."""


@dataclass(frozen=True)
class Comparison:
    run: Run
    """Its tasks and base stages are finished."""
    student: ServedPolicy
    teacher: str
    teacher_version: str

    @property
    def spec(self) -> RlSpec:
        assert self.run.spec.rl is not None
        return self.run.spec.rl

    async def once(self, work: Callable[[], Awaitable[Any]], *terms: object) -> Any:
        """Keeps the work's result, as JSON, under the tasks, the models, the seed and these terms."""
        shared = (self.run.artifact("tasks", "tasks"), self.student.name, self.teacher, self.run.spec.seed)
        file = self.run.settings.home / f"distillation-{digest_of(*shared, *terms)}.json"
        if not file.exists():
            publish_text(json.dumps(await work()), file)
            gc.collect()
        return json.loads(file.read_bytes())

    async def parameters(self, checkpoint: str) -> int:
        config = json.loads((await self.run.artifacts.fetch(Kind.CHECKPOINT, checkpoint) / "config.json").read_bytes())
        sizes = ModelSizes.of(config)
        assert sizes is not None
        return sizes.parameters

    async def prompt(self, task: Task) -> tuple[int, ...]:
        return (await prompt_for(task.conversation, self.student, self.student.habits)).token_ids

    async def tasks(self, split: Split, most: int | None = None) -> list[Task]:
        """Those that leave room for a whole reply."""
        limits = self.student.habits.limits
        room = limits.context_length - limits.output_tokens
        found = [task for task in await load_split(self.run, split, most) if len(await self.prompt(task)) <= room]
        if not found:
            raise SystemExit(f"No {split} task leaves room for a whole reply. Raise agent.limits.contextLength.")
        return found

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
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def run_of(platform: Platform, options: argparse.Namespace, *settings: str) -> Run:
    recipe = load_recipe(RECIPE, [f"tasks.file={options.file}", *options.set, *BARE_RL, *settings])
    return Run(recipe, platform.services, platform.artifacts, StepClock(), platform.settings, platform.address)


async def prepare(run: Run) -> Comparison:
    """Registers the teacher, so that it is stored once and not for each learning rate."""
    await runner.execute(run, runner.select_stages(run, await runner.plan(run, brings_corpus=False), ["base"]))
    base = run.artifact("base", "checkpoint")
    teacher = await open_teacher(run, base)
    assert teacher is not None
    request = RegisterVersionRequest(project=run.project, model="teacher", checkpoint=teacher.checkpoint)
    version = await run.services.store.register_version(request)
    student = await ServedPolicy.load(run.services.model, run.project, base)
    return Comparison(run, student, teacher.checkpoint, version.reference)


async def train_on_policy(comparison: Comparison, run: Run) -> Trained:
    """A forward pass takes two operations for each weight and token, and training six."""
    await runner.execute(run, runner.select_stages(run, await runner.plan(run, brings_corpus=False), ["rl"]))
    steps, clock = run.results["rl"].details["steps"], run.progress
    assert isinstance(clock, StepClock)
    read = sum(step.get("episode_tokens", 0) * step["rollouts"] for step in steps)
    sampled = sum(step["sampled_tokens"] for step in steps)
    # The student reads a group's prompt once. The teacher is charged for it in every rollout, as if it had no cache.
    students = sampled + (read - sampled) / comparison.spec.groups.size
    operations = 8 * await comparison.parameters(comparison.student.name) * students
    operations += 2 * await comparison.parameters(comparison.teacher) * read
    cost = {"steps": len(steps), "tokens": sampled, "tflop": operations / 1e12, "cpu_seconds": clock.seconds}
    return {"checkpoint": run.artifact("rl", "checkpoint"), **cost}


async def teachers_batches(comparison: Comparison, tflop: float) -> dict[str, Any]:
    """As many as can be sampled and trained on once for that much, in the shape of RL's batches, and their cost."""
    spec, teacher, tasks = comparison.spec, comparison.teacher, await comparison.tasks("train")
    queries = cycle(random.Random(comparison.run.spec.seed).sample(tasks, len(tasks)))
    per_token = 2 * await comparison.parameters(teacher) + 6 * await comparison.parameters(comparison.student.name)
    await comparison.sample(teacher, tasks[:1], "loading")
    size, began, spent = spec.queries_per_step * spec.groups.size, time.process_time(), 0.0
    batches: list[list[Example]] = []
    while spent < tflop:
        at_once = min(TEACHER_BATCHES_AT_ONCE, int((tflop - spent) * len(batches) / spent) + 1) if batches else 1
        drawn = [task for task in islice(queries, at_once * spec.queries_per_step) for _ in range(spec.groups.size)]
        examples = await comparison.sample(teacher, drawn, f"sft {len(batches)}")
        for first in range(0, len(examples), size):
            batches.append(examples[first : first + size])
            spent += per_token * packed_token_count(batches[-1]) / 1e12
        print(f"  the teacher has written {len(batches)} batches, for {spent / tflop:.0%} of the budget", flush=True)
    tokens = sum(example.trained_tokens for batch in batches for example in batch)
    cost = {"steps": len(batches), "tokens": tokens, "tflop": spent, "cpu_seconds": time.process_time() - began}
    return {"batches": [[(one.token_ids, one.trained) for one in batch] for batch in batches], "cost": cost}


async def train_on_samples(comparison: Comparison, sampled: Mapping[str, Any], learning_rate: float) -> Trained:
    """The SFT stage's trainer and loss, on the sampled ids. So a reply that was cut off does not teach ending there."""
    shared = {name: getattr(comparison.spec, name) for name in OptimiserSpec.model_fields}
    spec, cost = OptimiserSpec.model_validate(shared | {"learning_rate": learning_rate}), sampled["cost"]
    async with open_trainer(comparison.run, "sft", spec, comparison.student.name) as trainer:
        began = time.process_time()
        for step, stored in enumerate(sampled["batches"]):
            batch = [Example(tuple(token_ids), tuple(trained)) for token_ids, trained in stored]
            sums = await trainer.update(batch, token_mean_loss(batch), step, cost["steps"])
            print(f"  {step + 1}/{cost['steps']} loss {sums['loss']:.3f}", flush=True)
        checkpoint = await trainer.save()
        return {"checkpoint": checkpoint, **cost, "cpu_seconds": cost["cpu_seconds"] + time.process_time() - began}


async def score_round(
    comparison: Comparison, students: Sequence[str], tasks: Sequence[Task], direction: str, number: int
) -> list[list[Scores]]:
    """For each writer, its reply to each task. The students write for reverse KL, and the teacher for forward KL."""

    async def work() -> list[list[Scores]]:
        replies: list[Example] = []
        for place, writer in enumerate(students if direction == "reverse" else [comparison.teacher]):
            replies += await comparison.sample(writer, tasks, f"{direction} {number} {place}")
        teacher, *others = [await comparison.plain(one) for one in (comparison.teacher, *students)]
        scores = await in_compute_thread(partial(score_replies, teacher, others, replies, direction))
        return [scores[first : first + len(tasks)] for first in range(0, len(scores), len(tasks))]

    found: list[list[Scores]] = await comparison.once(work, students, [task.id for task in tasks], direction, number)
    print(f"  {direction} KL: round {number + 1} of replies is scored", flush=True)
    return found


async def best_of(
    comparison: Comparison, method: str, train: Callable[[float], Awaitable[Trained]], options: argparse.Namespace
) -> tuple[str, Trained]:
    """Trains at each learning rate. One at which training collapses is left out."""

    async def attempt(rate: float) -> Trained:
        try:
            return await train(rate)
        except TrainingFailed as error:
            return {"failure": str(error)}

    tries: dict[str, Trained] = {}
    settings = comparison.spec.model_dump(mode="json", exclude={"learning_rate"})
    for rate in options.learning_rates:
        trained = await comparison.once(partial(attempt, rate), method, rate, settings)
        print(f"{method}, at {rate:g}: {trained}", flush=True)
        if "checkpoint" in trained:
            tries[f"{rate:g}"] = trained
    if not tries:
        raise SystemExit(f"{method}: training failed at every learning rate.")
    kl = dict.fromkeys(tries, 0.0)
    if len(tries) > 1:
        tasks = await comparison.tasks("validation", options.validation_tasks)
        students = [trained["checkpoint"] for trained in tries.values()]
        writers: list[list[Scores]] = []
        for number in range(options.validation_replies):
            writers += await score_round(comparison, students, tasks, "reverse", number)
        for student, name in enumerate(tries):
            kl[name] = per_token(totals := pooled_totals(writers, student))
            print(f"{method}, at {name}: reverse KL on {len(tasks)} validation tasks {estimate(tasks, totals)}")
    best = min(kl, key=kl.__getitem__)
    return best, tries[best]


async def report(comparison: Comparison, students: Mapping[str, str], tasks: Sequence[Task], replies: int) -> None:
    """The students are the untrained one, and then those of the two methods."""
    names, checkpoints = list(students), list(students.values())

    def show(measure: str, totals: Sequence[Totals]) -> None:
        print(f"{measure}, in nats a token on {len(tasks)} test tasks:")
        for name, own in zip(names, totals, strict=True):
            print(f"  {name}: {estimate(tasks, own)}")
        for after, before in ((1, 0), (2, 0), (1, 2)):
            print(
                f"  {names[after]} less {names[before]}: {estimate(tasks, totals[after], totals[before])}", flush=True
            )

    writers: list[list[Scores]] = []
    for number in range(replies):
        writers += await score_round(comparison, checkpoints, tasks, "reverse", number)
    own = [plain_totals(writers[student::3], student, "reverse") for student in range(3)]
    for name, totals in zip(names, own, strict=True):
        print(f"{name}: {sum(tokens for _, tokens in totals) / len(tasks) / replies:.1f} tokens a reply")
    show("Reverse KL", [pooled_totals(writers, student) for student in range(3)])
    show("The same, from each student's own replies alone", own)
    teachers = await score_round(comparison, checkpoints, tasks, "forward", 0)
    show("Forward KL", [plain_totals(teachers, student, "forward") for student in range(3)])


async def compare(platform: Platform, options: argparse.Namespace) -> None:
    comparison = await prepare(run_of(platform, options))
    await comparison.tasks("validation", options.validation_tasks)  # What can be refused is refused before training.
    tasks = await comparison.tasks("test", options.test_tasks)
    teacher = ("rl.teacher.pretrained=null", f"rl.teacher.registered='{comparison.teacher_version}'")
    runs = {rate: run_of(platform, options, *teacher, f"rl.learningRate={rate}") for rate in options.learning_rates}

    rate, on_policy = await best_of(comparison, "on-policy", lambda at: train_on_policy(comparison, runs[at]), options)
    students = {"before": comparison.student.name, f"on-policy at {rate}": on_policy["checkpoint"]}
    spec, tflop = comparison.spec, on_policy["tflop"]
    sampled = await comparison.once(
        partial(teachers_batches, comparison, tflop), "batches", tflop, spec.queries_per_step, spec.groups.size
    )
    train = partial(train_on_samples, comparison, sampled)
    rate, sft = await best_of(comparison, f"SFT for {tflop:.6g} TFLOP", train, options)
    await report(comparison, students | {f"SFT at {rate}": sft["checkpoint"]}, tasks, options.replies)


async def main(options: argparse.Namespace) -> None:
    async with own_platform(**({"home": options.home.resolve()} if options.home else {})) as platform:
        await compare(platform, options)


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path, help="A task file of a few hundred short questions.")
    add("--home", type=Path, help="A folder in which finished work is kept. Default: a temporary one.")
    add("--learning-rates", nargs="+", type=float, default=[1e-4, 3e-4], help="Each method tries them all.")
    add("--validation-tasks", type=int, default=50, help="The most that choose the learning rate.")
    add("--validation-replies", type=int, default=1, help="How many each student writes to each validation task.")
    add("--test-tasks", type=int, default=100, help="The most that the result is measured on.")
    add("--replies", type=int, default=3, help="How many each student writes to each test task.")
    add("--set", action="append", default=[], help="Changes a field of the recipe, as in `afm run`.")
    options = parser.parse_args(arguments)
    if min(options.validation_tasks, options.validation_replies, options.test_tasks, options.replies) < 1:
        parser.error("The numbers of tasks and of replies must be at least 1")
    return options


if __name__ == "__main__":
    asyncio.run(main(parse()))
