"""`afm distill` through Celery, Valkey, PostgreSQL and S3, while a worker and the database fail."""

import asyncio
import json
import zlib
from collections import Counter
from pathlib import Path

import pytest

from tests.support.chat import chat_entry
from tests.support.command import ROOT, afm, overrides, report_of
from tests.support.team import prompts_sent_to, sums, teacher, write_lines
from tests.support.workers import afm_worker, until

REPLY_DOLLARS = 0.00028 + 0.000084


def knowing(answers):
    """Needs code for a third of the problems and reasoning for another, and knows the rest at once."""

    def alone(most_difficulty):
        def answer(prompt):
            knows = zlib.crc32(prompt.question.encode()) % 3 <= most_difficulty
            return f"I work it out.\nANSWER: \\boxed{{{answers[prompt.question] if knows else -1}}}"

        return answer

    def thinker(prompt):
        return f"ANSWER: \\boxed{{{prompt.results[0]}}}" if prompt.results else f"CODE: {answers[prompt.question]}"

    return teacher(instant=alone(0), reasoning=alone(1), thinker=thinker)


async def test_each_task_has_one_result_though_a_worker_is_killed_and_postgres_restarts(
    request, tmp_path, stand_ins, valkey, postgres, cluster
):
    if file := request.config.getoption("--gsm8k"):
        count, rows = 500, [json.loads(line) for line in Path(file).read_text().splitlines()]
    else:
        count, rows = 36, [task | {"answer": f"So.\n#### {task['answer']}"} for task in sums(*[2] * 60)]
    answers = {row["question"]: row["answer"].rpartition("#### ")[2].replace(",", "") for row in rows}
    server = await stand_ins(knowing(answers))
    env = {f"AFM_{name.upper()}": str(value) for name, value in cluster.items()}
    env |= {"AFM_BROKER_URL": valkey.url, "AFM_CHAT_MODELS": json.dumps({"teacher": chat_entry(server)})}
    env |= {} if file else {"AFM_LEASE_SECONDS": "5"}
    changes = overrides(
        f"tasks.file={write_lines(tmp_path / 'problems.jsonl', rows)}",
        f"distill.maxTasks={count}",
        "distill.routing={tries: 2, alwaysSolvedShare: 1}",
        "distill.concurrency=8",
    )

    def begun():
        return len(
            {json.loads(asked.body)["messages"][0]["content"] for asked in server.requests if b"at once" in asked.body}
        )

    with afm_worker(home=tmp_path / "one", env=env) as doomed, afm_worker(home=tmp_path / "two", env=env):
        command = ("distill", ROOT / "recipes/gsm8k-team.yaml", *changes)
        job = asyncio.create_task(asyncio.to_thread(afm, *command, home=tmp_path, env=env))
        await until(lambda: begun() >= count / 2 or job.done(), 500)
        doomed.kill()
        await until(lambda: begun() >= count * 0.7 or job.done(), 500)
        assert not job.done(), await job
        await asyncio.to_thread(postgres.restart)
        print((await job).stdout)

    stage = report_of(tmp_path, "gsm8k-team")["stages"]["distill"]
    kept = afm("funnel", "gsm8k-team", "--stage", "kept", "--limit", 1000, "--json", home=tmp_path, env=env).stdout
    tasks = Counter(json.loads(line)["run"]["task_id"] for line in kept.splitlines())
    assert (stage["tasks"], len(tasks), tasks.total(), stage["funnel"]["rows"]) == (count,) * 4
    assert set(stage["funnel"]["modes"]) == {"instant", "reasoning", "agentic"}
    paid = sum(usage["input_tokens"] for usage in stage["funnel"]["usage"].values()) // 1000
    assert stage["dollars"] == pytest.approx(paid * REPLY_DOLLARS)
    print(f"{len(prompts_sent_to(server))} replies were given, and {paid} count; {stage['seconds']} s")
