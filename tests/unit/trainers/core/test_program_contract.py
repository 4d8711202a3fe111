"""What a program is given, and how its output is read."""

import pytest

from afm.core.tasks import Task
from afm_trainers.core.programs.contract import ProgramResult, last_line, program_input


def test_a_nested_answer_is_not_shown():
    examples = [{"question": "What is 1+1?", "answer": "2"}]
    metadata = {"reward_model": {"style": "rule", "ground_truth": "4"}, "examples": examples}
    task = Task(id="sum", question="What is 2+2?", answers=("4",), metadata=metadata)
    assert program_input(task, ())["metadata"] == {"reward_model": {"style": "rule"}, "examples": examples}


@pytest.mark.parametrize(
    "stdout",
    [
        b"log\r\n4\r\n\r\n",
        b"\xe9t\xe9\n4",
        b"10%\r100%\r4\n",
        b"\x1b[1;32m4\x1b[0m\n\x1b[?25h",
        b"\xef\xbb\xbf4\n\xc2\xa0\n",
    ],
)
def test_the_last_line_is_the_one_that_a_terminal_shows(stdout):
    assert last_line(stdout) == "4"


def test_a_reward_that_the_model_wrote_is_known_through_colours():
    written = '{"rew\x1b[0mard": 1}'
    result = ProgramResult.of(last_line(written.encode()))
    assert (result.reward, result.is_among([written]), result.is_among(["4"])) == (1, True, False)
