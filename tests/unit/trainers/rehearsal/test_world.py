import pytest

from afm.recipe.loading import load_recipe
from afm_trainers.data.generators import load_generator
from tests.support.command import QUICKSTART


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_held_out_tasks_are_new_and_facts_are_asked_in_new_wordings(seed):
    splits = load_generator(load_recipe(QUICKSTART[1]).spec.tasks, seed).splits()
    seen = splits.train + splits.validation

    def subjects(tasks, kind):
        return {task.source for task in tasks if task.tags == (kind,)}

    def fact_wordings(tasks):
        return {task.question.replace(task.source, "") for task in tasks if task.tags == ("fact",)}

    assert len({task.question for task in splits.test}) == 2000
    assert not {task.question for task in splits.test} & {task.question for task in seen}
    assert not fact_wordings(splits.test) & fact_wordings(seen)
    assert subjects(splits.test, "fact") == subjects(splits.train, "fact")
    for kind in ("sum", "lookup", "product"):
        assert not subjects(splits.test, kind) & subjects(seen, kind)
