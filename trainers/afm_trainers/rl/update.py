"""Trains on one batch of groups."""

from collections import defaultdict
from collections.abc import Sequence

from afm.recipe.rl import RlSpec
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.loss_rows import LossRow, mini_batches, rows_of
from afm_trainers.rl.metrics import MetricValues, Stopwatch
from afm_trainers.rl.objective import PolicyObjective
from afm_trainers.training.trainer import Trainer


async def update_policy(
    trainer: Trainer, spec: RlSpec, groups: Sequence[RolloutGroup], stopwatch: Stopwatch
) -> MetricValues:
    """One update for each mini-batch that has something to teach. With none, the weights stay as they are."""
    updates = [rows for part in mini_batches(groups, spec.mini_batches) if (rows := rows_of(part, spec.objective))]
    every_row = [row for rows in updates for row in rows]
    if not every_row:
        return {"trained_rows": 0}
    await _add_logprobs(trainer, spec, every_row, old=len(updates) > 1)
    step_metrics = stopwatch.lap("scoring")

    sums: dict[str, float] = defaultdict(float)
    teacher_weight = spec.teacher.weight if spec.teacher else 0.0
    for rows in updates:
        examples, objective = [row.example for row in rows], PolicyObjective(rows, spec.objective, teacher_weight)
        for name, value in (
            await trainer.update(examples, objective, trainer.step, spec.steps, spec.temperature)
        ).items():
            sums[name] += value
    step_metrics |= stopwatch.lap("training")
    tokens = sum(len(row.example.token_ids) for row in every_row)
    step_metrics |= {name: sums[name] / len(updates) for name in ("loss", "gradient_norm")}
    step_metrics |= {
        name: sums[name] / sums["tokens"] for name in ("clipped_share", "sampler_gap", "kl") if name in sums
    }
    step_metrics["tokens_per_second/training"] = tokens / step_metrics["seconds/training"]
    step_metrics["trained_rows"] = len(every_row)
    return step_metrics


async def _add_logprobs(trainer: Trainer, spec: RlSpec, rows: Sequence[LossRow], *, old: bool) -> None:
    """With a single update, the training pass itself gives the old log-probs."""
    examples = [row.example for row in rows]
    if old:
        for row, logprobs in zip(rows, await trainer.logprobs(examples, spec.temperature), strict=True):
            row.old_logprobs = logprobs
    if spec.objective.kl_weight:
        for row, logprobs in zip(rows, await trainer.logprobs(examples, spec.temperature, reference=True), strict=True):
            row.reference_logprobs = logprobs
