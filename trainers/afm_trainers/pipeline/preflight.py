"""Finds what is wrong with a recipe before any of its work starts."""

import logging
import pkgutil
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, product

from afm.agent.offered_tools import with_offered_tools
from afm.core.errors import Exhausted, InvalidInput, MissingResource, NotFound, Outage
from afm.core.extras import require_extra
from afm.core.habits import HABITS_FILE, Habits, ToolDescription, ToolName
from afm.core.records import WEB
from afm.core.tasks import Splits, Task, without_leaks
from afm.documents.corpus import count_parsed_files
from afm.evaluation.comparison import fewest_clusters
from afm.evaluation.gate import check_slices
from afm.ports.reward import CheckVerifierRequest
from afm.ports.sandbox import ExecuteRequest
from afm.ports.search import DescribeWebSearchRequest
from afm.ports.store import Kind
from afm.recipe.manifest import PipelineSpec
from afm.recipe.program import ProgramSpec
from afm_trainers.core.programs.trial import try_program
from afm_trainers.core.run import Run
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.data.stage import check_tasks, gather_task_data, read_task_data
from afm_trainers.data.task_files import tasks_of
from afm_trainers.data.task_sets import get_task_set
from afm_trainers.distill.decontamination import read_evaluation_sets
from afm_trainers.distill.team.scripted import ScriptedTeacher, load_teacher
from afm_trainers.metrics.trackers import require_trackers

_SPLITS_NEEDED = {"distill": ("train",), "rl": ("train", "validation")}

logger = logging.getLogger(__name__)


def missing_files(spec: PipelineSpec) -> list[str]:
    paths = {
        "tasks.folder": spec.tasks.folder,
        **{f"{field}.file": entry.file for field, entry in spec.tasks.file_entries.items()},
        "tasks.corpus": spec.tasks.corpus,
        "agent.instructionsFile": spec.agent.instructions_file,
        "model.pretrained": spec.model and spec.model.folder,
        "rl.teacher.pretrained": spec.rl and spec.rl.teacher and spec.rl.teacher.folder,
        **{f"environments.{number}.file": entry.file for number, entry in enumerate(spec.environments)},
    }
    team = spec.distill and spec.distill.team
    for field, program in (("agent.program", spec.agent.program), ("distill.team.program", team and team.program)):
        if program:
            paths |= {f"{field}.files.{number}": file for number, file in enumerate(program.files)}
    return [
        f"spec.distill.{field}.{number}.file: there is no file {file}"
        for field, sources in (spec.distill.files.items() if spec.distill else ())
        for number, file in enumerate(sources)
        if file and not file.is_file()
    ] + [
        f"spec.{field}: {path} does not exist; name another with --set {field}=PATH"
        for field, path in paths.items()
        if path and not path.exists()
    ]


def check_recipe(spec: PipelineSpec) -> bool:
    """The checks that need no service. Returns whether the recipe brings its own corpus."""
    if missing := missing_files(spec):
        raise MissingResource(missing[0])
    if spec.distill:
        read_evaluation_sets(spec.distill)
    task_data = read_task_data(spec)
    if not spec.tasks.production:
        _check_tasks(spec, task_data.splits)
    elif spec.tasks.chosen_verifier == "code":
        raise InvalidInput("spec.tasks.production: the code verifier needs tests, and feedback gives answers")
    if spec.tasks.corpus and task_data.documents is not None:
        try:
            # A folder's documents are slow to parse, and a bad one is only left out, so one is enough.
            documents = sum(1 for _ in islice(task_data.documents, 1 if spec.tasks.corpus.is_dir() else None))
        except InvalidInput as error:
            raise InvalidInput(f"spec.tasks.corpus: {error}") from None
        if not documents:
            raise InvalidInput(f"spec.tasks.corpus: {spec.tasks.corpus} has no documents")
    if spec.model:
        require_extra("torch")
    return task_data.documents is not None


