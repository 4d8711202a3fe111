"""The stages in their order, and the settings that each one's result depends on."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path

from afm.core.habits import NATIVE
from afm.core.records import digest_of
from afm.readers.bfcl import answers_file
from afm.readers.questions import task_files
from afm.readers.workspaces.harbor import harbor_folders, harbor_tasks
from afm.recipe.environments import EnvironmentSpec
from afm.recipe.manifest import STAGE_SECTIONS, PipelineSpec
from afm.recipe.program import ProgramSpec
from afm.recipe.stages import TasksSpec
from afm.recipe.task_files import TaskFileSpec
from afm.runtime.files.transfer import sha256_of
from afm_trainers.core.programs.identity import program_digest
from afm_trainers.core.run import Run, StageOutput

_ON_RAY = "afm_trainers.training.ray.launch:run_on_ray"


@dataclass(frozen=True)
class Stage:
    name: str
    function: str
    """Imported only when it runs, so that a recipe that trains nothing needs no torch."""

    @property
    def section(self) -> str:
        return STAGE_SECTIONS[self.name]

    @property
    def trains(self) -> bool:
        return self.name in ("sft", "rl")

    def needs_ray(self, run: Run) -> bool:
        return self.trains and bool(run.settings.ray_address or getattr(run.spec, self.section).workers > 1)

    async def run(self, run: Run) -> StageOutput:
        name, arguments = (_ON_RAY, (self.name, self.function)) if self.needs_ray(run) else (self.function, ())
        output: StageOutput = await pkgutil.resolve_name(name)(run, *arguments)
        return output


STAGES = (
    Stage("tasks", "afm_trainers.data.stage:prepare_tasks"),
    Stage("distill", "afm_trainers.distill.stage:distill"),
    Stage("base", "afm_trainers.base_model.stage:make_base"),
    Stage("sft", "afm_trainers.sft.stage:train_sft"),
    Stage("rl", "afm_trainers.rl.stage:train_rl"),
    Stage("evaluate", "afm_trainers.evaluation.stage:evaluate"),
    Stage("promote", "afm_trainers.evaluation.promotion:promote"),
)

# These change how the work is spread and kept safe, and its result only by rounding.
_NOT_IN_THE_RESULT = {"concurrency", "workers", "restarts", "micro_batch_tokens", "save_every", "max_dollars"}
_NOT_IN_THE_RESULT |= {"context_parallel_size", "rollout_workers", "guards"}


def stages_of(spec: PipelineSpec) -> list[Stage]:
    return [stage for stage in STAGES if stage.name in spec.stages]


def program_of(stage: Stage, spec: PipelineSpec) -> ProgramSpec | None:
    """The one that plays the stage's tasks, if the agent loop does not."""
    if stage.name == "distill":
        return spec.teacher_program
    return spec.agent.program if stage.name in ("rl", "evaluate", "promote") else None


def settings_digest(stage: Stage, run: Run) -> str:
    """Covers what the stage reads and no earlier stage has. Files count by their contents, wherever they lie.

    Defaults are left out, so that a release which adds a setting does not make finished stages look changed.
    """
    spec = run.spec
    settings = getattr(spec, stage.section).model_dump(mode="json", exclude_defaults=True, exclude=_NOT_IN_THE_RESULT)
    if program := program_of(stage, spec):
        settings.get("team", {}).pop("program", None)
        settings["program"] = program_digest(program), stage.name == "distill" and spec.folds_teacher_program
    if stage.name == "tasks":
        settings |= {"for_program": True} if spec.has_program else {}
        settings |= {"file": _task_contents(spec.tasks), "corpus": _contents(spec.tasks.corpus)}
        if spec.tasks.files:
            settings.pop("folder", None)
            settings["files"] = list(map(_file_terms, spec.tasks.file_entries.values()))
        settings |= {"environments": list(map(_entry_terms, spec.environments))} if spec.environments else {}
        return digest_of(settings, spec.seed, run.habits().tools.offered, spec.agent.tools.corpus, run.named_corpus)
    if spec.task_weights and (stage.name == "rl" or (stage.name == "distill" and "max_tasks" in settings)):
        settings["weights"] = spec.task_weights
    if stage.name == "base" and spec.model and spec.model.folder:
        settings["pretrained"] = _contents(spec.model.folder)
    if stage.name == "rl" and spec.rl and spec.rl.teacher and spec.rl.teacher.folder:
        settings["teacher"]["pretrained"] = _contents(spec.rl.teacher.folder)
    if stage.name == "distill" and spec.distill:
        overlap = settings.get("overlap", {})
        for written, sources in ((settings, "imports"), (overlap, "sets")):
            for source in written.get(sources, ()):
                if "file" in source:
                    source["file"] = _contents(Path(source["file"]))
                if source.get("trusted") is False and spec.agent.dialect != NATIVE:
                    del source["trusted"]  # It is the tag dialects' default.
        if spec.agent.dialect == NATIVE:  # There, setting it to its default is not the same as leaving it out.
            settings["limits_runs_per_task"] = "runs_per_task" in spec.distill.routing.model_fields_set
    if stage.name == "distill" and run.carried_habits:
        settings["habits"] = run.carried_habits.model_dump(
            mode="json", exclude={"tools": {"corpus"}}, exclude_defaults=True
        )
    if stage.name in ("distill", "base"):
        agent = spec.agent.model_dump(mode="json", exclude_defaults=True, exclude={"instructions_file", "program"})
        if spec.agent.instructions_file:
            agent["instructions"] = spec.agent.given_instructions()
        return digest_of(settings, agent, *(tool.model_dump() for tool in run.own_tools))
    return digest_of(settings)


def _file_terms(entry: TaskFileSpec) -> object:
    return _entry_terms(entry) | {"tag": entry.chosen_tag}


def _entry_terms(entry: TaskFileSpec | EnvironmentSpec) -> dict[str, object]:
    """Its weight changes the tasks only by being 0."""
    terms = entry.model_dump(mode="json", exclude_defaults=True, exclude={"weight"})
    return terms | {"file": _task_contents(entry), "is_trained": entry.weight != 0}


def _task_contents(spec: TasksSpec | TaskFileSpec | EnvironmentSpec) -> object:
    """Of a folder, only the files that are read. BFCL keeps a file's answers in another."""
    if spec.file is None:
        return None
    if folders := harbor_folders(spec.file, spec):
        return [digest_of(task.model_dump(mode="json")) for task in harbor_tasks(folders, spec)]
    files = task_files(spec.file, spec)
    files += [answers for answers in map(answers_file, files) if answers.is_file()]
    return _contents(spec.file) if files == [spec.file] else [(file.name, _contents(file)) for file in files]


def _contents(path: Path | None) -> object:
    if path is None or not path.is_dir():
        return path and sha256_of(path)
    files = (file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file())
    return [
        (str(file), sha256_of(path / file)) for file in files if not any(part.startswith(".") for part in file.parts)
    ]
