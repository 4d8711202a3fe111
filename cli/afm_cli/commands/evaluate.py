"""afm eval."""

import asyncio
import re
from pathlib import Path
from typing import Annotated

import typer

from afm_cli.commands.options import (
    AnswerKey,
    AsJson,
    Corpus,
    Dialect,
    Encoding,
    History,
    Home,
    Instructions,
    ModelName,
    ModelUrl,
    Preset,
    Project,
    QuestionKey,
    Streaming,
    ToolNames,
    offered_tools,
    reading_of,
)
from afm_cli.commands.pipeline import Overrides, run_stages
from afm_cli.output.terminal import complain

app = typer.Typer()

_RECIPE_PARAMETERS = {"file", "overrides", "dry_run", "home"}
_CHAT_CONTEXT_LENGTH = 32_768


@app.command("eval")
def evaluate(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A task file. Or a recipe, in .yaml, whose evaluation stage is run.")],
    model: ModelName = None,
    against: Annotated[str | None, typer.Option(help="A second model, to compare with task by task.")] = None,
    samples: Annotated[int, typer.Option("--samples", "-k", help="Tries at each task, at most 256.")] = 1,
    limit: Annotated[int | None, typer.Option(min=1, help="A sample of this size, the same in every run.")] = None,
    forced_modes: Annotated[bool, typer.Option(help="Also run each mode forced: three quarters of the work.")] = True,
    verifier: Annotated[str | None, typer.Option(help="Default: the one that the file's layout calls for.")] = None,
    report: Annotated[Path | None, typer.Option(help="Where the HTML report goes. Default: under the home.")] = None,
    name: Annotated[
        str | None, typer.Option(help="Of the report and the stored episodes. Default: the file's.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Reuse this name's scored episodes.")] = False,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    seed: Annotated[int, typer.Option(help="Of the sampling.")] = 0,
    concurrency: Annotated[int, typer.Option(help="Episodes at once.")] = 32,
    max_dollars: Annotated[
        float | None, typer.Option(help="Begin no episode once this is spent, at AFM_PRICES.")
    ] = None,
    model_url: ModelUrl = None,
    dialect: Dialect = None,
    instructions: Instructions = None,
    context_length: Annotated[int | None, typer.Option(min=16, help="Default: a checkpoint's own, or 32,768.")] = None,
    history: History = "turns",
    stream: Streaming = False,
    tools: ToolNames = None,
    corpus: Corpus = None,
    preset: Preset = None,
    question_key: QuestionKey = None,
    answer_key: AnswerKey = None,
    encoding: Encoding = None,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Estimate the cost of a task file, or check a recipe, and play nothing.")
    ] = False,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Measure a model on a task file, or run a recipe's evaluation."""
    from afm.core.errors import InvalidInput

    if file.suffix.lower() in (".yaml", ".yml"):
        for parameter in context.command.params:
            source = context.get_parameter_source(parameter.name or "")
            if parameter.name not in _RECIPE_PARAMETERS and source and source.name == "COMMANDLINE":
                raise InvalidInput(f"{parameter.opts[0]} is for a task file. A recipe is changed with --set")
        return run_stages(file, overrides, dry_run, home, ["evaluate"])
    if overrides:
        raise InvalidInput("--set is for a recipe, whose name ends in .yaml")

    from afm.core.extras import require_extra
    from afm.core.records import validated
    from afm.readers.tasks import read_tasks
    from afm.runtime.settings import load_settings
    from afm_cli.commands.script_variables import ScriptVariables

    require_extra("services")
    from afm_cli.commands.assessing import run_assessment, sample_of, verifier_for
    from afm_trainers.evaluation.evaluator import EvaluationPlan
    from afm_trainers.evaluation.model import ModelOverrides

    length = context_length or _CHAT_CONTEXT_LENGTH
    limits: dict[str, object] = {"context_length": length, "output_tokens": length}
    variables, chat = ScriptVariables.load(model_url, model), {"history": history, "stream": stream}
    settings, reference = variables.with_model(load_settings(home), dialect, instructions, limits, **chat)
    if against and (other := variables.naming(against)).model_url:
        settings, against = other.with_model(settings, dialect, instructions, limits, **chat)
    if settings.broker_url and variables.model_url:
        complain("Workers do not know a model at a URL, so this process plays it. They know AFM_CHAT_MODELS.")
        settings = settings.model_copy(update={"broker_url": None})
    conditions = {"project": project, "corpus": corpus, "tools": offered_tools(tools), "context_length": context_length}
    plan = {
        "name": name or re.sub("[^a-z0-9]+", "-", file.name.lower().partition(".")[0])[:63].strip("-") or "tasks",
        "samples": samples,
        "forced_modes": forced_modes,
        "seed": seed,
        "concurrency": concurrency,
        "prices": settings.prices,
        "resume": resume,
        "max_dollars": max_dollars,
    }
    read = read_tasks(file, reading_of(preset, question_key, answer_key, encoding))
    assessment = run_assessment(
        validated(EvaluationPlan, {**plan, "verifier": verifier or verifier_for(read)}),
        sample_of(read.tasks, limit),
        [reference, *([against] if against else [])],
        validated(ModelOverrides, {**conditions, "sampling": {"temperature": temperature}}),
        settings,
        report,
        as_json,
        dry_run,
    )
    raise typer.Exit(asyncio.run(assessment))
