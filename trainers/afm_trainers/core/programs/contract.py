"""What a program is given, and how its last line is read. docs/guides/own-agent.md promises both."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import JsonValue

from afm.core.messages import Message
from afm.core.openai_format import write_message, write_tools
from afm.core.records import without_lone_surrogates
from afm.core.tasks import Task
from afm.readers.layouts import ANSWER_KEYS
from afm.readers.row import normalised_key
from afm_trainers.core.programs.faults import ProgramFault

_GIVES_AWAY = {normalised_key(key) for key in (*ANSWER_KEYS, "solution")}
_MERE_SPELLING = re.compile(r"""[\s"'\\]+""")
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass(frozen=True)
class ProgramResult:
    line: str = ""
    answer: str = ""
    reward: JsonValue = None

    @classmethod
    def of(cls, line: str) -> "ProgramResult":
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(line), dict) and fields.keys() & {"answer", "reward"}:
                answer = "" if fields.get("answer") is None else fields["answer"]
                text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
                return cls(line, str(without_lone_surrogates(text)).strip(), fields.get("reward"))
        return cls(line, line)

    @property
    def is_misprinted(self) -> bool:
        """As the end of indented JSON is, or a dictionary as Python prints it."""
        return self.line == "}" or self.line.startswith(("{'answer':", "{'reward':"))

    def is_among(self, written_by_model: Iterable[str]) -> bool:
        """Many programs print the model's last words, so a model could otherwise learn to award itself the reward."""
        line = _plain(self.line)
        return any(line in _plain(text) for text in written_by_model)

    @property
    def score(self) -> float:
        if not isinstance(self.reward, int | float) or not 0 <= self.reward <= 1:
            shown = json.dumps(self.reward)[:50]
            raise ProgramFault(f"The program's reward must be a number from 0 to 1, and is {shown}")
        return float(self.reward)


def last_line(stdout: bytes) -> str:
    """The last that is not blank, as a terminal shows it: without colours, or a progress bar that it has replaced."""
    text = _TERMINAL_CODE.sub("", stdout.decode(errors="replace")).rstrip()
    return text.rpartition("\n")[2].rpartition("\r")[2].removeprefix("\N{BYTE ORDER MARK}").strip()


def program_input(task: Task, messages: Sequence[Message]) -> dict[str, JsonValue]:
    given: dict[str, JsonValue] = {
        "id": task.id,
        "question": task.question,
        "messages": [write_message(message) for message in messages],
        "metadata": _shown_metadata(task),
    }
    return given | ({"tools": list(write_tools(task.tools))} if task.tools else {})


def _shown_metadata(task: Task) -> dict[str, JsonValue]:
    """An environment keeps its tests and its solution there, and a row may repeat its answer."""
    if task.environment:
        return {}
    return _without(task.metadata, {"rubric", *(_GIVES_AWAY if task.answers else ())})


def _without(fields: Mapping[str, JsonValue], hidden: set[str]) -> dict[str, JsonValue]:
    """In nested objects too. A list is left whole, as one of worked examples must be."""
    shown = {key: value for key, value in fields.items() if normalised_key(key) not in hidden}
    return {key: _without(value, hidden) if isinstance(value, dict) else value for key, value in shown.items()}


def _plain(text: str) -> str:
    return _MERE_SPELLING.sub("", _TERMINAL_CODE.sub("", text)).casefold()
