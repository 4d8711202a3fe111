"""afm infer."""

import asyncio
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from afm_cli.commands.options import (
    AnswerKey,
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

app = typer.Typer()


class Adaptive(StrEnum):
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
    """As the script spells it, and as our other commands would."""
    return typer.Option(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), help=meaning, **bounds)


@app.command()
def infer(
    input_file: Annotated[Path, _flag("input_file", "Questions, in any layout of a task file. Answers are optional.")],
    output_file: Annotated[Path, _flag("output_file", "X.jsonl gives X.round_0.jsonl and its param_stats.json.")],
    adaptive: Annotated[
        Adaptive, typer.Option(metavar="MODE", help="auto, instant, reasoning_agent or toolcalling_agent.")
    ] = Adaptive.AUTO,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's own.")] = None,
    top_p: Annotated[float | None, _flag("top_p", "Default: 0.9, or a checkpoint's own.")] = None,
    presence_penalty: Annotated[float | None, _flag("presence_penalty", "Default: 0.")] = None,
    frequency_penalty: Annotated[float | None, _flag("frequency_penalty", "Default: 0.")] = None,
    total_tokens: Annotated[int, _flag("total_tokens", "The context's length.", min=16, max=2**20)] = 131_072,
    web_topk: Annotated[int | None, _flag("web_topk", "Results of a search. Default: 10.", min=1, max=100)] = None,
    max_steps_agent: Annotated[
        int | None,
        _flag("max_steps_agent", "Turns in agentic mode. Default: 60, or a checkpoint's own.", min=1, max=1000),
    ] = None,
    max_steps_reasoning: Annotated[int, _flag("max_steps_reasoning", "Turns in reasoning mode.", min=1, max=1000)] = 6,
    max_steps_instant: Annotated[int, _flag("max_steps_instant", "Turns in instant mode.", min=1, max=1000)] = 6,
    parallel_per_dataset: Annotated[int, _flag("parallel_per_dataset", "Questions at once.", min=1, max=4096)] = 5,
    end_round: Annotated[int, typer.Option("--round", min=1, max=10_000, help="The round to stop before.")] = 1,
    start_round: Annotated[int, _flag("start_round", "The first round.", min=0)] = 0,
    attempts: Annotated[int, typer.Option(min=1, max=100, help="Episodes in which to get some answer.")] = 3,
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
    from afm_cli.commands.script_variables import ScriptVariables

    if start_round >= end_round:
        raise InvalidInput(f"--round {end_round} is the round to stop before, so it must be above --start_round")
    require_extra("services")
    from afm_cli.commands.inferring import InferenceConfig, run_inference
    from afm_trainers.evaluation.model import ModelOverrides

    variables = ScriptVariables.load(model_url, model)
    limits: dict[str, object] = {"context_length": total_tokens, "output_tokens": total_tokens, "seconds": 3000}
    is_like_the_script = bool(variables.model_url) and dialect in (None, "a2fm")
    steps = {Mode.REASONING: max_steps_reasoning, Mode.INSTANT: max_steps_instant}
    if max_steps_agent or is_like_the_script:
        steps[Mode.AGENTIC] = max_steps_agent or 60
    settings, reference = variables.with_model(
        load_settings(home), dialect, instructions, limits, history=history, stream=stream, seconds=1200
    )
    usual = Sampling(top_p=0.9) if top_p is None and is_like_the_script else Sampling()
    sampling = {
        "temperature": temperature,
        "top_p": top_p,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
    }
    conditions = {
        "project": project,
        "sampling": sampling | usual.model_dump(exclude_unset=True),
        "corpus": corpus,
        "tools": offered_tools(tools),
        "search_results": web_topk or (10 if is_like_the_script else None),
        "context_length": total_tokens,
        "steps": max(steps.values()) if Mode.AGENTIC in steps else None,
    }
    errand = InferenceConfig(
        input_file=input_file,
        reading=reading_of(preset, question_key, answer_key, encoding),
        output_file=output_file,
        rounds=range(start_round, end_round),
        model=reference,
        conditions=validated(ModelOverrides, conditions),
        usual_sampling=usual,
        forced_mode=MODES_BY_LABEL.get(adaptive),
        steps=steps,
        attempts=attempts,
        concurrency=parallel_per_dataset,
    )
    raise typer.Exit(asyncio.run(run_inference(errand, settings, variables)))
