"""Writes a data set in the layouts that other trainers read. A file has its name only once it is whole."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from afm.client.chat.policy import CONTROL_TOKENS, chat_messages
from afm.core.errors import InvalidInput
from afm.readers.text import read_text
from afm.runtime.files.scratch import publish_text, publishing
from afm.text.escaping import Escaper
from afm_trainers.data.datasets import DataSet
from afm_trainers.data.parquet import Row, table_writer

SftFormat = Literal["messages", "llama-factory", "alpaca", "verl-sft"]

MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))

_VERL_SCHEMA = pa.schema([("messages", MESSAGES), ("task_id", pa.string()), ("mode", pa.string())])
_INFO_FILE = "dataset_info.json"
_MAX_INFO_CHARACTERS = 16 * 2**20
# Tools' results are the user's turns: an `observation` turn would get the template's tags around the dialect's.
_INFO: dict[SftFormat, dict[str, Any]] = {
    "llama-factory": {
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
    },
    "alpaca": {"formatting": "alpaca", "columns": {"prompt": "instruction", "query": "input", "response": "output"}},
}


def export_dataset(dataset: DataSet, layout: SftFormat, folder: Path, stem: str) -> tuple[Path, int]:
    """Returns the file and its number of rows. Other entries of a dataset_info.json are kept."""
    path = folder / f"{stem}-{layout}.{'parquet' if layout == 'verl-sft' else 'jsonl'}"
    others = _read_info(folder / _INFO_FILE) if layout in _INFO else {}
    count = 0
    with publishing(path) as draft:
        if layout == "verl-sft":
            with table_writer(draft, _VERL_SCHEMA) as add:
                for row in _rows(dataset, layout):
                    add(row, sum(len(message["content"]) for message in row["messages"]))
                    count += 1
        else:
            with draft.open("w", encoding="utf-8") as file:
                for row in _rows(dataset, layout):
                    file.write(json.dumps(row, ensure_ascii=False) + "\n")
                    count += 1
    if layout in _INFO:
        info = others | {path.stem: {"file_name": path.name, **_INFO[layout]}}
        publish_text(json.dumps(info, indent=2) + "\n", folder / _INFO_FILE)
    return path, count


def _rows(dataset: DataSet, layout: SftFormat) -> Iterator[Row]:
    """Other trainers tokenise the text as it stands, so a page's control tokens would act as such."""
    escape = Escaper(CONTROL_TOKENS)
    for trajectory in dataset.trajectories():
        messages = chat_messages(trajectory.segments, one_reply=layout == "alpaca")
        for message in messages:
            message["content"] = escape(message["content"])
        prompt = messages[0]["content"] = messages[0]["content"].removesuffix("\n")
        about = {"task_id": trajectory.task_id, "mode": trajectory.mode}
        if layout == "alpaca":
            yield {"instruction": prompt, "input": "", "output": messages[1]["content"], **about}
        else:
            yield {"messages": messages, **about}


def _read_info(path: Path) -> dict[str, Any]:
    try:
        info = json.loads(read_text(path, _MAX_INFO_CHARACTERS)) if path.exists() else {}
    except (ValueError, RecursionError):
        info = None
    if not isinstance(info, dict):
        raise InvalidInput(f"{path} is not a JSON object: mend it, or export to another folder")
    return info