def warn_of_unindexed_files(run: Run) -> None:
    """A tasks stage that does not count these files is from a release that did not read them."""
    reused = run.results.get("tasks")
    is_unread = reused and "corpus" in reused.artifacts and "parsed_files" not in reused.details
    if is_unread and (files := count_parsed_files(run.spec.tasks.corpus)):
        run.progress.say(
            f"Warning: an earlier release indexed this run's corpus, and left out the {files:,} PDF, Word and HTML "
            f"files in {run.spec.tasks.corpus}. To index them and train again, give the run a new name."
        )


async def check_production(run: Run) -> None:
    """The checks of the tasks, where some come from the store."""
    task_data = await gather_task_data(run)
    if not any(vars(task_data.splits).values()):
        raise MissingResource(
            f"spec.tasks.production: project {run.project!r} has no stored request whose right answer is known. "
            "Serve with AFM_STORE_REQUESTS, and send feedback"
        )
    _check_tasks(run.spec, task_data.splits)


async def check_reused_tasks(run: Run) -> None:
    """The stages that are left may need more of them than those did for which they were checked."""
    stored = partial(get_task_set, run.artifacts, Kind.TASKS, run.artifact("tasks", "tasks"))
    train, validation, test = [await stored(split, Task) for split in ("train", "validation", "test")]
    await check_tasks(run, Splits(train, validation, test), run.verifier)
    if run.spec.tasks.production:  # `check_recipe` has checked the others.
        _check_tasks(run.spec, Splits(train, validation, test))


async def find_checkpoint_habits(run: Run) -> Habits | None:
    """Those of a checkpoint of ours that the recipe starts from, unless the recipe has agent settings."""
    spec = run.spec.model
    if spec is None or run.spec.agent.model_fields_set - {"program"}:
        return None
    folder = spec.folder
    if spec.registered:
        try:
            folder = await run.artifacts.fetch(Kind.CHECKPOINT, (await run.resolve(spec.registered)).checkpoint)
        except NotFound as error:
            raise MissingResource(f"spec.model.registered: {error}") from None
    return Habits.load(folder) if folder and (folder / HABITS_FILE).exists() else None


async def find_own_tools(run: Run) -> tuple[ToolDescription, ...]:
    try:
        return (
            await with_offered_tools(run.carried_habits or run.spec.agent.habits(), None, run.services.tools)
        ).own_tools
    except InvalidInput as error:
        raise InvalidInput(f"spec.agent.tools.offered: {error}") from None


async def find_corpus(run: Run) -> str:
    """For a recipe that brings none: the id of the one that its tools name, if they search one."""
    tools = run.habits().tools
    if tools.corpus == WEB and ToolName.SEARCH in tools.offered and not run.spec.upstream.replay:
        web = await run.services.search.describe_web_search(DescribeWebSearchRequest())
        if not (web.providers or web.replays):
            raise MissingResource(
                "spec.agent.tools.corpus: web search needs AFM_SERPER_KEYS, AFM_BRAVE_KEYS or AFM_SEARXNG_URL"
            )
    if tools.corpus == WEB or not {ToolName.SEARCH, ToolName.CRAWL} & set(tools.offered):
        return ""
    try:
        return (await run.artifacts.describe(Kind.CORPUS, tools.corpus)).id
    except NotFound as error:
        advice = "or set spec.tasks.corpus. A task file in SQuAD's layout needs neither, since it brings its own"
        raise MissingResource(f"spec.agent.tools.corpus: {error}, {advice}") from None


async def check_verifier(run: Run) -> None:
    request = CheckVerifierRequest(verifier=run.spec.tasks.chosen_verifier, upstream=run.spec.upstream)
    try:
        await run.services.reward.check_verifier(request)
    except InvalidInput as error:
        error_type = MissingResource if request.verifier == "judge" else InvalidInput
        raise error_type(f"spec.tasks.verifier: {error}") from None


async def check_programs(run: Run, programs: Sequence[ProgramSpec | None]) -> None:
    """Starts each on one task, and stops it at its first call."""
    if not (distinct := list({program.model_dump_json(): program for program in programs if program}.values())):
        return
    if "tasks" in run.results:
        stored = partial(get_task_set, run.artifacts, Kind.TASKS, run.artifact("tasks", "tasks"))
        tasks = await stored("train", Task) or await stored("test", Task)
    else:
        splits = (await gather_task_data(run)).splits
        tasks = splits.train or splits.test
    scorer = EpisodeScorer(run.services.reward, run.project, run.recipe.name, run.verifier, run.spec.upstream)
    for program, task in product(distinct, tasks[:1]):
        await try_program(program, task, scorer, run.services, run.settings)


