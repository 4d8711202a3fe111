"""Reads rows to be scored: a prediction, and what it is held against."""

import json
from typing import Any

from afm.core.messages import question_in
from afm.ports.reward import TEXT_VERIFIERS, VERIFIERS_WITH_ANSWERS
from afm.readers import bfcl, conversations
from afm.readers.calls import call_answers
from afm.readers.row import Row, as_json, texts_of

PREDICTION_KEYS = ("prediction", "completion")

_ANSWER_KEYS = ("answer", "answers", "golden_answer", "golden_answers", "ground_truth")
_TEST_KEYS = ("test", "entry_point", "prompt")


def scoring_fields(row: Row, default_verifier: str) -> dict[str, Any]:
    """A prediction that is null counts as an empty one: the model gave no answer."""
    prediction = row.first_of("prediction") if row.has("prediction") else row.required(*PREDICTION_KEYS)
    verifier = row.first_of("verifier") or default_verifier
    if "test" in row.values and row.first_of("answer", "answers") is None:
        answers = {key: row.values[key] for key in _TEST_KEYS if key in row.values}
    else:
        answers = row.required(*_ANSWER_KEYS) if verifier in VERIFIERS_WITH_ANSWERS else row.first_of(*_ANSWER_KEYS)
    if verifier == "calls" and isinstance(prediction, list):
        prediction = as_json(prediction)
    fields: dict[str, Any] = {
        "verifier": verifier,
        "question": row.first_of("question") or "",
        "prediction": "" if prediction is None else texts_of([prediction])[0],
        "answers": [] if answers is None else call_answers(answers) if verifier == "calls" else texts_of(answers),
    }
    return fields if verifier in (*TEXT_VERIFIERS, "judge") else fields | _episode_fields(row, fields["prediction"])


def _episode_fields(row: Row, prediction: str) -> dict[str, Any]:
    """The row's messages are the task's, and its prediction is the model's reply to them."""
    metadata = conversations.metadata_of(row)
    if rubric := row.first_of("rubric"):
        metadata["rubric"] = conversations.plain_json(rubric)
    if isinstance(functions := row.first_of("function"), list):
        row = Row(row.place, {**row.values, "tools": bfcl.as_tools(functions)})
    fields: dict[str, Any] = {
        "task_id": str(row.first_of("id", "task_id") or ""),
        "tools": conversations.tools_of(row) if conversations.lists_tools(row) else (),
        "metadata_json": json.dumps(metadata, ensure_ascii=False),
    }
    turns = row.values["question"][0] if bfcl.is_bfcl(row) else None
    if listed := turns or row.first_of("messages"):
        given = conversations.messages_in(listed)
        messages = (*given, {"role": "assistant", "content": prediction})
        fields |= {"question": question_in(given), "messages": messages, "given_messages": len(given)}
    return fields
