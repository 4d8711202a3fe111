"""What is particular to each benchmark's published rows."""

import base64
import hashlib
import io
import json
import logging
import pickle
import re
import zlib
from itertools import cycle
from typing import Any, NoReturn

from afm.core.records import MAX_ANSWER_CHARACTERS, digest_of
from afm.readers.choices import ChoiceOptions
from afm.readers.row import Row, parse_json

GSM8K_ENDING = re.compile(r"\n#### -?[\d,.]+\s*$")

_MAX_PACKED_TESTS_BYTES = 2**29
_DECODER = json.JSONDecoder()

logger = logging.getLogger(__name__)


def loads(text: str) -> Any:
    return parse_json(text, _DECODER)


def gaia(row: Row) -> dict[str, Any]:
    return {"attachment": row.first_of("file_name")}


def hle(row: Row) -> dict[str, Any]:
    return {"attachment": row.first_of("image"), "tags": row.first_of("category") or []}


def browsecomp(row: Row) -> dict[str, Any]:
    """Its text is published under a XOR with its canary's digest, to keep it out of training data."""
    if not (canary := row.first_of("canary")):
        return {}

    def reveal(key: str) -> str:
        pairs = zip(base64.b64decode(row.required(key), validate=True), cycle(hashlib.sha256(canary.encode()).digest()))
        return bytes(byte ^ mask for byte, mask in pairs).decode()

    return {"question": reveal("problem"), "answers": reveal("answer"), "tags": row.first_of("problem_topic") or []}


def webwalker(row: Row) -> dict[str, Any]:
    site = row.first_of("root_url")
    return {"question": f"{row.required('question')}\n\nStart from {site}"} if site else {}


def gsm8k(row: Row) -> dict[str, Any]:
    return {"answers": row.required("answer").rpartition("####")[2].strip().replace(",", "")}


def gpqa(row: Row) -> dict[str, Any]:
    """The order of the choices follows from the question, so every run and model meets the same one."""
    question, right = row.required("Question"), row.required("Correct Answer").strip()
    wrong = [row.required(f"Incorrect Answer {number}").strip() for number in (1, 2, 3)]
    choices = sorted([right, *wrong], key=lambda choice: digest_of(question, choice))
    letter = "ABCD"[choices.index(right)]
    return {
        "question": ChoiceOptions(choices).shown_under(question.strip()),
        "answers": [letter, f"{letter}. {right}", f"\\boxed{{{letter}}}"],
        "tags": row.first_of("High-level domain") or [],
    }


def humaneval(row: Row) -> dict[str, Any]:
    return {"answers": {key: row.required(key) for key in ("prompt", "test", "entry_point")}}


def codecontests(row: Row) -> dict[str, Any]:
    suites = [row.first_of(f"{kind}_tests") for kind in ("public", "private", "generated")]
    tests = [test for suite in filter(None, suites) for test in zip(suite["input"], suite["output"], strict=True)]
    question = f"{row.required('description')}\n\nWrite a Python program that reads stdin and prints the result."
    # Its `source` is the site, such as Codeforces, and no group of related tasks.
    return {"question": question, "answers": _as_tests(row, tests), "id": row.first_of("name"), "source": ""}


def livecodebench(row: Row) -> dict[str, Any]:
    cases = [*loads(row.required("public_test_cases")), *_private_cases(row.first_of("private_test_cases"))]
    tests = [(case["input"], case["output"]) for case in cases]
    question, function = row.required("question_content"), loads(row.first_of("metadata") or "{}").get("func_name")
    if not function:
        task = "Write a Python program that reads stdin and prints the result."
        return {"question": f"{question}\n\n{task}", "answers": _as_tests(row, tests)}
    fitting = _as_tests(row, tests)
    calls = {
        "fn_name": function,
        "inputs": [list(map(json.loads, arguments.strip().split("\n"))) for arguments in fitting["inputs"]],
        "outputs": list(map(json.loads, fitting["outputs"])),
    }
    return {
        "question": f"{question}\n\nComplete this:\n```python\n{row.required('starter_code')}\n```",
        "answers": calls,
    }


def multi_hop(row: Row) -> dict[str, Any]:
    answer, listed = row.first_of("answer"), row.first_of("possible_answers")
    if aliases := row.first_of("answer_aliases"):  # MuSiQue.
        return {"answers": [answer, *aliases]}
    return {"answers": loads(listed)} if isinstance(listed, str) else {}  # PopQA.


class _OnlyPlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError("its tests are a pickle that would run code")


def _private_cases(packed: str | None) -> Any:
    """JSON, or a JSON text that was pickled, compressed and written in base 64."""
    if not packed or packed.startswith("["):
        return loads(packed or "[]")
    try:
        return loads(_OnlyPlainValues(io.BytesIO(_unpacked(packed))).load())
    except (zlib.error, pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"its private tests cannot be unpacked: {error}") from None


def _unpacked(packed: str) -> bytes:
    pickled = zlib.decompressobj().decompress(base64.b64decode(packed), _MAX_PACKED_TESTS_BYTES + 1)
    if len(pickled) > _MAX_PACKED_TESTS_BYTES:
        raise ValueError(f"its private tests unpack to over {_MAX_PACKED_TESTS_BYTES:,} bytes")
    return pickled


def _as_tests(row: Row, tests: list[tuple[str, str]]) -> dict[str, list[str]]:
    kept: list[tuple[str, str]] = []
    room = MAX_ANSWER_CHARACTERS - 1000
    for test in sorted(tests, key=lambda test: len(test[0])):
        if (room := room - (len(json.dumps(test)) if sum(map(len, test)) <= room else room + 1)) < 0:
            logger.warning(
                "%s: left out its %d largest tests, which are over the limit", row.place, len(tests) - len(kept)
            )
            break
        kept.append(test)
    return {"inputs": [given for given, _ in kept], "outputs": [wanted for _, wanted in kept]}
