"""Reads rows to be scored: a prediction, and what it is held against."""

from typing import Any

from afm.readers.row import Row, texts_of

PREDICTION_KEYS = ("prediction", "completion")

_TEST_KEYS = ("test", "entry_point", "prompt")


def scoring_fields(row: Row) -> dict[str, Any]:
    """A prediction that is null counts as an empty one: the model gave no answer."""
    prediction = row.first_of("prediction") if row.has("prediction") else row.required(*PREDICTION_KEYS)
    if "test" in row.values and row.first_of("answer", "answers") is None:
        answers = {key: row.values[key] for key in _TEST_KEYS if key in row.values}
    else:
        answers = row.required("answer", "answers", "golden_answer", "golden_answers")
    return {
        "question": row.first_of("question") or "",
        "prediction": "" if prediction is None else texts_of([prediction])[0],
        "answers": texts_of(answers),
    }
