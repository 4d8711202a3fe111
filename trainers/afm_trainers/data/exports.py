"""Writes a data set in the layouts that other trainers read. A file has its name only once it is whole."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from afm.client.chat.policy import CONTROL_TOKENS
from afm.core.errors import InvalidInput
from afm.core.habits import NATIVE
from afm.readers.text import read_text
from afm.runtime.files.scratch import publish_text, publishing
from afm.text.escaping import Escaper
from afm_trainers.data.chat_rows import chat_row
from afm_trainers.data.datasets import DataSet, has_conversations
from afm_trainers.data.parquet import Row, table_writer

SftFormat = Literal["messages", "llama-factory", "alpaca", "verl-sft"]

MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))

_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
WHOLE_MESSAGES = pa.list_(
    pa.struct(
        {
            **dict.fromkeys(("role", "content", "reasoning_content", "tool_call_id", "name"), pa.string()),
            "tool_calls": pa.list_(pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION})),
        }
    )
)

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
            messages = WHOLE_MESSAGES if has_conversations(dataset.folder) else MESSAGES
            schema = pa.schema({"messages": messages, "task_id": pa.string(), "mode": pa.string()})
            with table_writer(draft, schema) as add:
                for row in _rows(dataset, layout):
                    add(row, sum(len(message["content"] or "") for message in row["messages"]))
                    count += 1
        else:
            with draft.open("w", encoding="utf-8") as file:
                for row in _rows(dataset, layout):
                    file.write(json.dumps(row, ensure_ascii=False) + "\n")
                    count += 1
    if layout in _INFO:
        info = others | {path.stem: {"file_name": path.name, **_info_entry(dataset, layout)}}
        publish_text(json.dumps(info, indent=2) + "\n", folder / _INFO_FILE)
    return path, count


def _info_entry(dataset: DataSet, layout: SftFormat) -> dict[str, Any]:
    entry = _INFO[layout]
    if not has_conversations(dataset.folder):
        return entry
    if layout == "alpaca":
        return entry | {"columns": entry["columns"] | {"system": "system"}}
    tags = entry["tags"] | {"system_tag": "system"}
    if dataset.habits.dialect != NATIVE:
        return entry | {"tags": tags}
    columns = entry["columns"] | {"tools": "tools"}
    return {"formatting": "openai", "columns": columns, "tags": tags | {"observation_tag": "tool"}}


def _rows(dataset: DataSet, layout: SftFormat) -> Iterator[Row]:
    escape, habits = Escaper(CONTROL_TOKENS), dataset.habits
    columns = _info_entry(dataset, layout)["columns"].values() if layout in _INFO else ()
    for trajectory in dataset.trajectories():
        row = escaped(chat_row(trajectory, habits, one_reply=layout == "alpaca"), escape)
        if layout == "alpaca":
            row = _alpaca_row(row, trajectory.task_id, "system" in columns)
        elif layout == "llama-factory":
            row = _llama_factory_row(row, "tools" in columns)
        elif layout == "verl-sft" and "tools" in row:
            raise _cannot_hold(layout, trajectory.task_id, "tools")
        yield row | {"task_id": trajectory.task_id, "mode": trajectory.mode}


def escaped(value: Any, escape: Escaper) -> Any:
    """Other trainers tokenise the text as it stands, so a page's control tokens would act as such."""
    if isinstance(value, dict):
        return {key: escaped(part, escape) for key, part in value.items()}
    if isinstance(value, list):
        return [escaped(part, escape) for part in value]
    return escape(value) if isinstance(value, str) else value


def _alpaca_row(row: Row, task_id: str, has_system: bool) -> Row:
    match row:
        case {"messages": [*before, {"role": "user"} as asked, {"role": "assistant"} as reply]} if (
            all(message["role"] == "system" for message in before)
            and not {"tool_calls", "reasoning_content"} & reply.keys()
            and "tools" not in row
        ):
            system = {"system": "\n\n".join(message["content"] for message in before)} if has_system else {}
            return {"instruction": asked["content"], "input": "", "output": reply["content"], **system}
    raise _cannot_hold("alpaca", task_id, "several turns, or tools or reasoning outside its text")


def _llama_factory_row(row: Row, has_tools: bool) -> Row:
    """LLaMA-Factory skips a row that does not end with a reply, reads only `content`, and takes tools as text."""
    messages = row["messages"]
    while messages[-1]["role"] != "assistant":
        messages.pop()
    for message in messages:
        thought = message.pop("reasoning_content", "")
        message["content"] = (thought and f"<think>\n{thought}\n</think>\n\n") + (message["content"] or "")
    tools = json.dumps(row["tools"], ensure_ascii=False) if "tools" in row else ""
    return {"messages": messages, **({"tools": tools} if has_tools else {})}


def _cannot_hold(layout: SftFormat, task_id: str, what: str) -> InvalidInput:
    return InvalidInput(f"--format {layout} cannot hold task {task_id!r}, which has {what}. Use --format messages")


def _read_info(path: Path) -> dict[str, Any]:
    try:
        info = json.loads(read_text(path, _MAX_INFO_CHARACTERS)) if path.exists() else {}
    except (ValueError, RecursionError):
        info = None
    if not isinstance(info, dict):
        raise InvalidInput(f"{path} is not a JSON object: mend it, or export to another folder")
    return info
