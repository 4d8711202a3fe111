"""A stand-in teacher: an OpenAI-style model that replies as whichever role of the team its prompt names."""

import json
import re
from types import SimpleNamespace

from tests.support.chat import chat_server

_OPENINGS = {
    "You are the planner": "planner",
    "You lead": "thinker",
    "You watch": "reflector",
    "You check": "verifier",
    "You review": "reviewer",
    "You are a team's search": "search",
    "You are a team's crawl": "crawl",
    "You are a team's code": "code",
    "You are a team's tool": "tool",
    "Answer the question": "instant",
    "Work the question": "reasoning",
}


def prompt_in(asked):
    (message,) = asked["messages"]
    text = message["content"]
    return SimpleNamespace(
        role=next(role for opening, role in _OPENINGS.items() if text.startswith(opening)),
        text=text,
        model=asked["model"],
        question=re.search(r"# Question\n(.*?)(\n\n(Results of tools|# Request)|\Z)", text, re.DOTALL)[1],
        request=text.partition("# Request\n")[2],
        results=re.findall(r"# Result\n(.*?)(?:\n\n#|\Z)", text, re.DOTALL),
    )


def _compute(prompt):
    """For "What is 3+4+5?": adds one term in each round."""
    terms, done = re.findall(r"\d+", prompt.question), len(prompt.results)
    if done == len(terms) - 1:
        return f"That is all of them.\nANSWER: {prompt.results[-1]}"
    return f"I add the next term.\nCODE: {prompt.results[-1] if done else terms[0]}+{terms[done + 1]}"


def _total(prompt):
    return sum(map(int, re.findall(r"\d+", prompt.question)))


def _research(prompt):
    """Searches, reads the first hit, and answers with its last word."""
    if len(prompt.results) < 2:
        return (
            "I should read that.\nCRAWL: the colour" if prompt.results else f"I must look.\nSEARCH: {prompt.question}"
        )
    return f"The page says so.\nANSWER: {re.findall(r'[a-z]+', prompt.results[-1])[-1]}"


USUAL = {
    "planner": lambda prompt: "PLAN: Go step by step.",
    "thinker": lambda prompt: (_compute if "CODE:" in prompt.text else _research)(prompt),
    "reflector": lambda prompt: "The results agree.\nRATING: good",
    "verifier": lambda prompt: "The last result shows it.\nSCORE: 4",
    "reviewer": lambda prompt: "Nothing is amiss.\nVERDICT: sound",
    "search": lambda prompt: f"QUERY: {prompt.request}",
    "crawl": lambda prompt: "URL: " + re.search(r"\]\((\S+)\)", prompt.results[0])[1],
    "code": lambda prompt: f"```py\nprint({prompt.request})\n```",
    "instant": lambda prompt: f"ANSWER: {_total(prompt)}",
    "reasoning": lambda prompt: f"I add them up.\nANSWER: {_total(prompt)}",
}


def teacher(**roles):
    """A role that is named replies with this text, or this function of its prompt. None gives its usual reply."""

    def write(asked):
        prompt = prompt_in(asked)
        own = roles.get(prompt.role)
        said = own(prompt) if callable(own) else own
        return USUAL[prompt.role](prompt) if said is None else said

    return chat_server(write, usage={"prompt_tokens": 1000, "completion_tokens": 100})


def prompts_sent_to(server):
    return [prompt_in(json.loads(request.body)) for request in server.requests]


def write_lines(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def sums(*lengths):
    """One task for each length."""
    terms = ([100 * number + term for term in range(length)] for number, length in enumerate(lengths, 1))
    return [
        {"id": str(some[0]), "question": f"What is {'+'.join(map(str, some))}?", "answer": sum(some)} for some in terms
    ]


def write_recipe(folder, tasks, **spec):
    write_lines(folder / "tasks.jsonl", tasks)
    splits = {"file": "tasks.jsonl", "validationShare": 0, "testShare": 0} | spec.pop("splits", {})
    spec = {"tasks": splits, "agent": {"tools": {"offered": ["code_execute"]}}} | spec
    recipe = {
        "apiVersion": "afm.dev/v1alpha1",
        "kind": "AgentPipeline",
        "metadata": {"name": "distilled"},
        "spec": spec,
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"
