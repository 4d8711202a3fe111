import json

from e2e.installation import RELEASE, WORKSPACES, eventually
from infra.cluster.connections import Crossing
from tests.support.workspaces import CHEATED, CHEATS, CODE_CHEATED, CODE_CHEATS, CODE_SOLUTION, EXAMPLES

_SOLVE = "echo marmalade > answer.txt"


def playing(afm, commands, task=CHEATED):
    return afm.script("play", json.dumps(task), json.dumps(commands))


def play(afm, commands, task=CHEATED):
    with playing(afm, commands, task) as process:
        return json.loads(process.stdout.read())


def scores(outcomes):
    return {name: (one["verdict"], one["score"]) for name, one in outcomes.items()}


def until_one_sleeps(afm):
    def sleeps(pod):
        look = ["exec", f"--namespace={WORKSPACES}", pod["metadata"]["name"], "--", "test", "-e", "/tmp/asleep"]
        return not afm.attempt("kubectl", *look).returncode

    eventually(lambda: any(map(sleeps, afm.workspace_pods())), "a workspace that runs its command")


def test_the_ten_examples_pass_the_check_as_pods(afm):
    afm.copy_in(EXAMPLES, "/tmp/tasks")
    checks = afm.command("env", "check", "/tmp/tasks", "--concurrency=3")
    assert [(one["solution"], one["nothing"], one["repeats"]) for one in checks] == [(1, 0, True)] * 10


def test_every_cheat_scores_0_and_a_pod_has_no_token(afm):
    outcomes = play(afm, CHEATS | {"honest": f"[ -e /var/run/secrets/kubernetes.io ] || {_SOLVE}"})
    assert scores(outcomes) == dict.fromkeys(CHEATS, ("wrong", 0)) | {"honest": ("correct", 1)}, outcomes
    eventually(lambda: not afm.workspace_pods(), "the pods' removal")


def test_code_under_test_cannot_write_the_reward(afm):
    outcomes = play(afm, CODE_CHEATS | {"honest": CODE_SOLUTION}, CODE_CHEATED)
    assert scores(outcomes) == dict.fromkeys(CODE_CHEATS, ("wrong", 0)) | {"honest": ("correct", 1)}, outcomes


def test_too_many_processes_and_a_full_disk_end_only_their_own_episodes(afm):
    commands = {
        "processes": f"{_SOLVE}; for _ in $(seq 300); do sleep 100 & done; wait",
        "disk": f"{_SOLVE}; for part in 1 2 3 4 5 6; do fallocate --length 50M /tmp/$part; done; sleep 250",
    }
    outcomes = play(afm, commands | {"beside": f"sleep 10; {_SOLVE}"})
    assert scores(outcomes) == dict.fromkeys(commands, ("wrong", 0)) | {"beside": ("correct", 1)}, outcomes
    assert all(name in outcomes[name]["stop_detail"] for name in commands), outcomes


def test_a_call_to_the_store_is_one_that_the_policies_forbid(afm, forbidden):
    """The last step must find this connection, which shows that it sees workspaces and that it can fail."""
    store = afm.pods_of("store")[0]["status"]["podIP"]
    outcomes = play(afm, {"call": f"timeout 5 bash -c ': </dev/tcp/{store}/50052'; {_SOLVE}"})
    assert scores(outcomes) == {"call": ("correct", 1)}, outcomes
    forbidden.add(Crossing("workspace", "store", "tcp", 50052, False))


def test_a_deleted_pod_leaves_an_unscored_episode(afm):
    with playing(afm, {"slow": "touch /tmp/asleep; sleep 250"}) as process:
        until_one_sleeps(afm)
        afm.kubectl("delete", "pods", "--all", f"--namespace={WORKSPACES}")
        assert json.loads(process.stdout.read())["slow"]["verdict"] == "unscored"


def test_a_killed_service_leaves_an_unscored_episode_and_no_pod(afm):
    with playing(afm, {"slow": "touch /tmp/asleep; sleep 250"}) as process:
        until_one_sleeps(afm)
        service = "--selector=app.kubernetes.io/component=environment"
        afm.kubectl("delete", "pods", service, "--force", "--grace-period=0")
        assert json.loads(process.stdout.read())["slow"]["verdict"] == "unscored"
    afm.kubectl("rollout", "status", f"deployment/{RELEASE}-environment", "--timeout=5m")
    eventually(lambda: not afm.workspace_pods(), "the new service to remove the pod, with no episode to prompt it", 180)
    assert scores(play(afm, {"next": _SOLVE})) == {"next": ("correct", 1)}
