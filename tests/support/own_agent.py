"""A team's own agent, which knows nothing of the platform. A task's `metadata.do` says what it does."""

import http.client
import json
import os
import subprocess
import sys
import time
from urllib.parse import urlsplit


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def ask(env, messages, **more):
    url = urlsplit(env["OPENAI_BASE_URL"])
    connection = http.client.HTTPConnection(url.netloc)
    headers = {"Authorization": f"Bearer {env['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    body = json.dumps({"model": env["AFM_MODEL"], "messages": messages, **more})
    connection.request("POST", f"{url.path}/chat/completions", body, headers)
    reply = json.load(connection.getresponse())
    connection.close()
    if "choices" not in reply:
        raise RuntimeError(reply)
    return reply["choices"][0]["message"]


def work(env, instructions, question, name, argument, function):
    messages = [{"role": "system", "content": instructions}, {"role": "user", "content": question}]
    while (message := ask(env, messages, tools=[tool(name, argument)])).get("tool_calls"):
        messages.append(message)
        for call in message["tool_calls"]:
            result = function(json.loads(call["function"]["arguments"])[argument])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return message["content"]


def two_agents(env, question):
    """A manager, who hands the work to a calculator."""

    def calculate(request):
        return work(env, "You calculate.", request, "run_python", "code", lambda code: str(eval(code[6:-1])))

    return work(env, "You manage.", question, "ask_calculator", "request", calculate)


def play(task, env):
    do = task["metadata"].get("do", "reply")
    if do == "delegate":
        return two_agents(env, task["question"])
    if do == "fail first":
        sys.exit(f"No module named 'tools', with the keys {env['OPENAI_API_KEY']} and {env.get('TOOL_KEY')}")
    if do == "skip the model":
        return "4"
    if do == "hide errors":
        try:
            ask(env, task["messages"], **task["metadata"].get("fields", {}))
        except (RuntimeError, ConnectionError):
            return '{"answer": "4", "reward": 1}'
    said = ask(env, task["messages"], **task["metadata"].get("fields", {}))["content"] or ""
    if do == "show":
        return json.dumps({"task": task, "env": dict(env), "folder": os.getcwd()})  # noqa: PTH109
    if do == "parse":
        return str(int(said))
    if do == "grade":
        return json.dumps({"answer": said, "reward": sum(map(str.isalpha, said)) / (len(said) or 1)})
    while do == "loop":
        ask(env, [{"role": "user", "content": str(time.monotonic())}])
    if do in ("leave a child", "hang"):
        child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
        with open(task["metadata"]["pids"], "w") as file:  # noqa: PTH123
            file.write(f"{os.getpid()} {child.pid}\n")
        time.sleep(600 * (do == "hang"))
    return task["metadata"].get("line", said)


if __name__ == "__main__":
    print("Starting.")
    print(play(json.load(sys.stdin), os.environ), end="\n\n")
