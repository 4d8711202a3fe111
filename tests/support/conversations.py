"""Logs of a shop's agent: system prompts, clarifying questions, parallel calls and a closing "Thanks"."""

import json

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {
                "type": "object",
                "properties": {"query": {"type": "string"}, "limit": {"type": "integer", "maximum": 20}},
            },
        },
    }
    for name, description in [("find_order", "Finds an order."), ("search", "Searches the shop's catalogue.")]
]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls_and_results(number, *names):
    ids = [f"call_{number}_{place}" for place in range(len(names))]
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps({"query": id, "limit": 2})}}
        for id, name in zip(ids, names, strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": f"RESULT of {id}"} for id in ids]
    return [assistant(None, tool_calls=calls), *results]


def logged_conversation(number):
    """Each assistant message that has content has a REPLY of its own. Many conversations open alike."""
    messages = [
        {"role": "system", "content": f"You serve the shop in Zürich {number % 3}."},
        user("Where is my order?"),
    ]
    if number % 2:
        messages += [assistant(f"REPLY {number}a: which one?"), user(f"Number {number}, and {number + 1}.")]
    messages += calls_and_results(number, *["find_order", "search", "find_order"][: 1 + number % 3])
    thought = {"reasoning_content": f"THOUGHT {number}."} if number % 4 == 0 else {}
    messages.append(assistant(f"REPLY {number}b: on its way.", **thought))
    messages += [user("Thanks"), assistant(f"REPLY {number}c: you are welcome.")][: number % 5]
    return {"messages": messages, "tools": TOOLS}
