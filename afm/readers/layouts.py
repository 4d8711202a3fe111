"""Where a row keeps its question and its answers: the usual keys, verl's layout, and the papers' benchmarks."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from afm.core.errors import InvalidInput
from afm.readers import benchmarks
from afm.readers.row import Row, parse_if_json

QUESTION_KEYS = ("question", "query", "problem", "prompt", "instruction", "input", "q")
ANSWER_KEYS = (
    *("answers", "answer", "golden_answers", "golden_answer", "gold_answers", "gold_answer", "final_answer"),
    *("ground_truth", "correct_answer", "expected_answer", "possible_answers", "gold"),
)
_VAGUE_ANSWER_KEYS = ("target", "reference", "output", "label")
ID_KEYS = ("id", "task_id", "question_id", "unique_id", "record_id", "qid", "uid")
LEVEL_KEYS = ("level", "difficulty", "info.difficulty_level")

Fields = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    verifier: str = "exact"
    fields: Callable[[Row], Fields] = lambda row: {}
    """What is not under the usual keys, and whether the question has an `attachment`."""
    marks: tuple[str, ...] = ()
    """The keys by which it is known without being named."""
    reads_options: bool = False
    """Whether a row with options is a multiple-choice task."""


def answer_keys_of(row: Row) -> tuple[str, ...]:
    """An empty answer is never made up for by a column that may mean something else."""
    if any(map(row.has, ANSWER_KEYS)):
        return ANSWER_KEYS
    vague = (*_VAGUE_ANSWER_KEYS, *(["a"] if row.has("q") else []))
    return tuple(filter(row.has, vague))[:1] or ANSWER_KEYS


def _verl(row: Row) -> Fields:
    truth = row.required("reward_model.ground_truth")
    if isinstance(truth, str) and re.match(r'\s*[\[{]\s*"', truth):
        with suppress(ValueError, RecursionError):
            truth = benchmarks.loads(truth)
    if isinstance(truth, dict):
        answers, verifier = (truth["target"], "exact") if "target" in truth else (truth, "code")
    else:
        answers, verifier = truth, "exact" if isinstance(truth, list) else "math"
    # The prompt of a question-answering row holds the instructions too, and those are the model's to bring.
    question = row.first_of("extra_info.question") or row.required("prompt")
    verifier = "choice" if row.first_of("data_source") == "afm/choice" else verifier
    images = parse_if_json(row.first_of("images"))
    return {"question": question, "answers": answers, "verifier": verifier, "attachment": images}


_MULTI_HOP = Layout("exact-first", benchmarks.multi_hop)

PRESETS = {
    "gaia": Layout("judge", benchmarks.gaia, ("Question", "Final answer", "file_name")),
    "browsecomp": Layout("judge", benchmarks.browsecomp, ("problem", "problem_topic", "canary")),
    "hle": Layout("judge", benchmarks.hle, ("answer_type", "image", "category")),
    "webwalker": Layout("judge", benchmarks.webwalker, ("question", "root_url")),
    "aime": Layout("math"),
    "math500": Layout("math", marks=("problem", "solution", "answer"), reads_options=True),
    "gsm8k": Layout("math", benchmarks.gsm8k),
    "gpqa": Layout("choice", benchmarks.gpqa, ("Correct Answer", "Incorrect Answer 3")),
    "mmlu": Layout("choice", reads_options=True),
    "livecodebench": Layout("code", benchmarks.livecodebench, ("question_content", "public_test_cases")),
    "codecontests": Layout("code", benchmarks.codecontests, ("description", "public_tests")),
    "humaneval": Layout("code", benchmarks.humaneval, ("prompt", "test", "entry_point")),
    "bfcl": Layout("calls"),
    **dict.fromkeys(("nq", "triviaqa", "popqa", "hotpotqa", "2wiki", "musique", "bamboogle"), _MULTI_HOP),
}
_USUAL = Layout(reads_options=True)
_VERL = Layout(fields=_verl, marks=("prompt", "reward_model"))


def preset_named(name: str) -> Layout:
    spelled = name.lower().replace("-", "").replace("_", "")
    if spelled not in PRESETS:
        raise InvalidInput(f"There is no preset {name!r}; there are: {', '.join(PRESETS)}")
    return PRESETS[spelled]


def layout_of(row: Row, preset: str | None) -> Layout:
    """A benchmark that was saved in verl's layout keeps its preset's verifier."""
    if row.has(*_VERL.marks):
        return _VERL
    if preset:
        return preset_named(preset)
    if isinstance(answer := row.peek("answer"), str) and benchmarks.GSM8K_ENDING.search(answer[-100:]):
        return PRESETS["gsm8k"]
    return next((layout for layout in PRESETS.values() if layout.marks and row.has(*layout.marks)), _USUAL)
