"""A program's side of a rollout: its tools, what a scripted model writes to call them, and what it sends back."""

import json

from afm.core.trajectory import Author

CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "number"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Of a city.", "parameters": CITY}}]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is it warm?"}]


def calling(*cities):
    """With spacing that no chat template would give it, so that rendering the turn again would show."""
    calls = (f'{{"name":"weather",  "arguments":{{"days":2.0,"city":{json.dumps(city)}}}}}' for city in cities)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def as_a_client_returns(message, turn=0):
    """The reply and its calls' results, after all that clients do to them."""
    calls = []
    for number, call in enumerate(message.get("tool_calls") or ()):
        arguments = {
            name: int(one) if isinstance(one, float) else one
            for name, one in json.loads(call["function"]["arguments"]).items()
        }
        function = {"arguments": json.dumps(arguments, sort_keys=True, indent=1), "name": call["function"]["name"]}
        calls.append({"function": function, "type": "function", "id": f"theirs-{turn}-{number}"})
    results = [
        {
            "role": "tool",
            "tool_call_id": call["id"],
            "content": f"Sun in {json.loads(call['function']['arguments'])['city']}.",
        }
        for call in calls
    ]
    content = f"{message['content']}\n" if message.get("content") else None
    return [{"content": content, "name": "agent", "role": "assistant", "tool_calls": calls}, *reversed(results)]


def ids_of(segments):
    return [token for segment in segments for token in segment.token_ids]


def sampled_texts(trajectory):
    """For each branch, the turns that are trained on."""
    return [[one.text for one in branch.segments if one.author is Author.MODEL] for branch in trajectory.branches]
