"""RL in a model's own chat format, on tasks with messages, tools and verifiers of their own."""

import json
from collections import Counter

import pytest
import torch
import transformers

from afm.agent.rendering import Renderer
from afm.core.openai_format import read_conversation
from afm.core.trajectory import Author, Mode
from afm_services.model.engine.engine import Engine
from afm_trainers.rl import update
from afm_trainers.training.examples import Example
from afm_trainers.training.logprobs import LogProbModel
from tests.support.chat_models import write_chat_checkpoint
from tests.support.rl import finish, stored_rollouts
from tests.support.runs import run_on

TOOLS = [{"type": "function", "function": {"name": "go", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"name": "go", "arguments": {}}
THOUGHT = "A fox"
AGENT = {"dialect": "native", "sampling": {"temperature": 0}, "limits": {"steps": 1, "outputTokens": 20}}


def asking(question):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def task(number):
    if number % 2:
        return {"messages": asking(f"{number} who?"), "answer": "dog", "verifier": "exact", "tags": ["fact"]}
    return {"messages": asking(f"{number} run!"), "tools": TOOLS, "answer": json.dumps([CALL]), "verifier": "calls"}


def write_overthinking_model(folder):
    """It calls the tool when it has one, and otherwise prefers to think before an answer that it knows."""
    write_chat_checkpoint(folder, "qwen3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(asking("?"), TOOLS, tokenize=False)
    # With a token for each long line, there is little to compute and little to learn.
    tokenizer.add_tokens([json.dumps(CALL), THOUGHT, *(line for line in prompt.splitlines() if len(line) > 40)])
    tokenizer.save_pretrained(folder)
    renderer, model = Renderer.load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)

    def example(number, **reply):
        row = task(number)
        conversation = read_conversation([*row["messages"], {"role": "assistant", **reply}], row.get("tools"))
        (branch,) = renderer.branches(conversation)
        return Example.of((segment.author, segment.token_ids) for segment in branch.segments)

    scorer, optimiser = LogProbModel(model), torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(100):
        number = 100 + 2 * (step % 40)
        thinking = example(number + 1, content="dog", reasoning_content=THOUGHT)
        examples = [
            example(number, tool_calls=[{"function": CALL}]),
            example(number + 1, content="dog"),
            *[thinking] * 2,
        ]
        (-scorer(examples).logprobs_N.mean()).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return folder


def native_run(platform, folder, model, *settings):
    (folder / "tasks.json").write_text(json.dumps([task(number) for number in range(100, 180)]))
    return run_on(
        platform,
        f"tasks={{file: {folder / 'tasks.json'}, testShare: 0.1}}",
        f"agent={json.dumps(AGENT)}",
        f"model={{pretrained: {model}}}",
        *(f"{stage}=null" for stage in ("distill", "sft", "promote")),
        *settings,
    )


async def test_apo_teaches_a_stock_model_to_stop_thinking_and_to_go_on_calling(platform, tmp_path):
    model = write_overthinking_model(tmp_path / "model")
    rl = "rl={algorithm: apo, steps: 8, queriesPerStep: 3, learningRate: 2e-3, decayShare: 0, validationTasks: 2}"
    steps = (await finish(run := native_run(platform, tmp_path, model, rl)))["steps"]

    evaluations = run.results["evaluate"].details["evaluations"]
    before, after = evaluations["base"], evaluations["rl"]
    for found in (before, after):
        print({name: found[name] for name in ("tasks", "accuracy", "mode_share", "cost_of_pass")})
    assert before["cost_of_pass"] > after["cost_of_pass"]
    assert before["accuracy"] == after["accuracy"] == 1
    assert before["mode_share"]["reasoning"] == after["mode_share"]["instant"] > 0
    assert before["mode_share"]["agentic"] == after["mode_share"]["agentic"] > 0
    assert all(step.get("sampler_gap", 0) < 1e-3 for step in steps)


async def test_a_model_that_does_not_think_is_forced_into_the_modes_that_each_task_allows(platform, tmp_path):
    model = write_chat_checkpoint(tmp_path / "model", "qwen2_5")
    rl = "rl={steps: 1, queriesPerStep: 4, validationTasks: 1, apo: {forcedRollouts: 1, adaptiveRollouts: 2}}"
    await finish(run := native_run(platform, tmp_path, model, rl, "evaluate=null", "agent.limits.outputTokens=2"))

    groups = {}
    for rollout in await stored_rollouts(run):
        assert rollout.segments[0].author is Author.PROMPT
        assert "<|im_start|>system\nBe brief." in rollout.segments[0].text
        groups.setdefault((rollout.task_id, bool(rollout.tools)), Counter())[rollout.forced_mode] += 1
    assert {has_tools for _, has_tools in groups} == {False, True}
    for (_, has_tools), forced in groups.items():
        assert forced == Counter({None: 2, Mode.INSTANT: 1, Mode.AGENTIC: int(has_tools)})


def write_wandering_model(folder):
    """Its template drops a turn's thinking once a result follows. It thinks, calls and stops at random."""
    write_chat_checkpoint(folder, "deepseek_r1_distill")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    words = ["Hm, ", f"So.</think><tool_call>{json.dumps(CALL)}</tool_call>"]
    tokenizer.add_tokens(words)
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():  # One dimension is the same at every place, and so acts as the head's bias.
        model.model.embed_tokens.weight[:, 0] = 2
        model.lm_head.weight.mul_(0.3)[:, 0] = 0
        model.lm_head.weight[[*tokenizer.convert_tokens_to_ids(words), tokenizer.eos_token_id], 0] = 3
    model.save_pretrained(folder)
    return folder


async def test_rollouts_that_the_loop_has_branched_train_each_sampled_token_once(platform, tmp_path, monkeypatch):
    sampled, updates, generate, objective = {}, [], Engine.generate, update.PolicyObjective

    async def recorded(engine, request, on_tokens=None):
        turn = await generate(engine, request, on_tokens)
        tokens, start = request.token_ids + turn.token_ids, len(request.token_ids)
        if request.sampling.temperature:  # Validation is greedy.
            ends = range(start + 1, len(tokens) + 1)
            sampled.setdefault(turn.weight_version, Counter()).update(tokens[:end] for end in ends)
        return turn

    monkeypatch.setattr(Engine, "generate", recorded)
    monkeypatch.setattr(update, "PolicyObjective", lambda rows, *rest: updates.append(rows) or objective(rows, *rest))
    rl = {"algorithm": "grpo", "steps": 2, "queriesPerStep": 1, "learningRate": 3e-3, "validationTasks": 1}
    # With a KL term every rollout is trained on, and by the token mean each of its tokens has the same share.
    rl |= {"objective": {"klWeight": 0.01, "mean": "token"}, "reward": {"overlongShare": 1}}
    model = write_wandering_model(tmp_path / "model")
    run = native_run(platform, tmp_path, model, f"rl={json.dumps(rl)}", "evaluate=null", "agent.limits.steps=3")
    steps = (await finish(run))["steps"]

    assert len(updates) == 2
    for version, (rows, metrics) in enumerate(zip(updates, steps, strict=True)):
        trained = Counter()
        for row in rows:
            for end, is_trained in enumerate(row.example.trained, 1):
                trained[row.example.token_ids[:end]] += is_trained * row.share * sampled[version].total()
        assert +trained == pytest.approx(sampled[version])
        assert metrics["branches"] > 1
        assert metrics["sampler_gap"] < 1e-4
    assert steps[1]["kl"] > 1e-5, "The second step's samples come from new weights"
