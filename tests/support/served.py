"""What the tests of the routes to a model ask for, and what their scripted model writes."""

import json
from typing import Literal

import pydantic

MODEL = "tiny:1"
INSTANT = {"afm": {"mode": "instant"}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    by_train: bool


def calls(*cities):
    written = (json.dumps({"name": "weather", "arguments": {"city": city}}) for city in cities)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)


def thinking(thought, then):
    return f"<think>\n{thought}\n</think>\n\n{then}"
