"""The options that commands share."""

import re
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afm.core.errors import InvalidInput
from afm.core.exit_codes import ExitCode

if TYPE_CHECKING:
    from afm.readers.questions import ReadOptions


RECIPE_FILE = Path("recipe.yaml")
GATE_EXIT_CODES = {"pass": ExitCode.DONE, "fail": ExitCode.GATE_FAILED, "inconclusive": ExitCode.GATE_INCONCLUSIVE}

Home = Annotated[Path | None, typer.Option("--home", help="Where state lives. Default: AFM_HOME, or else ./.afm.")]
Host = Annotated[str | None, typer.Option(help="The IP address to listen on. Default: AFM_HOST, or 127.0.0.1.")]
Project = Annotated[str, typer.Option("--project", help="The project whose records are meant.")]
Alias = Annotated[str, typer.Option(help="The alias to move.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Preset = Annotated[str | None, typer.Option(help="A benchmark, such as gaia or gsm8k: its fields and its verifier.")]
QuestionKey = Annotated[str | None, typer.Option("--question-key", "--q-key", help="Where a row has its question.")]
AnswerKey = Annotated[str | None, typer.Option("--answer-key", "--a-key", help="Where a row has its answers.")]
Encoding = Annotated[str | None, typer.Option(help="Of a file that is not Unicode, such as cp1252.")]

ModelName = Annotated[
    str | None, typer.Option("--model", help="NAME:VERSION, NAME@ALIAS, chat/NAME, or the name at --model-url.")
]
ModelUrl = Annotated[str | None, typer.Option(help="An OpenAI-style server. Default: MODEL_URL.")]
History = Annotated[str, typer.Option(help="Tools' results as the user's `turns`, or in a `single` assistant message.")]
Streaming = Annotated[bool, typer.Option("--stream", help="Ask the server at the URL for streamed replies.")]
Dialect = Annotated[str | None, typer.Option(help="a2fm (the default), web, mhqa or code.")]
Instructions = Annotated[Path | None, typer.Option(metavar="FILE", help="Replaces the dialect's instructions.")]
Corpus = Annotated[str | None, typer.Option(help="What is searched: a corpus's name, or web.")]
ToolNames = Annotated[list[str] | None, typer.Option("--tool", help="Offer only these tools. `none` offers none.")]


def reading_of(
    preset: str | None, question_key: str | None, answer_key: str | None, encoding: str | None
) -> "ReadOptions":
    from afm.core.records import validated
    from afm.readers.questions import ReadOptions

    return validated(
        ReadOptions, {"preset": preset, "question_key": question_key, "answer_key": answer_key, "encoding": encoding}
    )


def offered_tools(names: list[str] | None) -> list[str] | None:
    return [name for name in names if name != "none"] if names else None


def given(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}


def age_of(text: str) -> timedelta:
    if not (parts := re.fullmatch(r"([0-9]{1,5})([smhd])", text)):
        raise InvalidInput("--older-than: write up to five digits and s, m, h or d, such as 30d")
    unit = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}[parts[2]]
    return timedelta(**{unit: int(parts[1])})
