"""The command `afm infer`."""

import asyncio
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from afm.core.exit_codes import ExitCode
from afm_cli.commands.options import (
    AnswerKey,
    ContextKey,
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
    Sheets,
    Streaming,
    TagKeys,
    ToolNames,
    offered_tools,
    read_options,
)
from afm_cli.output.terminal import print_stderr, show

app = typer.Typer()

_COUNTS = "{success:,} of {total:,} answered; {correct:,} correct, {wrong:,} wrong, {unscored:,} unscored"


class AdaptiveChoice(StrEnum):
    AUTO = "auto"
    INSTANT = "instant"
    DEFAULT_AGENT = "default_agent"
    INSTANT_AGENT = "instant_agent"
    REASONING = "reasoning"
    REASONING_AGENT = "reasoning_agent"
    AGENTIC = "agentic"
    AGENTIC_AGENT = "agentic_agent"
    TOOLCALLING_AGENT = "toolcalling_agent"


def _flag(name: str, meaning: str, **bounds: Any) -> Any:
    """A flag that is spelled both with underscores, as in the script, and with hyphens."""
    return typer.Option(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), help=meaning, **bounds)


@app.command()
def infer(
    input_file: Annotated[
        Path,
        _flag(
            "input_file",
            "The file of questions, in any layout of a task file. Questions without answers are asked but not scored.",
        ),
    ],
    output_file: Annotated[
        Path,
        _flag(
            "output_file",
            "Where the results go. For X.jsonl, round R writes X.round_R.jsonl and X.round_R.param_stats.json, "
            "and goes on from them if they exist.",
        ),
    ],
    adaptive: Annotated[
        AdaptiveChoice,
        typer.Option(
            metavar="MODE",
            help="Force the model into the mode instant, reasoning_agent or toolcalling_agent. With auto, the model "
            "chooses.",
        ),
    ] = AdaptiveChoice.AUTO,
    temperature: Annotated[
        float | None,
        typer.Option(
            help="The sampling temperature. At 0 the model always takes its likeliest token. Default: the model's own."
        ),
    ] = None,
    top_p: Annotated[
        float | None,
        _flag(
            "top_p",
            "Sample only from the likeliest tokens that together have this probability. Default: 0.9 for an a2fm"
            " model at a URL, or else the model's own.",
        ),
    ] = None,
    presence_penalty: Annotated[
        float | None,
        _flag(
            "presence_penalty",
            "How much to lower the logit of a token that has already appeared. Default: the model's own, which "
            "is usually 0.",
        ),
    ] = None,
    frequency_penalty: Annotated[
        float | None,
        _flag(
            "frequency_penalty",
            "How much to lower a token's logit for each time that it has appeared. Default: the model's own, "
            "which is usually 0.",
        ),
    ] = None,
    total_tokens: Annotated[
        int,
        _flag(
            "total_tokens",
            "The most tokens in an episode's context. For a checkpoint it can only lower the limit.",
            min=16,
            max=2**20,
        ),
    ] = 131_072,
    web_topk: Annotated[
        int | None,
        _flag(
            "web_topk",
            "How many results a search returns. Default: 10 for an a2fm model at a URL, or else the model's own.",
            min=1,
            max=100,
        ),
    ] = None,
    max_steps_agent: Annotated[
        int | None,
        _flag(
            "max_steps_agent",
            "The most turns of an episode in agentic mode. Default: 60 for an a2fm model at a URL, or else the "
            "model's own.",
            min=1,
            max=1000,
        ),
    ] = None,
    max_steps_reasoning: Annotated[
        int, _flag("max_steps_reasoning", "The most turns of an episode in reasoning mode.", min=1, max=1000)
    ] = 6,
    max_steps_instant: Annotated[
        int, _flag("max_steps_instant", "The most turns of an episode in instant mode.", min=1, max=1000)
    ] = 6,
    parallel_per_dataset: Annotated[
        int, _flag("parallel_per_dataset", "The most questions to work on at once.", min=1, max=4096)
    ] = 5,
    end_round: Annotated[
        int,
        typer.Option(
            "--round",
            min=1,
            max=10_000,
            help="The round at which to stop, which is not run itself: 3 runs rounds 0, 1 and 2. Each round asks every "
            "question again, and has its own output file.",
        ),
    ] = 1,
    start_round: Annotated[int, _flag("start_round", "The number of the first round to run.", min=0)] = 0,
    attempts: Annotated[
        int,
        typer.Option(
            min=1,
            max=100,
            help="The most episodes for one question. Another is run only if the last one gave no answer.",
        ),
    ] = 3,
    model: ModelName = None,
    model_url: ModelUrl = None,
    dialect: Dialect = None,
    instructions: Instructions = None,
    history: History = "single",
    stream: Streaming = False,
    tools: ToolNames = None,
    corpus: Corpus = None,
    preset: Preset = None,
    question_key: QuestionKey = None,
    answer_key: AnswerKey = None,
    context_key: ContextKey = None,
    tag_keys: TagKeys = None,
    sheets: Sheets = None,
    encoding: Encoding = None,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Answer a file of questions, with the flags, variables and output of A²FM's inference script."""
    from afm.agent.dialects.a2fm import MODES_BY_LABEL
    from afm.core.errors import InvalidInput
    from afm.core.extras import require_extra
    from afm.core.records import validated
    from afm.core.trajectory import Mode, Sampling
    from afm.runtime.settings import load_settings

    if start_round >= end_round:
        raise InvalidInput(f"--round {end_round} is the round to stop before, so it must be above --start_round")
    require_extra("services")
    from afm_cli.host.platform import open_platform
    from afm_cli.output.progress import terminal_progress
    from afm_trainers.evaluation.infer.rounds import InferenceConfig, read_questions, run_rounds
    from afm_trainers.evaluation.model import ModelOverrides
    from afm_trainers.evaluation.script_variables import ScriptVariables

    variables = ScriptVariables.load(model_url, model)
    limits: dict[str, object] = {"context_length": total_tokens, "output_tokens": total_tokens, "seconds": 3000}
    is_like_the_script = bool(variables.model_url) and dialect in (None, "a2fm")
    steps = {Mode.REASONING: max_steps_reasoning, Mode.INSTANT: max_steps_instant}
    if max_steps_agent or is_like_the_script:
        steps[Mode.AGENTIC] = max_steps_agent or 60
    settings, reference = variables.with_model(
        load_settings(home), dialect, instructions, limits, history=history, stream=stream, seconds=1200
    )
    default_sampling = Sampling(top_p=0.9) if top_p is None and is_like_the_script else Sampling()
    sampling = {
        "temperature": temperature,
        "top_p": top_p,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
    }
    overrides = {
        "project": project,
        "sampling": sampling | default_sampling.model_dump(exclude_unset=True),
        "corpus": corpus,
        "tools": offered_tools(tools),
        "search_results": web_topk or (10 if is_like_the_script else None),
        "context_length": total_tokens,
        "steps": max(steps.values()) if Mode.AGENTIC in steps else None,
    }
    config = InferenceConfig(
        output_file=output_file,
        rounds=range(start_round, end_round),
        model=reference,
        overrides=validated(ModelOverrides, overrides),
        default_sampling=default_sampling,
        forced_mode=MODES_BY_LABEL.get(adaptive),
        steps=steps,
        attempts=attempts,
        concurrency=parallel_per_dataset,
    )
    reading = read_options(
        preset, question_key, answer_key, encoding, tag_keys=tag_keys, sheets=sheets, context_key=context_key
    )
    questions = read_questions(input_file, reading, print_stderr)
    with_judge = variables.with_judge_and_summariser(settings)
    outages: list[str] = []

    async def run() -> None:
        # Services that are already running would not know the judge of OPENAI_API_URL.
        async with open_platform(with_judge, project, join_running=with_judge == settings) as platform:
            with terminal_progress() as progress:
                async for summary in run_rounds(config, questions, variables, platform.services, settings, progress):
                    show(f"{summary.path}: {_COUNTS.format(**summary.counts)}.")
                    outages.extend(summary.outages)

    asyncio.run(run())
    if outages:
        print_stderr(
            f"Error: {len(outages):,} questions are unscored. Run this again to retry them. The first: {outages[0]}"
        )
        raise typer.Exit(ExitCode.FAILED)
