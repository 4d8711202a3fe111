"""The command `afm eval`."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from afm.core.exit_codes import ExitCode
from afm_cli.commands.options import (
    AnswerKey,
    AsJson,
    ContextKey,
    Corpus,
    Dialect,
    Encoding,
    History,
    Home,
    Include,
    Instructions,
    ModelName,
    ModelUrl,
    Preset,
    Project,
    QuestionKey,
    Sheets,
    SourceKey,
    Streaming,
    TagKeys,
    ToolNames,
    offered_tools,
    read_options,
)
from afm_cli.commands.pipeline import Overrides, run_stages
from afm_cli.commands.program_options import AgentCalls, AgentCommand, AgentEnv, AgentSeconds, AgentUrl, program_of
from afm_cli.output.terminal import print_stderr, show, show_json

app = typer.Typer()

_RECIPE_PARAMETERS = {"file", "overrides", "dry_run", "home"}
_CHAT_CONTEXT_LENGTH = 32_768

_ResultT = TypeVar("_ResultT")


@app.command("eval")
def evaluate(
    context: typer.Context,
    file: Annotated[
        Path,
        typer.Argument(
            help="The task file to evaluate on. If the name ends in .yaml it is a recipe, whose evaluate stage is run."
        ),
    ],
    model: ModelName = None,
    against: Annotated[
        str | None,
        typer.Option(
            help="A second model, which gets the same tasks and seeds and is compared with the first. Default: no "
            "comparison."
        ),
    ] = None,
    samples: Annotated[
        int,
        typer.Option(
            "--samples",
            "-k",
            help="How many episodes to run for each task, at most 256. With more than one, the report adds pass@k and"
            " the vote.",
        ),
    ] = 1,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, help="Evaluate only this many tasks, which are the same ones every time. Default: all tasks."
        ),
    ] = None,
    forced_modes: Annotated[
        bool,
        typer.Option(
            help="Also run every task with each mode forced. With three modes, that makes four times as many episodes."
        ),
    ] = True,
    verifier: Annotated[
        str | None,
        typer.Option(
            help="The verifier that scores the tasks that name none, such as exact, math or judge. Default: the one "
            "that the file's layout calls for."
        ),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(
            help="The file to write the HTML report to. Default: evaluations/NAME/report.html in the home directory."
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            help="The name under which the report and the episodes are stored. Default: the task file's name."
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Reuse the episodes that were already scored under the same name and settings, and run only the rest.",
        ),
    ] = False,
    temperature: Annotated[
        float | None,
        typer.Option(
            help="The sampling temperature. At 0 the model always takes its likeliest token. Default: the model's own."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="The random seed from which each episode's sampling seed is derived.")] = 0,
    concurrency: Annotated[int, typer.Option(help="The most episodes to run at once.")] = 32,
    max_dollars: Annotated[
        float | None,
        typer.Option(
            help="The budget in dollars, at AFM_PRICES. Once it is spent no episode starts, and the command exits "
            "with 1. Default: no limit."
        ),
    ] = None,
    model_url: ModelUrl = None,
    dialect: Dialect = None,
    instructions: Instructions = None,
    context_length: Annotated[
        int | None,
        typer.Option(
            min=16,
            help="The most tokens in an episode's context. For a checkpoint it can only lower the limit. Default: a "
            "checkpoint's own, or 32,768 for a model at a URL.",
        ),
    ] = None,
    history: History = "turns",
    stream: Streaming = False,
    tools: ToolNames = None,
    corpus: Corpus = None,
    preset: Preset = None,
    question_key: QuestionKey = None,
    answer_key: AnswerKey = None,
    context_key: ContextKey = None,
    source_key: SourceKey = None,
    tag_keys: TagKeys = None,
    sheets: Sheets = None,
    encoding: Encoding = None,
    include: Include = None,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Run no episodes. For a task file, estimate the cost. For a recipe, check it and say what would run.",
        ),
    ] = False,
    agent_command: AgentCommand = None,
    agent_url: AgentUrl = None,
    agent_env: AgentEnv = None,
    agent_seconds: AgentSeconds = None,
    agent_calls: AgentCalls = None,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Measure a model on a task file, or run a recipe's evaluate stage."""
    from afm.core.errors import InvalidInput

    if file.suffix.lower() in (".yaml", ".yml"):
        for parameter in context.command.params:
            source = context.get_parameter_source(parameter.name or "")
            if parameter.name not in _RECIPE_PARAMETERS and source and source.name == "COMMANDLINE":
                raise InvalidInput(f"{parameter.opts[0]} is for a task file. A recipe is changed with --set")
        return run_stages(file, overrides, dry_run, home, ["evaluate"])
    if overrides:
        raise InvalidInput("--set is for a recipe, whose name ends in .yaml")
    program = program_of(agent_command, agent_url, agent_env, agent_seconds, agent_calls)
    if (
        program
        and forced_modes
        and (source := context.get_parameter_source("forced_modes"))
        and source.name != "DEFAULT"
    ):
        raise InvalidInput(
            "--forced-modes is for the platform's agent loop. Your own agent decides how the model replies"
        )

    from afm.core.extras import require_extra
    from afm.core.records import validated
    from afm.readers.tasks import read_tasks
    from afm.runtime.settings import load_settings

    require_extra("services")
    from afm.runtime.files.home import project_folder
    from afm_cli.host.platform import open_platform
    from afm_cli.output.evaluation import show_evaluation
    from afm_cli.output.progress import terminal_progress
    from afm_trainers.evaluation import task_file_eval
    from afm_trainers.evaluation.evaluator import EvaluationPlan, Evaluator
    from afm_trainers.evaluation.model import ModelOverrides
    from afm_trainers.evaluation.script_variables import ScriptVariables

    length = context_length or _CHAT_CONTEXT_LENGTH
    limits: dict[str, object] = {"context_length": length, "output_tokens": length}
    variables, chat = ScriptVariables.load(model_url, model), {"history": history, "stream": stream}
    settings, reference = variables.with_model(load_settings(home), dialect, instructions, limits, **chat)
    if against and (other := variables.for_model(against)).model_url:
        settings, against = other.with_model(settings, dialect, instructions, limits, **chat)
    if program:
        settings = task_file_eval.with_native_chat_models(settings)
    elif settings.broker_url and variables.model_url:
        print_stderr("Workers do not know a model at a URL, so this process runs it. They know AFM_CHAT_MODELS.")
        settings = settings.model_copy(update={"broker_url": None})
    reading = read_options(
        preset,
        question_key,
        answer_key,
        encoding,
        include,
        tag_keys,
        sheets,
        context_key=context_key,
        source_key=source_key,
    )
    read = read_tasks(file, reading, verifier, for_program=bool(program))
    plan = validated(
        EvaluationPlan,
        {
            "name": name or task_file_eval.default_name(file),
            "verifier": verifier or task_file_eval.default_verifier(read),
            "samples": samples,
            "forced_modes": forced_modes,
            "seed": seed,
            "concurrency": concurrency,
            "prices": settings.prices,
            "resume": resume,
            "max_dollars": max_dollars,
            "program": program,
        },
    )
    tasks, models = (
        task_file_eval.select_tasks(read.tasks, limit, print_stderr),
        [reference, *([against] if against else [])],
    )
    changes = {"project": project, "corpus": corpus, "tools": offered_tools(tools), "context_length": context_length}
    model_overrides = validated(ModelOverrides, {**changes, "sampling": {"temperature": temperature}})
    folder = project_folder(settings.home, project) / "evaluations" / plan.name
    html_file = report or folder / "report.html"
    if html_file.is_dir():
        raise InvalidInput(f"--report: {html_file} is a folder; name a file")

    async def with_evaluator(work: Callable[[Evaluator], Awaitable[_ResultT]]) -> _ResultT:
        async with open_platform(settings, project) as platform:
            with terminal_progress() as progress:
                return await work(Evaluator(platform.services, settings, model_overrides, plan, progress))

    if dry_run:
        estimates = asyncio.run(
            with_evaluator(lambda evaluator: task_file_eval.estimate_costs(evaluator, models, tasks))
        )
        return show_json(estimates) if as_json else show("\n".join(map(str, estimates)))
    files = folder / "report.json", html_file
    result, outage = asyncio.run(
        with_evaluator(lambda evaluator: task_file_eval.evaluate_and_report(evaluator, models, tasks, *files))
    )
    (show_json if as_json else show_evaluation)(result)
    (print_stderr if as_json else show)(f"Report: {html_file}")
    if outage:
        print_stderr(f"Some episodes are unscored, and --resume retries them. The first: {outage}")
    raise typer.Exit(ExitCode.FAILED if result.spoilt_by_outages else ExitCode.DONE)
