"""Finds or stores the checkpoint of `rl.teacher`, and refuses one that cannot judge the student's tokens."""

import json
from typing import Any

from afm.core.architectures import require_sampling
from afm.core.errors import InvalidInput, MissingResource, NotFound
from afm.core.habits import Habits
from afm.core.yarn import yarn_overrides_of
from afm.ports.store import Kind
from afm.recipe.agent import AgentSpec
from afm.recipe.rl import TeacherSpec
from afm_trainers.core.run import Run
from afm_trainers.rl.teacher import Teacher
from afm_trainers.training.devices import dtype_for
from afm_trainers.training.feasibility import files_without_weights
from afm_trainers.training.loading import causal_model_class
from afm_trainers.training.pretrained import read_config_and_tokenizer, write_pretrained_model
from afm_trainers.training.rank_worker import in_compute_thread


async def open_teacher(run: Run, student: str, known: str = "") -> Teacher | None:
    """`known` is the checkpoint that the stage began with, if it resumes."""
    assert run.spec.rl is not None
    if not (spec := run.spec.rl.teacher):
        return None
    checkpoint = known or await _registered(run, spec) or await _store(run, spec)
    await _check(run, spec, checkpoint, student)  # An alias may have moved since the run was checked.
    async with files_without_weights(run, checkpoint) as folder:
        return Teacher(run.project, checkpoint, Habits.load(folder).limits.context_length)


async def check_teacher(run: Run) -> None:
    """Before any stage has cost anything. No weights are read."""
    assert run.spec.rl is not None
    spec, model, settings = run.spec.rl.teacher, run.spec.model, run.settings
    assert spec is not None
    assert model is not None
    if model.scratch:
        raise InvalidInput("spec.rl.teacher: a model from scratch learns a tokenizer of its own, which no teacher has")
    is_elsewhere = settings.samplers or settings.address or settings.addresses.get("model")
    if settings.backend == "vllm" and settings.loaded_models < 2 and not is_elsewhere:
        raise InvalidInput("AFM_ENGINE_LOADED_MODELS: the teacher runs beside the student, so it must be at least 2")
    student = run.artifact("base", "checkpoint")
    if model.registered and not student:
        student = (await run.resolve(model.registered)).checkpoint
    await _check(run, spec, await _registered(run, spec), student)


async def _registered(run: Run, spec: TeacherSpec) -> str:
    try:
        return (await run.resolve(spec.registered)).checkpoint if spec.registered else ""
    except NotFound as error:
        raise MissingResource(f"spec.rl.teacher.registered: {error}") from None


async def _store(run: Run, spec: TeacherSpec) -> str:
    """Of its agent settings, only the context's length matters: it reads the student's tokens, and writes nothing."""
    assert run.spec.model is not None
    source, precision = spec.pretrained or "", dtype_for(run.spec.model.precision, run.settings.device)
    origin = spec.folder.name if spec.folder else source
    run.progress.say(f"rl: storing the teacher, {origin}.")
    with run.artifacts.scratch.folder() as folder:
        await in_compute_thread(lambda: write_pretrained_model(folder, source, precision))
        AgentSpec().habits().model_copy(update={"limits": run.habits().limits}).save(folder)
        return await run.artifacts.put(folder, Kind.CHECKPOINT, labels={"origin": origin})


async def _check(run: Run, spec: TeacherSpec, teacher: str, student: str) -> None:
    """Each is a checkpoint's id, or blank for the recipe's pretrained model."""
    assert run.spec.model is not None
    field = f"spec.rl.teacher.{'registered' if spec.registered else 'pretrained'}"
    config, tokenizer, context_length = await _read(run, teacher, spec.pretrained, field)
    _, students_tokenizer, _ = await _read(run, student, run.spec.model.pretrained, "spec.model.pretrained")
    needed = run.habits().limits.context_length
    try:
        if difference := await in_compute_thread(lambda: _difference(tokenizer, students_tokenizer)):
            raise InvalidInput(
                f"Its tokenizer is not the student's: {difference}. "
                "Choose a teacher of the student's family, or distil from its text with spec.distill"
            )
        if context_length and context_length < needed:
            raise InvalidInput(
                f"Its context holds {context_length:,} tokens, and the student's {needed:,}. "
                "Register it with a larger --context-length, or lower spec.agent.limits.contextLength"
            )
        yarn_overrides_of(config.to_dict(), needed)
        if run.samples_on_the_embedded_engine and not run.settings.samplers:
            require_sampling(config.get_text_config(), await in_compute_thread(lambda: causal_model_class(config)))
    except InvalidInput as error:
        raise InvalidInput(f"{field}: {error}") from None


async def _read(run: Run, checkpoint: str, pretrained: str | None, field: str) -> tuple[Any, Any, int | None]:
    """The configuration, the tokenizer, and the length of the context if that is settled."""
    if not checkpoint:
        return *await in_compute_thread(lambda: read_config_and_tokenizer(pretrained or "", field)), None
    async with files_without_weights(run, checkpoint) as folder:
        config, tokenizer = await in_compute_thread(lambda: read_config_and_tokenizer(str(folder), field))
        return config, tokenizer, Habits.load(folder).limits.context_length


def _difference(teachers: Any, students: Any) -> str:
    """Blank if every id is the same token to both, and both merge text alike. Chat templates may differ."""
    theirs, ours = ({number: token for token, number in one.get_vocab().items()} for one in (teachers, students))
    if theirs != ours:
        number = min(number for number in theirs.keys() | ours.keys() if theirs.get(number) != ours.get(number))
        meanings = (repr(tokens[number][:100]) if number in tokens else "unknown" for tokens in (theirs, ours))
        return "the id {} is {} to the teacher, and {} to the student".format(number, *meanings)
    merges = [json.loads(one.backend_tokenizer.to_str())["model"].get("merges") for one in (teachers, students)]
    return "" if merges[0] == merges[1] else "the two have the same tokens, but split text differently"
