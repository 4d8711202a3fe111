"""Which changes to a recipe and its files make a stage run again."""

from afm.recipe.loading import load_recipe
from afm_trainers.core.run import Run
from afm_trainers.pipeline.stages import STAGES, settings_digest
from tests.support.command import ROOT


def digest(stage, *settings):
    run = Run(load_recipe(ROOT / "recipes/tool-calls-cpu.yaml", settings), None, None, None, None)
    return settings_digest(next(one for one in STAGES if one.name == stage), run)


def test_a_folder_of_tasks_counts_by_the_files_that_are_read_and_their_answers(tmp_path):
    (tmp_path / "possible_answer").mkdir()
    (tmp_path / "a.json").write_text("1")
    digests = []
    for changed in ("notes.txt", "b.json", "possible_answer/b.json", "possible_answer/a.json", "a.json"):
        (tmp_path / changed).write_text("2")
        digests.append(digest("tasks", f"tasks.file={tmp_path}", "tasks.include=[a.json]"))
    assert [digests.index(one) for one in digests] == [0, 0, 0, 3, 4]


def test_spelling_out_a_default_repeats_distillation_only_where_that_changes_it(tmp_path):
    (logs := tmp_path / "logs.jsonl").write_text("{}")

    def differs(dialect, source="", routing=""):
        plain, spelt = (f"distill={{imports: [{{file: {logs}, {a}}}], {b}}}" for a, b in (("", ""), (source, routing)))
        return len({digest("distill", f"agent.dialect={dialect}", section) for section in (plain, spelt)}) > 1

    for change in ({"source": "trusted: false"}, {"routing": "routing: {runsPerTask: 1}"}):
        assert (differs("a2fm", **change), differs("native", **change)) == (False, True)


def test_a_teachers_folder_counts_by_its_contents_wherever_it_lies(tmp_path):
    digests = []
    for name, weights in (("a", "1"), ("b", "1"), ("a", "2")):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "model.safetensors").write_text(weights)
        digests.append(digest("rl", f"rl={{algorithm: opd, teacher: {{pretrained: {tmp_path / name}}}}}"))
    assert [digests.index(one) for one in digests] == [0, 0, 2]
