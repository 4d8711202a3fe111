"""An agent written with LangGraph, which calls Chat Completions."""

import json
import os
import sys

from atlas import INSTRUCTIONS, find_city, find_country
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

tools = [tool(find_city, parse_docstring=True), tool(find_country, parse_docstring=True)]
model = ChatOpenAI(model=os.environ["AFM_MODEL"]).bind_tools(tools)


def call_model(state: MessagesState) -> dict[str, list[AIMessage]]:
    return {"messages": [model.invoke([SystemMessage(INSTRUCTIONS), *state["messages"]])]}


graph = StateGraph(MessagesState)
graph.add_node("model", call_model)
graph.add_node("tools", ToolNode(tools))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
agent = graph.compile()

if __name__ == "__main__":
    task = json.load(sys.stdin)
    state = agent.invoke({"messages": [("user", task["question"])]})
    print(json.dumps({"answer": state["messages"][-1].text}))
