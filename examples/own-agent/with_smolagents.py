"""An agent written with smolagents, which calls Chat Completions. The model calls its tools by writing Python.

That code runs in smolagents' own interpreter, in this process, which is not a sandbox.
"""

import json
import os
import sys

from atlas import INSTRUCTIONS, find_city, find_country
from smolagents import CodeAgent, LogLevel, OpenAIModel, tool

agent = CodeAgent(
    model=OpenAIModel(os.environ["AFM_MODEL"]),
    tools=[tool(find_city), tool(find_country)],
    instructions=INSTRUCTIONS,
    verbosity_level=LogLevel.OFF,
)

if __name__ == "__main__":
    task = json.load(sys.stdin)
    print(json.dumps({"answer": str(agent.run(task["question"]))}))
