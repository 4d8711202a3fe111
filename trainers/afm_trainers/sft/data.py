"""A data set as examples: those to train on, in their order, and those held out."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path

import transformers

from afm.agent.dialects import dialect_named
from afm.core.errors import InvalidInput
from afm.core.habits import Habits
from afm.ports.store import Kind
from afm.text.tokenizer import Tokenizer
from afm_trainers.core.run import Run
from afm_trainers.data.datasets import DataSet
from afm_trainers.training.examples import Example, ExampleTokenizer

_MAX_HELD_OUT_QUESTIONS = 500


@dataclass(frozen=True)
class Examples:
    train: list[Example]
    held_out: list[Example]
    too_long: int

    @property
    def longest(self) -> int:
        return max(len(example.token_ids) for example in chain(self.train, self.held_out))

    def stream(self, seed: int, skip: int) -> Iterator[Example]:
        """Shuffled epochs without end. The seed fixes the order, so a count is all that marks a place in it."""
        rng = random.Random(seed)
        return islice(chain.from_iterable(rng.sample(self.train, len(self.train)) for _ in count()), skip, None)


async def load_examples(run: Run, validation_share: float) -> Examples:
    """An example that does not fit the context is counted and dropped, never cut. A question is held out whole."""
    base = await run.artifacts.fetch(Kind.CHECKPOINT, run.artifact("base", "checkpoint"))
    habits = Habits.load(base)
    write = ExampleTokenizer(habits, Tokenizer.load(base), dialect_named(habits.dialect).tags, _end_token(base))
    dataset = await DataSet.fetch(run.artifacts, run.artifact("distill", "dataset"))
    written = [(trajectory.question, write(trajectory)) for trajectory in dataset.trajectories()]
    fitting = [pair for pair in written if len(pair[1].token_ids) <= habits.limits.context_length]
    if not fitting:
        shortest = min(len(example.token_ids) for _, example in written)
        raise InvalidInput(f"spec.agent.limits.contextLength: no example fits; the shortest has {shortest} tokens")
    _require_known_tokens(base, max(max(example.token_ids) for _, example in fitting))
    if too_long := len(written) - len(fitting):
        run.progress.say(f"Left out {too_long:,} examples that are longer than spec.agent.limits.contextLength.")
    questions = list(dict.fromkeys(question for question, _ in fitting))
    size = min(int(validation_share * len(questions)), _MAX_HELD_OUT_QUESTIONS)
    held_out = set(random.Random(run.seed_for("sft", "validation")).sample(questions, size))
    return Examples(
        train=[example for question, example in fitting if question not in held_out],
        held_out=[example for question, example in fitting if question in held_out],
        too_long=too_long,
    )


def _require_known_tokens(checkpoint: Path, highest: int) -> None:
    if highest >= (known := transformers.AutoConfig.from_pretrained(checkpoint).get_text_config().vocab_size):
        raise InvalidInput(
            f"spec.model: its tokenizer gives the token {highest}, and its weights have only {known}. "
            "Name a model whose tokenizer is its own"
        )


def _end_token(checkpoint: Path) -> int | None:
    tokens: int | list[int] | None = transformers.GenerationConfig.from_pretrained(checkpoint).eos_token_id
    return next(iter(tokens), None) if isinstance(tokens, list) else tokens
