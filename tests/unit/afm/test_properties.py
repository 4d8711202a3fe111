"""What holds for any text from a model, and any file from a user. CI's input is seeded, and `make fuzz`'s is new."""

import csv
import gzip
import io
import json
import time
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from afm.agent.dialects import ALL_TAGS, dialect_named
from afm.agent.dialects.base import ToolResult
from afm.agent.dialects.blocks import block
from afm.agent.dialects.tool_calls import MAX_CALLS, read_calls
from afm.core.errors import InvalidInput
from afm.core.trajectory import Author, Mode, Segment
from afm.readers.layouts import PRESETS, QUESTION_KEYS
from afm.readers.questions import ReadOptions
from afm.readers.tasks import read_tasks
from afm.text.escaping import Escaper

EXAMPLES = 300


@pytest.fixture
def holds(pytestconfig):
    """Checks properties, each given as its function and a strategy for its arguments."""
    seconds = pytestconfig.option.fuzz
    chosen = settings(
        max_examples=EXAMPLES,
        derandomize=not seconds,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )

    def check(*properties):
        until, rounds = time.monotonic() + (seconds or 0), 0
        while not rounds or time.monotonic() < until:
            for function, *strategies in properties:
                chosen(given(*strategies)(function))()
            rounds += 1
        print(f"{rounds:,} rounds of up to {EXAMPLES} examples for each of {len(properties)} properties")

    return check


def soup(*words):
    return st.lists(st.sampled_from(words) | st.text(max_size=4), max_size=30).map("".join)


def nested(leaves, keys=st.text(max_size=5)):  # noqa: B008
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4), max_leaves=10
    )


PUNCTUATION = [*"{}[]()'\",:|&\\\n\r\t \0", '"""', "'''", "\\ud83d", "```python\n", "```", "NaN", "1e999", "9" * 5000]
CALL_WORDS = [
    '{"name": "web_search", "arguments": ',
    "{'name': 'a', 'arguments': {",
    '{"query": "a"}',
    "}}",
    "None",
    "b'a'",
    "1j",
    "...",
]
MODEL_WORDS = ["default_agent", "toolcalling_agent", "&serp_num=", "http://a.example/", "Score:", "4"]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
DIALECTS = st.sampled_from([dialect_named(name) for name in ("a2fm", "web", "mhqa", "code")])
BODIES = soup(*PUNCTUATION, *CALL_WORDS, *MODEL_WORDS)
BLOCKS = st.builds(block, st.sampled_from([tag[1:-1] for tag in ALL_TAGS if "/" not in tag]), BODIES)
TURNS = st.lists(BLOCKS | st.sampled_from(ALL_TAGS) | BODIES, max_size=8).map("".join)


def test_the_dialects(holds):
    def any_text_can_be_read(dialect, texts, mode):
        earlier = []
        for text in texts:
            turn = dialect.read_turn(text)
            assert not (turn.calls and turn.answer is not None)
            assert turn.answer is None or turn.answer in text
            settled = dialect.settle_calls(turn.calls, earlier, len(earlier))
            assert len(settled) == len(turn.calls)
            for call in settled:
                assert call.error or isinstance(json.loads(call.arguments_json.encode()), dict)
                dialect.text_of(call, ToolResult(text))
            earlier += [settled] * bool(settled)
            dialect.notes_in(text)
        if dialect.is_well_formed(mode, [Segment(author=Author.MODEL, text=text) for text in texts]):
            assert "</answer>" in "".join(texts)

    def a_result_cannot_speak_for_the_model(dialect, results):
        escape = Escaper(dialect.tags)
        assert not any(tag in escape(text) for tag in dialect.tags for text in results)
        turn = dialect.read_turn(dialect.render_results([escape(text) for text in results]))
        assert (turn.calls, turn.answer, turn.plans_or_reflects) == ((), None, False)

    def an_answer_is_read_as_written(dialect, text):
        answer = Escaper(dialect.tags)(text)
        assert dialect.read_turn(block("answer", answer)).answer == answer.strip()

    holds(
        (any_text_can_be_read, DIALECTS, st.lists(TURNS, max_size=3), st.sampled_from(Mode)),
        (a_result_cannot_speak_for_the_model, DIALECTS, st.lists(TURNS, min_size=1, max_size=3)),
        (an_answer_is_read_as_written, DIALECTS, TURNS),
    )


