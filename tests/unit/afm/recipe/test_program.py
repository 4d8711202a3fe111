"""A recipe's programs, and the tasks that are read for them."""

import pytest

from afm.core.errors import InvalidInput
from afm.readers.questions import ReadOptions
from afm.readers.tasks import read_tasks
from afm.recipe.loading import load_recipe
from tests.support.team import write_lines, write_recipe

PROGRAM = {"command": "python agent.py", "files": ["tools"]}


def spec_of(folder, *overrides):
    recipe = write_recipe(folder, [], agent={"program": PROGRAM}, model={"scratch": {}})
    return load_recipe(recipe, overrides).spec


def test_a_program_starts_beside_its_recipe_and_its_model_speaks_its_own_format(tmp_path):
    agent = spec_of(tmp_path).agent
    assert (agent.program.folder, agent.program.files) == (tmp_path, (tmp_path / "tools",))
    assert (agent.dialect, agent.tools.offered) == ("native", ())
    assert spec_of(tmp_path, "agent.dialect=a2fm").agent.dialect == "a2fm"
    assert spec_of(tmp_path, "agent.program.command=[node, a b.js]").agent.program.arguments == ("node", "a b.js")
    plain = spec_of(tmp_path, "agent={}").agent
    assert (type(plain.dialect), plain.model_dump(exclude_defaults=True).keys() & {"dialect", "program"}) == (
        str,
        set(),
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent.program.url=http://agent", "exactly one of command, url"),
        ("agent.program.command=' '", "Must not be blank"),
        ("agent.program={url: 'http://agent', image: ours}", "are for a command"),
        ("agent.program.secrets=[search]", "needs an image"),
        ("agent.program.passEnv=[AFM_SERVICE_KEY]", "AFM_SERVICE_KEY is the platform's"),
        ("agent.program.env={OPENAI_API_KEY: a}", "OPENAI_API_KEY is the platform's"),
        ("rl={}", "Use grpo or dapo"),
        ("distill={team: {model: chat/a, fold: true}}", "name that system in spec.distill.team.program"),
        ("distill={team: {model: chat/a, maxRounds: 3}}", "team.maxRounds: Is for the built-in team"),
    ],
)
def test_what_a_program_cannot_honour_is_refused(tmp_path, override, message):
    with pytest.raises(InvalidInput, match=message):
        spec_of(tmp_path, override)


def test_a_programs_tasks_need_no_answers_and_their_metadata_holds_none(tmp_path):
    file = write_lines(tmp_path / "tasks.jsonl", [{"question": "Who?", "metadata": {"it": "Ann", "shop": 3}}])
    with pytest.raises(InvalidInput, match="needs a value for answers"):
        read_tasks(file)
    (task,) = read_tasks(file, for_program=True).tasks
    assert (task.answers, task.metadata) == ((), {"it": "Ann", "shop": 3})
    (task,) = read_tasks(file, ReadOptions(answer_key="metadata.it"), for_program=True).tasks
    assert (task.answers, task.metadata) == (("Ann",), {"shop": 3})
