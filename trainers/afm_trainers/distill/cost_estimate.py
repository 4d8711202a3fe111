"""What a distillation will cost, before it is run."""

from collections.abc import Sequence
from statistics import fmean

from afm.client.chat.policy import estimate_tokens
from afm.core.cost import usage_so_far
from afm.core.tasks import Task, without_leaks
from afm.core.trajectory import Mode
from afm.recipe.distill import TeamRole, TeamSpec
from afm_trainers.core.run import Run
from afm_trainers.data.stage import gather_task_data
from afm_trainers.distill.teacher_jobs import TeacherJobs, stable_sample
from afm_trainers.distill.team.backends import RoleReply
from afm_trainers.distill.team.prompts import question_as_text
from afm_trainers.distill.team.team import context_for, reflection_interval

# Guesses, for a job that has done nothing yet.
_ROUNDS = 6
_REPLY_TOKENS = 120
_REASONING_TOKENS = 1000
_RESULT_TOKENS = 500
_MIN_DONE_FOR_ESTIMATE = 10


async def describe_cost(run: Run) -> str:
    spec = run.spec.distill
    if spec is None or spec.team is None:
        return ""
    jobs = await TeacherJobs.of(run)
    train = without_leaks((await gather_task_data(run)).splits).train
    for_rl = min(spec.rl_selection.tasks, len(train)) if spec.rl_selection else 0
    most = spec.max_tasks and spec.max_tasks + for_rl  # Whichever of them go to RL.
    tasks = stable_sample(train, most, run.spec.task_weights)
    so_far = await jobs.distill_job(tasks).progress()
    left = max(0, len(tasks) - for_rl - so_far.done) + so_far.unscored
    if so_far.done >= _MIN_DONE_FOR_ESTIMATE:
        cost = f"about ${left * so_far.dollars / so_far.done:,.2f}, going by the {so_far.done:,} that are done"
    else:
        by_mode = [left * jobs.tries * _guess_run_cost(jobs, spec.team, tasks, mode) for mode in jobs.modes]
        span = f"${sum(by_mode):,.2f}" if len(by_mode) == 1 else f"${by_mode[0]:,.2f} to ${sum(by_mode):,.2f}"
        cost = (
            f"about {span}, at a guess of {_ROUNDS} rounds in an agentic run and {_REASONING_TOKENS:,} tokens of "
            "reasoning. A trial with distill.maxTasks=20 gives this estimate real runs to go by"
        )
    lines = [f"The team has {left:,} tasks left to do: {cost}."]
    if spec.rl_selection:
        probes = for_rl * spec.rl_selection.tries * _guess_run_cost(jobs, spec.team, train, Mode.REASONING, spec.prober)
        lines.append(f"Choosing the tasks for RL takes about ${probes:,.2f} in all, and more if many prove too easy.")
    if spec.max_dollars is not None:
        lines.append(f"${so_far.dollars:,.2f} of the budget of ${spec.max_dollars:,.2f} is spent.")
    return "\n".join(lines)


def _guess_run_cost(jobs: TeacherJobs, team: TeamSpec, tasks: Sequence[Task], mode: Mode, prober: str = "") -> float:
    """Dollars for one run. Each role reads its whole context anew."""
    habits, question = jobs.config.habits, fmean(estimate_tokens(question_as_text(task)) for task in tasks)
    context = context_for(habits, jobs.config.verifier)
    written = _REASONING_TOKENS if mode is Mode.REASONING else _REPLY_TOKENS
    replies, work, fees = [(TeamRole.SOLVER, 0, written)], written, 0.0
    if mode is Mode.AGENTIC:
        seen = [number * (2 * _REPLY_TOKENS + _RESULT_TOKENS) for number in range(_ROUNDS + 1)]
        every, work = reflection_interval(team, habits), seen[-1]
        readers = {
            TeamRole.PLANNER: [0],
            TeamRole.THINKER: seen,
            TeamRole.REFLECTOR: seen[every::every] if every else [],
            TeamRole.VERIFIER: [work],
            **dict.fromkeys(context.agents[:1], seen[:-1]),
        }
        replies = [(role, read, _REPLY_TOKENS) for role, contexts in readers.items() for read in contexts]
        fees = _ROUNDS * max(team.prices.tool_fees.values(), default=0)
    replies += [(TeamRole.REVIEWER, work, _REPLY_TOKENS)] * (team.review and not prober)

    def cost(role: TeamRole, read: int, written: int) -> float:
        response = RoleReply("", round(question) + estimate_tokens(context.instructions(role, mode)) + read, written)
        return usage_so_far(response.segments, (), team.prices_of(prober or team.model_of(role, mode))).cost

    return fees + sum(cost(*reply) for reply in replies)