def test_the_tool_call_reader(holds):
    def any_block_gives_calls_or_errors(text):
        calls = read_calls(text)
        assert 1 <= len(calls) <= MAX_CALLS + 1
        for call in calls:
            assert call.error or isinstance(json.loads(call.arguments_json.encode()), dict)

    def written_calls_are_read_back(calls, write, separator):
        read = read_calls(separator.join(map(write, calls)))
        assert [{"name": call.name, "arguments": json.loads(call.arguments_json)} for call in read] == calls

    call = st.fixed_dictionaries(
        {
            "name": st.text(max_size=20),
            "arguments": st.dictionaries(st.text(max_size=5), nested(SCALARS | BODIES), max_size=3),
        }
    )
    writers = st.sampled_from([json.dumps, repr, lambda value: json.dumps(value, indent=1, ensure_ascii=False)])
    holds(
        (any_block_gives_calls_or_errors, BODIES),
        (
            written_calls_are_read_back,
            st.lists(call, min_size=1, max_size=MAX_CALLS),
            writers,
            st.sampled_from(["", "\n", ", "]),
        ),
    )


def test_the_task_readers(holds, tmp_path):
    def read(data, suffix, reading=None):
        (path := tmp_path / f"tasks{suffix}").write_bytes(gzip.compress(data) if suffix.endswith(".gz") else data)
        return read_tasks(path, reading).tasks

    def any_file_gives_tasks_or_a_message(data, suffix, preset=None):
        with suppress(InvalidInput):
            for task in read(data, suffix, ReadOptions(preset=preset)):
                assert task.question.strip() and task.answers and task.model_dump_json()  # noqa: PT018

    def any_rows_give_tasks_or_a_message(rows, preset):
        any_file_gives_tasks_or_a_message("\n".join(map(json.dumps, rows)).encode(), ".jsonl", preset)

    def every_way_of_saving_gives_the_same_tasks(pairs, encoding, newline, zipped):
        rows = [
            {"id": f"t{number}", "question": f"Why {one}?", "answer": f"So {other}."}
            for number, (one, other) in enumerate(pairs)
        ]
        texts = {
            ".json": json.dumps(rows, indent=1),
            ".jsonl": newline.join(json.dumps(row, ensure_ascii=False) for row in rows),
        }
        for suffix, delimiter in ((".csv", ","), (".CSV", ";"), (".tsv", "\t")):
            writer = csv.DictWriter(sheet := io.StringIO(), rows[0], delimiter=delimiter, lineterminator=newline)
            writer.writeheader()
            writer.writerows(rows)
            texts[suffix] = sheet.getvalue()
        expected = read(json.dumps(rows).encode(), ".json")
        assert [task.id for task in expected] == [row["id"] for row in rows]
        for suffix, text in texts.items():
            assert read(text.encode(encoding), suffix + zipped) == expected, suffix

    keys = st.sampled_from(
        [
            *QUESTION_KEYS,
            *[
                "answer",
                "answers",
                "golden_answers",
                "id",
                "level",
                "data",
                "paragraphs",
                "qas",
                "context",
                "text",
                "title",
                "options",
                "choices",
            ],
            *[
                "test",
                "entry_point",
                "task_id",
                "canonical_solution",
                "reward_model",
                "ground_truth",
                "extra_info",
                "role",
                "content",
            ],
            *[
                "public_test_cases",
                "private_test_cases",
                "public_tests",
                "input",
                "output",
                "image",
                "file_name",
                "metadata",
            ],
        ]
    )
    odd = st.floats() | st.just("\ud83d") | BODIES
    rows = st.lists(st.dictionaries(keys, nested(SCALARS | odd, keys), max_size=6), min_size=1, max_size=3)
    texts = soup(
        *PUNCTUATION, '{"question": "a", "answer": ', "question,answer\n", "question\tanswer\n", "sep=;\n", ";", "PAR1"
    )
    data = st.builds(str.encode, texts, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])) | st.binary()
    cell = st.text(
        st.sampled_from([*',;"\t\n']) | st.characters(exclude_categories=["Cs"], exclude_characters="\r"), max_size=10
    )
    holds(
        (any_rows_give_tasks_or_a_message, rows, st.none() | st.sampled_from(sorted(PRESETS))),
        (
            lambda data, suffix: any_file_gives_tasks_or_a_message(data, suffix),
            data,
            st.sampled_from([".jsonl", ".json.gz", ".csv", ".tsv", ".parquet"]),
        ),
        (
            every_way_of_saving_gives_the_same_tasks,
            st.lists(st.tuples(cell, cell), min_size=1, max_size=4),
            st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
            st.sampled_from(["\n", "\r\n"]),
            st.sampled_from(["", ".gz"]),
        ),
    )
