"""What is found out about a checkpoint's template before it is used, and what the checkpoint then carries."""

import json

import pytest
import transformers

from afm.agent.native.call_syntax import MISTRAL
from afm.agent.rendering import STAND_IN_NOTE, Renderer, check_template
from afm.core.errors import InvalidInput
from afm.core.habits import Habits
from afm.core.openai_format import read_conversation
from afm.core.trajectory import Mode
from afm.recipe.agent import AgentSpec
from tests.support.chat_models import chat_template, template_source, write_chat_checkpoint
from tests.unit.afm.agent.native.test_templates import ARGUMENTS, TOOLS, ids_of, log

NATIVE = AgentSpec(dialect="native").habits()


@pytest.mark.parametrize(("template", "thinks"), [("qwen3", True), ("llama3_1", False), ("smollm2", False)])
def test_plain_transformers_shows_a_checkpoint_what_it_was_trained_on(tmp_path, template, thinks):
    write_chat_checkpoint(tmp_path, template)
    assert set(Habits.load(tmp_path).forced_prefixes) == set(Mode) - (set() if thinks else {Mode.REASONING})
    assert check_template(NATIVE, tmp_path) == ([STAND_IN_NOTE] if template == "smollm2" else [])
    messages = log(ARGUMENTS)
    conversation = read_conversation([*messages, {"role": "assistant", "content": "Yes."}], TOOLS)
    (branch,) = Renderer.load(tmp_path).branches(conversation, given_messages=len(messages))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    plain = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert ids_of(branch.segments[:-1]) == plain
    assert all(text in tokenizer.decode(plain) for text in ("The forecast.", "50667", "Wet 0."))


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({}, "needs a chat template"),
        ({"chat_template": "{% for %}"}, "chat template refuses"),
        ({"chat_template": "{{ ''.__class__.__mro__ }}"}, "chat template refuses"),
        ({"chat_template": [{"name": "default", "template": template_source("gemma4")}]}, "cannot read the tool calls"),
        ({"chat_template": 7}, "cannot be read"),
    ],
)
def test_a_template_that_cannot_be_spoken_is_refused(tmp_path, config, problem):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"bos_token": {"content": "<s>"}}))
    with pytest.raises(InvalidInput, match=problem):
        check_template(NATIVE, tmp_path)
    assert check_template(AgentSpec().habits(), tmp_path) == []


@pytest.mark.parametrize("template", ["gptoss", "qwen3_5_think", "gemma", "mistral_v3"])
def test_no_message_is_lost_where_a_template_lacks_its_role(template):
    roles = ["system", "user", "user", "assistant", "system", "user", "assistant"]
    messages = [{"role": role, "content": f"Text {number}."} for number, role in enumerate(roles)]
    *_, last = Renderer(NATIVE, template=chat_template(template)).branches(read_conversation(messages))
    shown = "".join(segment.text for segment in last.segments)
    assert [shown.count(message["content"]) for message in messages] == [1] * len(roles)


def test_thinking_is_trained_and_closed_where_the_template_only_opens_it():
    messages = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}]
    (branch,) = Renderer(NATIVE, template=chat_template("deepseek_r1_distill")).branches(read_conversation(messages))
    assert [part.text for part in branch.segments[1:]] == ["<think>\n", "Hm.\n</think>\n\nYes.<｜end▁of▁sentence｜>"]


def test_older_mistral_models_write_a_list_of_calls():
    text = '[TOOL_CALLS] [{"name": "a", "arguments": {"x": 1}, "id": "abcdefghi"}, {"name": "b", "arguments": {}}]'
    assert [(call.name, call.arguments_json) for call in MISTRAL.read(text, {})] == [("a", '{"x": 1}'), ("b", "{}")]
