"""An agent written with the OpenAI Agents SDK, which calls the Responses API."""

import json
import os
import sys

from agents import Agent, RunConfig, Runner, function_tool, set_tracing_disabled
from atlas import INSTRUCTIONS, find_city, find_country

set_tracing_disabled(True)  # Traces go to OpenAI, with OPENAI_API_KEY, whichever server has the model.

agent = Agent(name="Atlas", instructions=INSTRUCTIONS, tools=[function_tool(find_city), function_tool(find_country)])

if __name__ == "__main__":
    task = json.load(sys.stdin)
    result = Runner.run_sync(agent, task["question"], run_config=RunConfig(model=os.environ["AFM_MODEL"]))
    print(json.dumps({"answer": result.final_output}))
