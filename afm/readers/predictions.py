"""Reads rows to be scored: a prediction, and what it is held against."""

from typing import Any

from afm.readers.rows import Row, texts_of

_TEST_KEYS = ("test", "entry_point", "prompt")


def scoring_fields(row: Row) -> dict[str, Any]:
    """A prediction that is null counts as an empty one: the model gave no answer."""
    prediction = row.values["prediction"] if "prediction" in row.values else row.required("prediction", "completion")
    if "test" in row.values and row.first_of("answer", "answers") is None:
        answers = {key: row.values[key] for key in _TEST_KEYS if key in row.values}
    else:
        answers = row.required("answer", "answers", "golden_answer", "golden_answers")
    return {
        "question": row.first_of("question") or "",
        "prediction": "" if prediction is None else texts_of([prediction])[0],
        "answers": texts_of(answers),
    }
