"""Keeps the agent of with_openai_agents.py running, so that its imports are paid once and not for each episode."""

import argparse
from typing import Any

import uvicorn
from agents import AgentsException, OpenAIResponsesModel, RunConfig, Runner
from fastapi import FastAPI, HTTPException
from openai import APIError, AsyncOpenAI
from with_openai_agents import agent

app = FastAPI()
shared_client = AsyncOpenAI(api_key="unused")  # Each episode's copy has its own URL and key, and these connections.


@app.post("/episodes")
async def play(task: dict[str, Any]) -> dict[str, str]:
    env = task["env"]
    client = shared_client.with_options(base_url=env["OPENAI_BASE_URL"], api_key=env["OPENAI_API_KEY"])
    config = RunConfig(model=OpenAIResponsesModel(env["AFM_MODEL"], client))
    try:
        result = await Runner.run(agent, task["question"], run_config=config)
    except (AgentsException, APIError) as error:  # The platform decides whose fault it was, and keeps this text.
        raise HTTPException(500, str(error)) from error
    return {"answer": result.final_output}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8300, help="The port to listen on, on this machine only.")
    uvicorn.run(app, port=parser.parse_args().port, access_log=False)
