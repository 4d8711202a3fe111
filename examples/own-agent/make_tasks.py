"""Writes questions about GeoNames' cities, and a few worked conversations that show a model how to use the tools."""

import argparse
import json
import random
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from atlas import CITIES, COUNTRIES, INSTRUCTIONS, find_city, find_country
from with_openai_agents import agent

Row = dict[str, Any]

CITIES_PER_COUNTRY = 8
DEMONSTRATED_COUNTRIES = 30  # No task is about these, so SFT sees nothing that is held out.
WORDINGS = {
    "population": ("How many people live in {}?", "What is the population of {}?"),
    "capital": ("What is the capital of the country that {} is in?", "From which capital is {} governed?"),
    "currency": ("What currency is used in {}?", "What money do I need for a trip to {}?"),
    "calling_code": ("What is the calling code for {}?", "Which code do I dial to reach {} from abroad?"),
}


def questions_by_country(draws: random.Random) -> list[list[Row]]:
    """Only cities whose name no other has, so that each question has one answer."""
    uses, cities = Counter(city["name"].casefold() for city in CITIES), defaultdict(list)
    for city in CITIES:
        country = COUNTRIES[city["countrycode"]]
        is_plain = city["name"].isascii() and uses[city["name"].casefold()] == 1 and city["population"] > 0
        has_facts = country["capital"] and country["currencyname"] and country["phone"].isdigit()
        if is_plain and has_facts and city["name"] != country["capital"].strip():
            cities[country["iso"]].append(city)
    chosen = [draws.sample(cities[code], min(CITIES_PER_COUNTRY, len(cities[code]))) for code in sorted(cities)]
    draws.shuffle(chosen)
    return [[question_about(city, draws) for city in some] for some in chosen]


def question_about(city: Row, draws: random.Random) -> Row:
    country, kind = COUNTRIES[city["countrycode"]], draws.choice(list(WORDINGS))
    answers = {
        "population": str(city["population"]),
        "capital": country["capital"].strip(),
        "currency": country["currencyname"],
        "calling_code": country["phone"],
    }
    return {
        "id": city["name"],
        "question": draws.choice(WORDINGS[kind]).format(city["name"]),
        "answer": answers[kind],
        "tags": [kind],
        "source": country["name"].strip(),  # A country's questions stay in one split.
    }


def demonstration_of(task: Row) -> Row:
    """With the tools exactly as the agent describes them to the model."""
    lookups = [(find_city, {"city": task["id"]}), (find_country, {"country": task["source"]})]
    messages: list[Row] = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": task["question"]}]
    for number, (tool, arguments) in enumerate(lookups[:1] if "population" in task["tags"] else lookups):
        function = {"name": tool.__name__, "arguments": json.dumps(arguments)}
        messages += [
            {"role": "assistant", "tool_calls": [{"id": f"call_{number}", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": f"call_{number}", "content": tool(**arguments)},
        ]
    functions = (
        {"name": tool.name, "description": tool.description, "parameters": tool.params_json_schema, "strict": True}
        for tool in agent.tools
    )
    return {
        "messages": [*messages, {"role": "assistant", "content": task["answer"]}],
        "tools": [{"type": "function", "function": function} for function in functions],
    }


def write_files(folder: Path, rows: dict[str, list[Row]]) -> None:
    """Writes nothing if that would replace other rows, which may be your own."""
    files = {name: folder / f"atlas-{name}.jsonl" for name in rows}
    contents = {name: "".join(f"{json.dumps(row)}\n" for row in rows[name]).encode() for name in rows}
    for name, file in files.items():
        if file.exists() and file.read_bytes() != contents[name]:
            raise SystemExit(f"{file} is already here, with other rows. Move it, or name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        file.write_bytes(contents[name])
        print(f"Wrote {len(rows[name]):,} {name} to {file}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Where atlas-tasks.jsonl and atlas-demonstrations.jsonl are written.")
    parser.add_argument("--demonstrations", type=int, default=72, help="The number of worked conversations.")
    options, draws = parser.parse_args(), random.Random(0)

    countries = questions_by_country(draws)
    tasks = [task for some in countries[DEMONSTRATED_COUNTRIES:] for task in some]
    spare = [task for some in countries[:DEMONSTRATED_COUNTRIES] for task in some]
    if not 1 <= options.demonstrations <= len(spare):
        parser.error(f"--demonstrations must be from 1 to {len(spare)}")
    draws.shuffle(spare)
    demonstrations = [demonstration_of(task) for task in spare[: options.demonstrations]]

    write_files(options.folder, {"tasks": tasks, "demonstrations": demonstrations})


if __name__ == "__main__":
    main()