def needs_student(wanted: Collection[str]) -> bool:
    """Distilling alone loads no model to train, so it must not wait for a download or fail on one."""
    return set(wanted) != {"distill"}


async def check_model(run: Run) -> None:
    try:
        await pkgutil.resolve_name("afm_trainers.base_model.stage:check_base")(run)
    except NotFound as error:
        raise MissingResource(f"spec.model.registered: {error}") from None
    await pkgutil.resolve_name("afm_trainers.training.feasibility:check_architecture")(run)


async def check_reused_model(run: Run, trains: bool) -> None:
    """Its `base` stage may have been checked for other stages than those that are left, or on another machine."""
    if trains:
        pkgutil.resolve_name("afm_trainers.training.feasibility:check_device")(run)
    if trains or run.samples_on_the_embedded_engine:
        await pkgutil.resolve_name("afm_trainers.training.feasibility:check_architecture")(run)


async def check_teacher(run: Run) -> None:
    if run.spec.rl and run.spec.rl.teacher:
        await pkgutil.resolve_name("afm_trainers.rl.teacher_checkpoint:check_teacher")(run)


async def check_memory(run: Run, training: Collection[str], wanted: Collection[str]) -> None:
    """Of the pending `training` stages that this command will run. The others may get another machine."""
    if stages := [stage for stage in training if stage in wanted or not wanted]:
        await pkgutil.resolve_name("afm_trainers.training.feasibility:check_memory")(run, stages)


def check_ray(run: Run) -> None:
    require_extra("ray")
    if run.settings.device not in ("", "cpu", "cuda"):
        raise InvalidInput("AFM_DEVICE: Ray gives each worker its device, so use cpu or cuda, and CUDA_VISIBLE_DEVICES")


def check_training_extras(run: Run) -> None:
    require_trackers(run.settings)
    if run.spec.rl and run.spec.rl.rollout_workers:
        require_extra("ray")


async def find_missing_tools(run: Run) -> frozenset[str]:
    if ToolName.CODE not in run.habits().tools.offered:
        return frozenset()
    try:
        await run.services.sandbox.execute(ExecuteRequest(project=run.project, run=run.recipe.name, code="pass"))
    except Exhausted:
        raise  # A full disk or queue passes, and is no reason to train another kind of model.
    except Outage as outage:
        if run.settings.address or run.settings.addresses.get("sandbox"):
            raise  # So does the outage of a sandbox that is served elsewhere.
        run.progress.say(f"{outage}\nThis run goes on without code and the tasks that need it. `afm doctor` says more.")
        return frozenset({ToolName.CODE})
    return frozenset()


def _check_tasks(spec: PipelineSpec, read: Splits) -> None:
    teacher = spec.distill and spec.distill.teacher and load_teacher(spec.distill, spec.agent.habits())
    splits = without_leaks(read)
    _warn_if_sources_are_too_large(spec, read)
    _check_splits(spec, splits)
    _warn_of_idle_files(spec, splits)
    if spec.promote:
        check_slices(spec.promote, splits.test)
    _warn_if_the_gate_cannot_decide(spec, splits)
    if teacher:
        plain = [task for task in splits.train if not task.environment]
        for tasks in [tasks_of(entry, spec.tasks, plain) for entry in spec.tasks.files] or [plain]:
            _check_teaches_any(teacher, tasks)


def _check_teaches_any(teacher: ScriptedTeacher, tasks: Sequence[Task]) -> None:
    """A few tasks that it cannot teach are only dropped, and stand in the filter report."""
    for task in tasks[1:]:
        with suppress(InvalidInput):
            teacher.check_task(task)
            return
    for task in tasks[:1]:
        teacher.check_task(task)


