"""An agent written with the tool runner of Anthropic's SDK, which calls the Messages API."""

import json
import os
import sys

from anthropic import Anthropic, beta_tool
from atlas import INSTRUCTIONS, find_city, find_country


def answer(question: str) -> str:
    runner = Anthropic().beta.messages.tool_runner(
        model=os.environ["AFM_MODEL"],
        max_tokens=1024,
        system=INSTRUCTIONS,
        tools=[beta_tool(find_city), beta_tool(find_country)],
        messages=[{"role": "user", "content": question}],
    )
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


if __name__ == "__main__":
    task = json.load(sys.stdin)
    print(json.dumps({"answer": answer(task["question"])}))
