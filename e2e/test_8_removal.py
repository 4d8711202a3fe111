from e2e.installation import KINDS, NAMESPACE, RELEASE, WORKSPACES, eventually, resource
from e2e.traffic import ask, failures


def test_deleting_the_pipeline_removes_its_children_and_keeps_its_artifacts(afm):
    kept = afm.command("models", "quickstart@production")
    afm.delete("promotions", "--selector=!afm.dev/owner")
    children = f"{KINDS},jobs,deployments,services,configmaps,poddisruptionbudgets,pods", "afm.dev/owner"
    assert afm.list(*children)
    afm.kubectl("delete", "agentpipeline/quickstart", "--timeout=30s")
    eventually(lambda: not afm.list(*children), "the children's end")
    assert afm.command("models", "quickstart@production") == kept


def test_uninstalling_does_not_hang_and_a_new_install_serves_what_was_kept(afm):
    afm.apply(resource("AgentModel", "left-over", model="nobody"))
    afm.until("agentmodel/left-over", bool, "a status")
    afm.helm("uninstall", RELEASE, "--wait", "--timeout=5m")
    eventually(lambda: not afm.list("pods", "app.kubernetes.io/component in (operator, store, postgresql)"), "an end")
    assert not afm.get(f"namespace/{WORKSPACES}")
    afm.kubectl("delete", "agentmodel/left-over", "--timeout=30s")

    afm.install()
    # Kubernetes keeps a deleted namespace for half of its pods' longest grace period, even if they end at once.
    stop = {"stopSeconds": 20}
    afm.apply(resource("AgentModel", "again", model="quickstart", drainSeconds=0, agents=stop, **stop))
    afm.until_condition("agentmodel/again", "Ready")
    calls = ask(afm, "again", 20)
    assert not failures(calls)
    assert any(call["right"] for call in calls)

    afm.kubectl("delete", "namespaces", NAMESPACE, WORKSPACES, "--timeout=5m")
