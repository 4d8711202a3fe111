"""Each reader refuses what it could not hold, and names the limit."""

import gzip
import json

import pyarrow.parquet
import pytest

from afm.core.errors import InvalidInput
from afm.readers import benchmarks, limits
from afm.readers.runs import BadRow, read_runs
from afm.readers.tasks import read_tasks
from tests.support.livecodebench import LCB, packed

ROW = {"question": "Why?", "answer": "So."}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for name in ("JSON_CHARACTERS", "LINE_CHARACTERS", "SHEET_ROW_CHARACTERS", "PARQUET_ROW_BYTES"):
        monkeypatch.setattr(limits, f"MAX_{name}", 2000)
    for name in ("DOCUMENT_VALUES", "ROW_VALUES", "COLUMNS"):
        monkeypatch.setattr(limits, f"MAX_{name}", 50)
    monkeypatch.setattr(limits, "MAX_PARQUET_PAGE_BYTES", 20_000)
    monkeypatch.setattr(benchmarks, "_MAX_PACKED_TESTS_BYTES", 2000)


def lines(**more):
    return f"{json.dumps(ROW)}\n{json.dumps(ROW | {'question': 'How?'} | more, ensure_ascii=False)}\n"


def written(path, content):
    if isinstance(content, list):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    else:
        path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lines(note="x" * 2000), "line 2: over 2,000 characters"),
        ("a.jsonl.gz", lines(note="x" * 2000), "line 2: over 2,000 characters"),
        ("a.jsonl", lines(note="é" + "x" * 1000), "line 2: over 1,000 characters, not all of them ASCII"),
        ("a.jsonl", lines(note=[1] * 50), "line 2: over 50 values"),
        ("a.json", json.dumps([ROW] * 20, indent=1), "over 50 values: save it as JSONL"),
        ("a.json", json.dumps({**LCB, "private_test_cases": packed(" " * 3000)}), "unpack to over 2,000 bytes"),
        ("a.csv", 'question,answer\nWhy?,"' + "a long line\n" * 200 + '"', "a row is over 2,000 characters"),
        ("a.csv", "question,answer" + "," * 50, "over 50 columns"),
        ("a.parquet", [ROW | {"note": "x" * 3000}], "a row is over 2,000 bytes"),
        ("a.parquet", [ROW | {"note": "x" * 3000}, *[ROW] * 9], "row 1: over 2,000 bytes"),
        ("a.parquet", [ROW | {"note": [None] * 60}], "a row has over 50 values"),
        ("a.parquet", [ROW | {"note": f"{n:1000}"} for n in range(30)], "fewer rows in a row group"),
    ],
    ids=range(12),
)
def test_what_is_over_a_limit_is_refused(tmp_path, name, content, message):
    with pytest.raises(InvalidInput, match=message):
        read_tasks(written(tmp_path / name, content))


def test_commas_in_text_are_no_values_and_a_limit_is_for_one_row(tmp_path):
    assert len(read_tasks(written(tmp_path / "a.jsonl", lines(note='1,"[\\' * 100))).tasks) == 2
    sheet = "question,answer\n" + "".join(f"Why {number}?,So.\n" for number in range(500))
    assert len(read_tasks(written(tmp_path / "a.csv", sheet)).tasks) == 500


def test_a_run_with_too_many_values_costs_only_itself(tmp_path):
    run = {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]}
    rows = [*[run] * 10, run | {"note": [1] * 50}, run]
    found = list(read_runs(written(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))))
    assert [one.problem if isinstance(one, BadRow) else one.answer for one in found] == [
        *["So."] * 10,
        *("over 50 values", "So."),
    ]


def test_a_files_tasks_take_only_a_share_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "max_task_bytes", lambda: 1500)
    with pytest.raises(InvalidInput, match="line 2: the tasks take over a third of memory"):
        read_tasks(written(tmp_path / "a.jsonl", lines()))
