"""The comparison of on-policy distillation with SFT: its estimate of KL, and the whole command on tiny models."""

import json
import math
import re
from itertools import product

import pytest
import torch

from afm.core.trajectory import Author
from afm_trainers.core.run import TrainingFailed
from afm_trainers.training.examples import Example
from benchmarks import distillation, kl_scoring
from tests.support.chat_models import write_chat_checkpoint
from tests.support.models import plain_logprobs, plain_model, write_checkpoint


@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_packed_replies_get_the_kl_of_each_alone(checkpoint, tmp_path, direction):
    student, teacher = plain_model(checkpoint), plain_model(write_checkpoint(tmp_path, "qwen2"))
    pairs = [([9, 8, 7], [5, 6, 4]), ([9, 3], [2]), ([9, 8, 7], [5, 1]), ([9, 8, 7], [5, 6, 4])]
    replies = [Example.of([(Author.PROMPT, prompt), (Author.MODEL, reply)]) for prompt, reply in pairs]
    found = kl_scoring.score_replies(teacher, [student], replies, direction)
    for (prompt, reply), (scores,) in zip(pairs, found, strict=True):
        both = [model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] for model in (student, teacher)]
        of, other = (logits.log_softmax(1) for logits in both[:: 1 if direction == "reverse" else -1])
        assert scores[direction] == pytest.approx((of.exp() * (of - other)).sum(1).tolist(), abs=1e-4)
        expected = plain_logprobs(student, prompt + reply)[-len(reply) :]
        assert scores["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_pooled_replies_give_each_student_the_kl_of_its_own():
    """Two students draw two tokens of two kinds, and write each reply just as often as they should."""
    quarters = [(1, 3), (2, 2)]

    def scores(reply):
        return [
            {"logprobs": [math.log(own[token] / 4) for token in reply], "reverse": [1, 8 * reply[0]]}
            for own in quarters
        ]

    writers = [
        [scores(reply)]
        for own in quarters
        for reply in product((0, 1), repeat=2)
        for _ in range(own[reply[0]] * own[reply[1]])
    ]
    found = [kl_scoring.per_token(kl_scoring.pooled_totals(writers, student)) for student in (0, 1)]
    assert found == pytest.approx([(1 + 8 * 3 / 4) / 2, (1 + 8 / 2) / 2])


async def test_the_comparison_outlives_a_failed_rate_and_repeats_no_work(tmp_path, capsys, monkeypatch):
    student = write_chat_checkpoint(tmp_path / "student", template="qwen2_5")
    teacher = write_chat_checkpoint(tmp_path / "teacher", template="qwen2_5")
    model = plain_model(teacher)
    model.model.norm.weight.detach().mul_(3)
    model.save_pretrained(teacher)
    questions = tmp_path / "questions.json"
    questions.write_text(json.dumps([{"question": f"Fox {number}?"} for number in range(100)]))
    settings = (f"model.pretrained={student}", f"rl.teacher.pretrained={teacher}", "agent.limits.outputTokens=4")
    settings += ("rl.steps=2", "rl.queriesPerStep=1", "rl.groups.size=2")
    arguments = [
        str(questions),
        "--home",
        str(tmp_path / "home"),
        "--validation-tasks=3",
        "--test-tasks=3",
        "--replies=2",
    ]
    arguments += ["--learning-rates", "1e-3", "1", "1e-5", *(f"--set={setting}" for setting in settings)]
    train = distillation.train_on_policy

    async def collapsing(comparison, run):
        if run.spec.rl.learning_rate == 1:
            raise TrainingFailed("It collapsed")
        return await train(comparison, run)

    monkeypatch.setattr(distillation, "train_on_policy", collapsing)
    await distillation.main(distillation.parse(arguments))
    first = capsys.readouterr().out
    assert "on-policy, at 1: {'failure': 'It collapsed'}" in first
    assert first.count(" less ") == 9
    assert not re.search(r"\bnan\b", first)

    for name in ("train_on_policy", "open_trainer", "score_replies"):
        monkeypatch.setattr(distillation, name, None)
    await distillation.main(distillation.parse(arguments))
    again = capsys.readouterr().out
    assert again.partition("Reverse KL, in nats")[2] == first.partition("Reverse KL, in nats")[2]
