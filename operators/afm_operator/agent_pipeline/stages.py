"""The children that run a round's stages. Each is named by its round, so making one twice makes one."""

from afm_operator.agent_pipeline.rounds import PREPARE
from afm_operator.agent_pipeline.status import PipelineTurn, RoundBlocked
from afm_operator.core.pods import pod_template
from afm_operator.core.resources import GROUP, Manifest, Status
from afm_operator.core.stage_jobs import RECIPE_PATH, job_manifest, job_state, recipe_files

_ROUND_LABEL = f"{GROUP}/round"


async def clear_earlier_rounds(turn: PipelineTurn) -> RoundBlocked | None:
    """Their pods are gone before this round's start, so no two ever work on one stage."""
    children = [(kind, child["metadata"]) for kind in ("Job", "TrainingJob") for child in await turn.children(kind)]
    earlier = [(kind, child) for kind, child in children if child["labels"][_ROUND_LABEL] != str(turn.status.round)]
    for kind, child in earlier:
        if "deletionTimestamp" not in child:
            await turn.cluster.delete(kind, child["name"], foreground=True)
    if earlier:
        return RoundBlocked("Clearing", "The last round's pods are ending")
    if not children:
        for recipe in await turn.children("ConfigMap"):
            await turn.cluster.delete("ConfigMap", recipe["metadata"]["name"])
    return None


async def run_in_job(turn: PipelineTurn, step: str) -> RoundBlocked | None:
    name, cluster = turn.child_name(turn.status.round, step), turn.spec.cluster
    if cluster.suspend and await turn.cluster.get("Job", name) is None:
        return RoundBlocked("Suspended", f"{step} has not started")
    files = await recipe_files(turn, turn.name, turn.spec)
    arguments = ["job", RECIPE_PATH, "--stages", _stages_of(turn, step)]
    template = pod_template(turn.settings, _labels(turn, "stage"), cluster.pod, arguments, files=files)
    job = await turn.own(job_manifest(name, template))
    state = await job_state(turn, job)
    if state.phase == "Succeeded" and state.outcome:
        outcome = state.outcome
        turn.set(stages=outcome["stages"], accuracy=outcome["accuracy"], candidate=outcome["candidate"] or None)
        # A Promotion that has ended stands in for the stage's result, and a TrainingJob makes a base that it lacks.
        left = [stage for stage in outcome["pending"] if stage not in ("base", "promote")]
        turn.set(pending=(step, *left, *(["promote"] if turn.spec.promote else [])))
        return None
    if state.phase == "Succeeded":
        await turn.cluster.delete("Job", name)
    elif state.phase != "Failed" and job["spec"].get("suspend", False) != cluster.suspend:
        await turn.cluster.patch("Job", name, {"spec": {"suspend": cluster.suspend}})
    if state.trouble:
        reason, message = state.trouble
        return RoundBlocked(reason, f"Job {name}: {message}", is_trouble=True, is_final=state.phase == "Failed")
    return RoundBlocked(step.capitalize(), f"Job {name}")


async def train(turn: PipelineTurn, stage: str) -> RoundBlocked | None:
    name = turn.child_name(turn.status.round, stage)
    metadata = {"name": name, "labels": _labels(turn)}
    job = await turn.own({"kind": "TrainingJob", "metadata": metadata, "spec": _training_spec(turn, stage)})
    written = job.get("status", {})
    status = Status(conditions=written.get("conditions", ()))
    if status.holds("Complete"):
        turn.set(stages=turn.status.stages | {stage: written["headline"]})
        return None
    if (failed := status.find("Failed")) and status.holds("Failed"):
        return RoundBlocked(failed.reason, f"TrainingJob {name}: {failed.message}", is_trouble=True, is_final=True)
    for needed in ("Reconciled", "Admitted", "Running"):
        if (found := status.find(needed)) and found.status == "False" and found.message:
            return RoundBlocked(found.reason, f"TrainingJob {name}: {found.message}")
    return RoundBlocked(stage.upper(), f"TrainingJob {name}")


def _stages_of(turn: PipelineTurn, step: str) -> str:
    """`precision: auto` is settled where the base is made, so that must then be on the GPUs that train it."""
    if step != PREPARE:
        return step
    spec = turn.spec
    on_gpus = spec.cluster.sft.gpus if spec.sft else spec.rl and spec.cluster.rl.gpus
    return "tasks,distill" if on_gpus and spec.model and spec.model.precision == "auto" else "tasks,distill,base"


def _training_spec(turn: PipelineTurn, stage: str) -> Manifest:
    recipe, cluster = dict(turn.resource["spec"]), turn.spec.cluster
    recipe.pop("cluster", None)
    shared, own = cluster.pod, getattr(cluster, stage)
    volumes = {volume.mount_path: volume for volume in (*shared.volumes, *own.volumes)}
    secrets = tuple(dict.fromkeys((*shared.secrets, *own.secrets)))
    pods = own.model_copy(update={"volumes": tuple(volumes.values()), "secrets": secrets, "env": shared.env | own.env})
    settings: Manifest = pods.written()
    return settings | {"stage": stage, "run": turn.name, "recipe": recipe, "suspend": cluster.suspend}


def _labels(turn: PipelineTurn, component: str = "") -> dict[str, str]:
    return turn.labels(component) | {_ROUND_LABEL: str(turn.status.round)}
