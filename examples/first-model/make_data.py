"""Makes up messages that mention a date: conversations for the model to learn from, and other questions to test it."""

import csv
import json
import random
from datetime import date, timedelta
from pathlib import Path

CONVERSATIONS, QUESTIONS = 160, 100
FIRST_DAY, DAYS = date(2021, 1, 1), 3652

# The test has sentences and days that training never saw.
TRAINING_SENTENCES = ("We meet on {}.", "Is {} free?", "It is due {}.", "Book {}, please.", "{} suits me.")
TEST_SENTENCES = ("My flight is on {}.", "Can you come {}?", "The lease ends {}, I think.")
SPELLINGS = (
    "{0.day} {0:%B} {0.year}",
    "{0:%B} {0.day}, {0.year}",
    "{0:%b} {1} {0.year}",
    "the {1} of {0:%B} {0.year}",
    "{0.day} {0:%b} '{0:%y}",
)
ORDINAL_ENDINGS = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd", 31: "st"}


def message_about(day: date, sentences: tuple[str, ...], draws: random.Random) -> str:
    ordinal = f"{day.day}{ORDINAL_ENDINGS.get(day.day, 'th')}"
    return draws.choice(sentences).format(draws.choice(SPELLINGS).format(day, ordinal))


def main() -> None:
    conversations, questions = (Path(__file__).with_name(name) for name in ("conversations.jsonl", "questions.csv"))
    for path in (conversations, questions):
        if path.exists():
            raise SystemExit(f"{path.name} is already here. Move it, and run this again.")
    draws = random.Random(0)
    days = [FIRST_DAY + timedelta(offset) for offset in draws.sample(range(DAYS), CONVERSATIONS + QUESTIONS)]

    with conversations.open("x", encoding="utf-8") as file:
        for day in days[:CONVERSATIONS]:
            asked = message_about(day, TRAINING_SENTENCES, draws)
            messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": str(day)}]
            print(json.dumps({"messages": messages}), file=file)
    with questions.open("x", encoding="utf-8", newline="") as file:
        rows = ((message_about(day, TEST_SENTENCES, draws), day) for day in days[CONVERSATIONS:])
        csv.writer(file).writerows([("question", "answer"), *rows])
    print(f"Wrote {CONVERSATIONS} conversations to {conversations.name}, and {QUESTIONS} tasks to {questions.name}.")


if __name__ == "__main__":
    main()
