"""APO's promise, through the real RL and evaluation stages: easy questions get cheaper, and stay right."""

import json

import torch
import transformers

from afm.agent.dialects.blocks import block
from afm.core.trajectory import Mode
from afm.recipe.agent import AgentSpec
from afm.recipe.stages import ScratchSpec
from afm_trainers.base_model.from_scratch import write_scratch_model
from tests.support.rl import finish
from tests.support.runs import run_on

AGENT = {
    "instructions": "",
    "rationales": {"instant": "Easy", "reasoning": "Steps", "agentic": "Tools"},
    "sampling": {"temperature": 0},  # For the evaluations. RL samples at its own temperature.
    "limits": {"outputTokens": 24, "contextLength": 64},
    "tools": {"offered": []},
}
THOUGHT = "The quick brown fox jumps over the lazy dog"
BEFORE_THE_ANSWER = {
    Mode.INSTANT: "",
    Mode.REASONING: block("reasoning", THOUGHT),
    Mode.AGENTIC: block("plan", THOUGHT),
}
QUESTIONS = [f"Fox {number}?" for number in range(100, 400)]


def write_overthinking_model(folder):
    """It answers every question rightly in every mode, and prefers reasoning to the cheaper instant mode."""
    habits = AgentSpec.model_validate(AGENT).habits()
    episodes = [
        (habits.prompt(question, str), habits.forced_prefixes[mode], BEFORE_THE_ANSWER[mode] + block("answer", "dog"))
        for question in QUESTIONS
        for mode in (*Mode, Mode.REASONING)
    ]
    texts = [part for episode in episodes for part in episode]
    write_scratch_model(folder, ScratchSpec(layers=1, width=32, heads=2), habits, texts, torch.float32, seed=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = [{"input_ids": [token for part in episode for token in tokenizer.encode(part)]} for episode in episodes]
    tokens = tokenizer.pad(rows, return_tensors="pt").input_ids
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    for batch in tokens.split(20) * 3:
        model(batch, labels=batch.masked_fill(batch == tokenizer.pad_token_id, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    habits.save(folder)
    return folder


async def test_apo_lowers_the_cost_of_easy_questions_and_keeps_their_accuracy(platform, tmp_path):
    """Every mode is right and the format earns nothing, so only the penalty for a costly mode tells them apart."""
    (tmp_path / "tasks.json").write_text(json.dumps([{"question": text, "answer": "dog"} for text in QUESTIONS]))
    run = run_on(
        platform,
        f"tasks={{file: {tmp_path / 'tasks.json'}, testShare: 0.1}}",
        f"agent={json.dumps(AGENT)}",
        f"model={{pretrained: {write_overthinking_model(tmp_path / 'model')}}}",
        *(f"{stage}=null" for stage in ("distill", "sft", "promote")),
        "rl={algorithm: apo, steps: 10, queriesPerStep: 2, learningRate: 2e-3, decayShare: 0, validationTasks: 2}",
        "rl.reward.requireFormat=false",
    )
    await finish(run)

    evaluations = run.results["evaluate"].details["evaluations"]
    before, after = evaluations["base"], evaluations["rl"]
    for found in (before, after):
        print({name: found[name] for name in ("tasks", "accuracy", "mode_share", "cost_of_pass")})
    assert min(before["accuracy"], after["accuracy"]) > 0.9
    assert before["mode_share"]["instant"] < 0.2
    assert after["mode_share"]["instant"] > 0.85
    assert after["cost_of_pass"] < 0.75 * before["cost_of_pass"]
