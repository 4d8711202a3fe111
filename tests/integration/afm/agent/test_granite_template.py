"""Granite's real template and tokenizer, which are downloaded, since TRL holds neither."""

import json
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download

from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.rendering import fitted_habits
from afm.core.openai_format import read_conversation
from afm.core.trajectory import Mode
from afm.text.chat_template import ChatTemplate
from afm.text.escaping import Escaper
from afm.text.tokenizer import Tokenizer
from tests.support.chat_models import ScriptedChatPolicy
from tests.unit.afm.agent.native.test_templates import (
    ARGUMENTS,
    FAMILIES,
    HISTORY,
    TOOLS,
    Sky,
    ids_of,
    log,
    with_own_tool,
)


async def test_granite_is_prompted_as_transformers_prompts_it_and_later_turns_append():
    folder = Path(snapshot_download("ibm-granite/granite-4.0-350m", allow_patterns=["*token*.json", "*.jinja"]))
    policy = with_own_tool(ScriptedChatPolicy(FAMILIES["qwen2_5"][0], "Yes."))
    policy.template, policy.tokenizer = ChatTemplate.load(folder), Tokenizer.load(folder)
    policy.escape = Escaper(policy.tokenizer.control_tokens)
    assert set(fitted_habits(policy.habits, folder).forced_prefixes) == {Mode.INSTANT, Mode.AGENTIC}

    episode = await run_episode(read_conversation(HISTORY), policy, Sky(), EpisodeOptions())
    assert (episode.answer, json.loads(episode.tool_calls[0].arguments_json)) == ("Yes.", ARGUMENTS)
    plain = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    prompt, call, results, _ = episode.segments
    assert ids_of([prompt]) == plain.apply_chat_template(HISTORY, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert policy.requests[1].context == (prompt, call, results)
    assert min(call.token_ids) >= policy.SAMPLED
    messages = log(ARGUMENTS)
    messages[-1]["content"] = "Wet."
    whole = plain.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert whole[-len(results.token_ids) - 1 :] == [plain.eos_token_id, *results.token_ids]
