"""Columns that only share a name with a task's optional fields do not keep a file from being read."""

import json

import pytest

from afm.ports import reward
from afm.readers.predictions import scoring_fields
from afm.readers.questions import ReadOptions, read_question_rows
from afm.readers.row import Row
from afm.readers.tasks import read_tasks

ROW = {"question": "Where is 17?", "answer": "Oslo"}
USER = {"role": "user", "content": ROW["question"]}
NOTES = [
    {"verifier": "Ada Lovelace"},
    {"verifier": "ada"},
    {"verifier": True},
    {"verifier": {"kind": "human"}},
    {"verifier": "rubric"},
    {"verifier": "calls"},
    {"tools": [{"tool": "browser", "uses": 2}]},
    {"tools": [{"name": "Web browser"}]},
    {"tools": [{"name": "search"}, {"name": "search"}]},
    {"messages": [USER, {"role": "tool", "content": "Oslo"}]},
    {"metadata": {"page": "x" * 1_000_001}},
    {"verifier": "ada", "tools": [{"tool": "browser"}]},
]


@pytest.fixture
def write(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / "rows.jsonl"

    return write


@pytest.mark.parametrize("notes", NOTES, ids=range(len(NOTES)))
def test_a_column_that_cannot_be_used_is_left_out_with_a_warning(write, notes, caplog):
    assert read_tasks(write(ROW | notes)) == read_tasks(write(ROW))
    assert f"`{next(iter(notes))}`" in caplog.text


def test_the_usable_columns_of_such_a_row_are_kept(write):
    (task,) = read_tasks(write(ROW | {"verifier": "f1", "tools": [{"tool": "browser"}], "metadata": {"a": 1}})).tasks
    assert (task.verifier, task.tools, task.metadata) == ("f1", (), {"a": 1})


def test_a_repeat_with_other_metadata_is_a_task_only_where_a_verifier_may_read_it(write):
    rows = [ROW | {"metadata": {"seen": day}} for day in (1, 2)]
    assert len(read_tasks(write(*rows)).tasks) == 1
    assert len(read_tasks(write(*(row | {"id": "a"} for row in rows)), verifier="own").tasks) == 1
    assert len(read_tasks(write(*rows), verifier="own").tasks) == 2


@pytest.mark.parametrize("wrapper", [{"result": [ROW], "messages": []}, {"messages": [ROW]}])
def test_an_object_with_the_key_messages_may_wrap_the_questions(write, wrapper):
    assert read_tasks(write(wrapper)) == read_tasks(write(ROW))


def test_inference_asks_no_judge_because_of_a_rubric_alone(write):
    path = write({"question": "Why?", "rubric": "Is short."})
    (question,) = read_question_rows(path, ReadOptions(), need_answers=False)
    assert not question.can_be_scored


@pytest.mark.parametrize("name", ["calls", "rubric"])
def test_a_plugin_with_a_built_in_name_gets_the_answer_as_it_is(write, monkeypatch, name):
    monkeypatch.setattr(reward, "plugin_names", lambda: {name})
    assert read_tasks(write(ROW), verifier=name).tasks == read_tasks(write(ROW)).tasks


@pytest.mark.parametrize(
    "notes",
    [
        {"verifier": "judge", "llm_judge": 1},
        {"verifier": "ada"},
        {"verifier": ["Ada"]},
        {"messages": [USER, {"role": "assistant", "content": "Oslo"}]},
        {"messages": [USER | {"content": "Be brief. Where is 17?"}]},
        {"messages": "3"},
        {"tools": [{"tool": "browser"}]},
    ],
)
def test_notes_change_neither_the_verifier_of_a_prediction_nor_its_three_arguments(notes):
    fields = scoring_fields(Row("line 1", ROW | {"prediction": "Rome"} | notes), "own")
    given = [fields[name] for name in ("verifier", "question", "prediction", "answers")]
    assert given == ["own", ROW["question"], "Rome", ["Oslo"]]