def _check_splits(spec: PipelineSpec, splits: Splits) -> None:
    evaluated = {"evaluate": (spec.evaluate.split,)} if spec.evaluate else {}
    for stage, needed in (_SPLITS_NEEDED | evaluated).items():
        for split in needed:
            only_imports = stage == "distill" and spec.distill and not (spec.distill.team or spec.distill.teacher)
            if getattr(spec, stage) and not getattr(splits, split) and not only_imports:
                more = "Gather more feedback" if spec.tasks.production else "Sources are kept whole, so add sources"
                more = "Give an environment more tasks, `seeds` or a weight" if spec.environments else more
                raise InvalidInput(
                    f"spec.tasks: spec.{stage} needs {split} tasks, and there are none. {more}, "
                    "or change validationShare and testShare"
                )
    tags = {tag for task in splits.train for tag in task.tags}
    for tag in spec.rl.mix if spec.rl else ():
        if tag not in tags:
            raise InvalidInput(
                f"spec.rl.mix.{tag}: no training task has this tag; there are: {', '.join(sorted(tags)[:20])}"
            )


def _warn_if_sources_are_too_large(spec: PipelineSpec, splits: Splits) -> None:
    """A source is dealt whole, so one that is larger than a split's share decides that split's size."""
    for entry in spec.tasks.file_entries.values():
        own = [tasks_of(entry, spec.tasks, tasks) for tasks in (splits.train, splits.validation, splits.test)]
        shares = [share for share in (entry.validation_share, entry.test_share) if share and share < 1]
        sources = Counter(task.source for tasks in own for task in tasks if task.source)
        if shares and sources and entry.weight != 0:
            ((largest, size),) = sources.most_common(1)
            if size > max(1, min(shares) * sum(map(len, own))):
                logger.warning(
                    "The tasks%s split into %d for training, %d for validation and %d for the test, because sources "
                    "are kept whole and %r has %d of them. If `%s` does not mark related tasks, %s.",
                    *(f" of {entry.chosen_tag}" * bool(spec.tasks.files), *map(len, own), largest, size),
                    *((entry.source_key, "remove sourceKey") if entry.source_key else ("source", "rename that column")),
                )


def _warn_of_idle_files(spec: PipelineSpec, splits: Splits) -> None:
    """No error, because `--set` may have taken a stage away, or made the run small, only for a trial."""
    mix = spec.rl.mix if spec.rl else {}
    is_sampled = spec.distill and spec.distill.max_tasks and spec.distill.max_tasks < len(splits.train)
    for number, entry in enumerate(spec.tasks.files):
        tasks, place = tasks_of(entry, spec.tasks, splits.train), f"spec.tasks.files.{number}"
        if entry.weight == 0 or not (spec.distill or spec.rl):
            continue
        if not tasks:
            # Rows that name an environment are counted with it.
            if entry.weight or not (spec.environments or entry.test_share == 1):
                logger.warning("%s: No training task is left of it. Check its shares and its limits.", place)
        elif mix and not any(tag in mix for task in tasks for tag in task.tags):
            logger.warning("%s: RL never draws its tasks, because spec.rl.mix lacks %r.", place, entry.chosen_tag)
        elif entry.weight and not (is_sampled or (spec.rl and not mix)):
            logger.warning(
                "%s.weight has no effect. It shares out only RL's queries, where no spec.rl.mix does, and a "
                "spec.distill.maxTasks that is below the number of training tasks.",
                place,
            )


def _warn_if_the_gate_cannot_decide(spec: PipelineSpec, splits: Splits) -> None:
    if spec.promote and spec.evaluate:
        tasks = min(len(splits.test), spec.evaluate.max_tasks or len(splits.test))
        sources = len({task.cluster for task in splits.test})
        if tasks < spec.promote.min_tasks:
            logger.warning(
                "The gate will be inconclusive: it needs %d test tasks, and gets %d.", spec.promote.min_tasks, tasks
            )
        elif sources < fewest_clusters():
            logger.warning(
                "The gate will be inconclusive: it needs test tasks from %d source groups, and gets them from %d.",
                *(fewest_clusters(), sources),
            )
