"""The options that commands share."""

import re
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afm.core.errors import InvalidInput

if TYPE_CHECKING:
    from afm.readers.questions import ReadOptions


RECIPE_FILE = Path("recipe.yaml")

Home = Annotated[
    Path | None,
    typer.Option(
        "--home",
        help="The home directory, which holds the store, caches and reports. Default: AFM_HOME, or else ./.afm.",
    ),
]
Host = Annotated[str | None, typer.Option(help="The IP address to listen on. Default: AFM_HOST, or else 127.0.0.1.")]
Project = Annotated[
    str, typer.Option("--project", help="The project to work in. Each project has its own models, data and keys.")
]
Alias = Annotated[
    str, typer.Option(help="The alias to move. Callers who ask for NAME@ALIAS get the version that has it.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON instead of text.")]

Preset = Annotated[
    str | None,
    typer.Option(
        help="Read the file as a known benchmark, such as gaia or gsm8k, which sets its fields and its verifier. "
        "Default: the layout is detected."
    ),
]
QuestionKey = Annotated[
    str | None,
    typer.Option(
        "--question-key", "--q-key", help="The key or column that holds each row's question. Default: it is detected."
    ),
]
AnswerKey = Annotated[
    str | None,
    typer.Option(
        "--answer-key",
        "--a-key",
        help="The key or column that holds each row's accepted answers. Default: it is detected.",
    ),
]
TagKeys = Annotated[
    list[str] | None,
    typer.Option(
        "--tag-key",
        metavar="COLUMN",
        help="A key or column whose values become each task's tags, which reports and the gate measure as slices. In "
        "a workbook, `sheet` stands for the sheet's name. Repeat the flag for several.",
    ),
]
ContextKey = Annotated[
    str | None,
    typer.Option(
        help="A key or column whose text is shown before each question, such as a passage or the body of a word "
        "problem."
    ),
]
SourceKey = Annotated[
    str | None,
    typer.Option(
        help="The key or column whose value marks related tasks, which confidence intervals resample together. "
        "Default: source."
    ),
]
Sheets = Annotated[
    list[str] | None,
    typer.Option(
        "--sheet",
        metavar="NAME",
        help="A sheet of an Excel workbook to read. Its name may hold * and ?. Repeat the flag for several. Default: "
        "the one visible sheet that has a column of questions.",
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(
        help="The text encoding of a file that is not Unicode, such as cp1252. Default: the file is read as Unicode."
    ),
]
Include = Annotated[
    list[str] | None,
    typer.Option(
        help="Where a folder is given in place of a task file, the name of a file in it to read. It may hold * and ?. "
        "Repeat the flag for several."
    ),
]

ModelName = Annotated[
    str | None,
    typer.Option(
        "--model",
        help="The model to run: NAME:VERSION, NAME@ALIAS, chat/NAME, or its name on the server at --model-url. "
        "Default: MODEL_NAME, or else the model in production.",
    ),
]
ModelUrl = Annotated[
    str | None,
    typer.Option(
        help="The base URL of an OpenAI-style server that runs the model. Its key is MODEL_API_KEY. Default: "
        "MODEL_URL, or else the platform's own models are used."
    ),
]
History = Annotated[
    str,
    typer.Option(
        help="How a model at a URL is shown its tools' results: `turns` sends them as user messages, and `single`"
        " keeps them inside one assistant message."
    ),
]
Streaming = Annotated[bool, typer.Option("--stream", help="Ask the server at --model-url to stream its replies.")]
Dialect = Annotated[
    str | None,
    typer.Option(
        help="The text format in which the model plans, calls tools and answers: a2fm, web, mhqa, code, or "
        "native, which is the model's own chat template. Default: a checkpoint's own, or else a2fm."
    ),
]
Instructions = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="A text file with the instructions to put before each question. Default: a checkpoint's own, or else"
        " the dialect's.",
    ),
]
Corpus = Annotated[
    str | None,
    typer.Option(
        help="What the search tool searches: the name of an indexed corpus, or web. Default: the one in the "
        "model's agent settings."
    ),
]
ToolNames = Annotated[
    list[str] | None,
    typer.Option(
        "--tool",
        help="Offer the model only this tool. Repeat the flag for several, or give `none` for no tools. Default: "
        "the tools in the model's agent settings.",
    ),
]


def read_options(
    preset: str | None,
    question_key: str | None,
    answer_key: str | None,
    encoding: str | None,
    include: list[str] | None = None,
    tag_keys: list[str] | None = None,
    sheets: list[str] | None = None,
    **other_keys: str | None,
) -> "ReadOptions":
    from afm.core.records import validated
    from afm.readers.questions import ReadOptions

    keys = {"question_key": question_key, "answer_key": answer_key, **other_keys}
    names = {"include": include or (), "tag_keys": tag_keys or (), "sheets": sheets or ()}
    return validated(ReadOptions, {"preset": preset, **keys, "encoding": encoding, **names})


def offered_tools(names: list[str] | None) -> list[str] | None:
    return [name for name in names if name != "none"] if names else None


def without_none(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}


def parse_age(text: str) -> timedelta:
    if not (parts := re.fullmatch(r"([0-9]{1,5})([smhd])", text)):
        raise InvalidInput("--older-than: write up to five digits and s, m, h or d, such as 30d")
    unit = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}[parts[2]]
    return timedelta(**{unit: int(parts[1])})
