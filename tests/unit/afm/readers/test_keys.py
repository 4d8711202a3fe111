"""The options that name a row's context, source group and worked solution."""

import json

import pytest

from afm.core.errors import InvalidInput
from afm.readers.questions import ReadOptions
from afm.readers.tasks import read_tasks
from tests.support.command import afm_here

STORY = "Ann has 5 figs.\nShe eats 2."


def read(folder, rows, for_program=False, **keys):
    (folder / "tasks.json").write_text(json.dumps(rows))
    return read_tasks(folder / "tasks.json", ReadOptions(**keys), for_program=for_program).tasks


def test_a_table_as_windows_saves_it_gives_the_context_source_and_solution(tmp_path):
    table = f'Story;Question;Answer;Work\n"{STORY}";How many are left?;3;5 - 2\n;What is 2 + 2?;4;\n'
    (tmp_path / "tasks.csv").write_bytes(table.replace("\n", "\r\n").encode("utf-8-sig"))
    keys = ("--context-key", "story", "--source-key", "story", "--solution-key", "work")
    first, second = map(json.loads, afm_here("tasks", tmp_path / "tasks.csv", *keys).splitlines())

    assert first["question"] == f"{STORY}\n\nHow many are left?"
    assert (first["source"], first["metadata"]) == ("Ann has 5 figs. She eats 2.", {"solution": "5 - 2"})
    assert (second["question"], sorted(second)) == ("What is 2 + 2?", ["answers", "id", "question"])


def test_a_story_of_one_line_reads_as_if_it_had_been_written_with_its_question(tmp_path):
    (joined,) = read(tmp_path, [{"story": "Ann has 5.", "question": "How many?", "answer": "5"}], context_key="story")

    assert [joined] == read(tmp_path, [{"question": "Ann has 5. How many?", "answer": "5"}])


def test_only_the_context_tells_tasks_apart(tmp_path):
    rows = [{"text": "A" * 600 + end, "question": "Last?", "answer": "B", "steps": ["Look.", "See."]} for end in "12"]
    plain = read(tmp_path, rows, context_key="text")
    labelled = read(tmp_path, rows, context_key="text", source_key="text", solution_key="steps")

    assert [task.id for task in plain] == [task.id for task in labelled]
    assert len({task.id for task in plain}) == len({task.source for task in labelled}) == 2
    assert labelled[0].metadata == {"solution": "Look.\nSee."}


def test_a_context_is_shown_once_in_a_conversation_and_above_choices(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "How many?"}]
    rows = [{"messages": messages, "answer": "3"}, {"question": "Which?", "choices": ["3", "4"], "answer": "A"}]
    talk, choice = read(tmp_path, [row | {"context": STORY} for row in rows], context_key="context")

    assert talk.question == talk.messages[-1].content == f"{STORY}\n\nHow many?"
    assert choice.question.count(STORY) == 1


def test_a_context_does_not_stand_in_for_a_blank_question(tmp_path):
    with pytest.raises(InvalidInput, match="question: Must not be blank"):
        read(tmp_path, [{"story": STORY, "question": "", "answer": "3"}], context_key="story")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_key": "body"}, "no row has a value for the context key 'body'; its keys are: question, answer, w"),
        ({"source_key": "page"}, "no row has a value for the source key 'page'"),
        ({"solution_key": "work"}, "work: Must be a text, or a list of texts"),
        ({"solution_key": "work.text", "for_program": True}, "would give the solution away"),
    ],
)
def test_a_key_that_cannot_be_used_is_refused(tmp_path, options, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path, [{"question": "2 + 2?", "answer": "4", "work": {"text": "Add."}}], **options)
