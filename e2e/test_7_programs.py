import base64
import json

import pytest

from e2e.installation import WORKSPACES, condition, eventually, resource, source_of
from e2e.test_6_workspaces import play
from infra.cluster.connections import Crossing

_SEARCH_KEY = "the-key-of-the-teams-search"
_ANSWER = "marmalade"
_TASKS = [
    {"question": f"Guess word {number}.", "answer": _ANSWER, "metadata": {"solution": _ANSWER, "shelf": "top"}}
    for number in range(10)
]
_ENDS_SECONDS = 900


@pytest.fixture(scope="module", autouse=True)
def inputs(afm):
    afm.delete(
        "agentpipelines", "own", "crashes", "hangs", "absent", "unlisted", "waits", "strays"
    )  # What a failure left.
    secret = {"metadata": {"name": "search-key"}, "stringData": {"SEARCH_KEY": _SEARCH_KEY}}
    manifest = json.dumps({"apiVersion": "v1", "kind": "Secret", **secret})
    afm.kubectl("apply", f"--namespace={WORKSPACES}", "--filename=-", input=manifest)
    files = {"tasks.jsonl": "".join(f"{json.dumps(task)}\n" for task in _TASKS)}
    afm.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "words"}, "data": files})


def pipeline(afm, name, command, secret="search-key"):
    """The platform's image stands for the team's, as it is the only one with Python that the test cluster has."""
    program = {"command": command, "image": afm.image, "secrets": [secret], "env": {"REGION": "north"}}
    return resource(
        "AgentPipeline",
        name,
        tasks={"file": "tasks.jsonl", "validationShare": 0.1, "testShare": 0.2},
        agent={"program": program, "limits": {"contextLength": 256}},
        model={"scratch": {"layers": 1, "width": 32, "heads": 2}},
        rl={"algorithm": "grpo", "steps": 1, "queriesPerStep": 1, "groups": {"size": 3}},
        evaluate={},
        cluster={"pod": {"volumes": [{"configMap": "words"}]}},
    )


def statuses_of(afm, programs_variables):
    keys = [(one["OPENAI_BASE_URL"], one["OPENAI_API_KEY"]) for one in programs_variables]
    with afm.script("rollout_status", json.dumps(keys)) as process:
        return json.loads(process.stdout.read())


def until_no_pods(afm):
    eventually(lambda: not afm.workspace_pods(), "the removal of the programs' pods", 120)


def test_rl_and_evaluation_run_a_program_that_sees_its_secret_and_none_of_the_platforms(afm):
    afm.apply(pipeline(afm, "own", ["python3", "-S", "-c", source_of("agent")]))
    afm.until_condition("agentpipeline/own", "Complete", 2 * _ENDS_SECONDS)
    episodes = afm.rows("trajectories", "--run=own", "--limit=100")
    assert {(one["stage"], one["stop_reason"]) for one in episodes} == {("rl", "answered"), ("evaluate", "answered")}
    assert afm.command("report", "own")["stages"]["rl"]["weights_changed"]

    stored = [base64.b64decode(value).decode() for one in afm.list("secrets") for value in one["data"].values()]
    ours = [value for value in stored if len(value) >= 16]  # The shorter ones are the names of users.
    assert ours
    seen = [json.loads(one["answer"]) for one in episodes]
    for one in seen:
        assert (one["variables"]["SEARCH_KEY"], one["variables"]["REGION"]) == (_SEARCH_KEY, "north")
        assert (one["task"]["metadata"], one["has_token"]) == ({"shelf": "top"}, False)
        assert one["statuses"] == {"rollout": 200, "served": 401}
        is_leaked = any(secret in json.dumps(one) for secret in (_ANSWER, *ours))
        assert not is_leaked
    assert statuses_of(afm, [one["variables"] for one in seen]) == [401] * len(seen)
    until_no_pods(afm)
    afm.delete("agentpipeline/own")


def test_a_fault_of_the_set_up_fails_the_pipeline_with_its_cause(afm):
    expected = {
        "crashes": "No module named 'tavily'\nwith [hidden]",
        "hangs": "Connecting to the database",
        "absent": 'secret "absent" not found',
        "unlisted": "programs.secrets does not list 'unlisted'",
    }
    hangs = pipeline(afm, "hangs", "echo Connecting to the database >&2; sleep 500")
    hangs["spec"]["agent"]["program"]["limits"] = {"seconds": 10}
    afm.apply(
        hangs,
        pipeline(afm, "crashes", 'python3 -c "import tavily" || { echo "with $SEARCH_KEY" >&2; exit 3; }'),
        *(pipeline(afm, name, "true", secret=name) for name in ("absent", "unlisted")),
    )
    for name, cause in expected.items():
        failed = condition(afm.until_condition(f"agentpipeline/{name}", "Failed", _ENDS_SECONDS), "Failed")
        assert (failed["reason"], cause in failed["message"]) == ("BadInput", True), failed
    assert _SEARCH_KEY not in afm.logs_of("crashes")
    until_no_pods(afm)
    afm.delete("agentpipelines", *expected)


def test_a_stage_that_is_deleted_takes_its_programs_key_and_pod_with_it(afm):
    afm.apply(pipeline(afm, "waits", "env > /tmp/draft; mv /tmp/draft /tmp/variables; sleep 500"))

    def written():
        names = [pod["metadata"]["name"] for pod in afm.workspace_pods()]
        reading = ["exec", f"--namespace={WORKSPACES}", *names[:1], "--", "cat", "/tmp/variables"]
        return names and afm.kubectl(*reading, check=False)

    afm.until("agentpipeline/waits", lambda _: written(), "a program that runs", _ENDS_SECONDS)
    variables = dict(line.partition("=")[::2] for line in written().splitlines())
    assert statuses_of(afm, [variables]) == [200]
    afm.delete("agentpipeline/waits")
    assert statuses_of(afm, [variables]) == [401]
    until_no_pods(afm)


def test_the_policies_keep_a_program_from_the_store_and_a_workspace_from_the_gateway(afm, forbidden):
    """The last step must find both connections forbidden, and the programs' calls to the gateway allowed."""
    store, gateway = (afm.pods_of(component)[0]["status"]["podIP"] for component in ("store", "gateway"))
    afm.apply(pipeline(afm, "strays", f"timeout 5 bash -c ': </dev/tcp/{store}/50052'; exit 3"))
    afm.until_condition("agentpipeline/strays", "Failed", _ENDS_SECONDS)
    play(afm, {"call": f"timeout 5 bash -c ': </dev/tcp/{gateway}/8080'"})
    forbidden |= {
        Crossing("program", "store", "tcp", 50052, False),
        Crossing("workspace", "gateway", "tcp", 8080, False),
    }
    afm.delete("agentpipeline/strays")
