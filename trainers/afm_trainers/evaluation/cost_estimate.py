"""What an evaluation would cost, worked out without calling the model."""

from statistics import fmean

from afm.core.cost import usage_of
from afm.core.records import Record
from afm.core.trajectory import Verdict
from afm.ports.store import MAX_BATCH, ListTrajectoriesRequest
from afm_trainers.evaluation.episode_job import EpisodeItem, EpisodeJob
from afm_trainers.evaluation.model import EvaluatedModel

_BYTES_PER_TOKEN = 4


class CostEstimate(Record):
    model: str
    episodes: int
    """How many are still to run."""
    dollars: tuple[float, float]
    """The low and the high end, which are equal where there were episodes to go by."""
    method: str

    def __str__(self) -> str:
        low, high = self.dollars
        cost = f"about ${low:,.4f}" if low == high else f"${low:,.4f} to ${high:,.4f}"
        return f"{self.model}: {self.episodes:,} episodes to run, for {cost}. {self.method}"


async def estimate(model: EvaluatedModel, job: EpisodeJob, items: list[EpisodeItem]) -> CostEstimate:
    prices = job.plan.prices
    wanted = ListTrajectoriesRequest(project=job.project, model=model.policy.name, page_size=MAX_BATCH)
    stored = (await job.services.store.list_trajectories(wanted)).trajectories
    if known := [
        (one.forced_mode, usage_of(one, prices).full_cost) for one in stored if one.verdict is not Verdict.UNSCORED
    ]:
        means = {
            mode: fmean([cost for forced, cost in known if forced is mode] or [cost for _, cost in known])
            for mode in {item.forced_mode for item in items}
        }
        low = high = sum(means[item.forced_mode] for item in items)
        method = f"That is at the mean cost, by forced mode, of {len(known):,} of its stored episodes, at AFM_PRICES."
    else:
        beside = sum(item.task.conversation.characters - len(item.task.question) for item in items)
        asked = sum(len(model.habits.prompt(item.task.question).encode()) for item in items)
        prompts = (asked + beside) / _BYTES_PER_TOKEN
        low = prompts * prices.input_per_thousand / 1000
        high = low + len(items) * model.habits.limits.output_tokens * prices.output_per_thousand / 1000
        method = (
            f"It has no stored episodes, so that is from the prompts alone, at {_BYTES_PER_TOKEN} bytes a token, to "
            "every episode writing up to its limit, at AFM_PRICES and without tools. A run with --limit narrows it."
        )
    return CostEstimate(model=model.name, episodes=len(items), dollars=(low, high), method=method)
