"""Tiny models that speak real chat templates, which are read from the installed TRL package."""

from functools import cache
from importlib.metadata import distribution

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from afm.agent.dialects import dialect_named
from afm.core.habits import Limits
from afm.core.trajectory import Segment
from afm.ports.model import FinishReason, GenerateResponse
from afm.recipe.agent import AgentSpec
from afm.text import tokenizer as ours
from afm.text.chat_template import ChatTemplate
from afm.text.escaping import Escaper

_CHATML = "<|im_end|> <|im_start|>"
_TAGS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
_LLAMA = "<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>"
_MISTRAL = "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK] [SYSTEM_PROMPT]"
# By the start of a template's name: its control tokens, of which the first ends an answer.
_CONTROL_TOKENS = {
    "qwen": f"{_CHATML} {_TAGS}",
    "smollm": _CHATML,
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "glm": f"<|user|> <|observation|> <|assistant|> <|system|> {_TAGS}",
    "gptoss": "<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
    "gemma": "<end_of_turn> <start_of_turn>",
    "deepseek": "<｜end▁of▁sentence｜> <｜User｜> <｜Assistant｜>",
}


def template_source(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")


def control_tokens(template):
    return next(tokens for start, tokens in _CONTROL_TOKENS.items() if template.startswith(start)).split()


def chat_template(name):
    return ChatTemplate(template_source(name), (("bos_token", "<s>"), ("eos_token", control_tokens(name)[0])))


def byte_tokenizer(template):
    """One token for each byte, and the template's control tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in [*control_tokens(template), "<s>"]])
    return tokenizer


@cache
def our_tokenizer(template):
    return ours.Tokenizer(byte_tokenizer(template).to_str())


def transformers_tokenizer(template):
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(template),
        bos_token="<s>",
        eos_token=control_tokens(template)[0],
        chat_template=template_source(template),
    )


def write_chat_checkpoint(folder, template="qwen3", seed=0, **agent):
    """A random Llama in the native dialect. A byte is a token, so a prompt with tools takes about a thousand."""
    import torch
    import transformers

    from afm.agent.rendering import save_fitted

    folder.mkdir(exist_ok=True)
    tokenizer = transformers_tokenizer(template)
    tokenizer.save_pretrained(folder)
    agent = {"dialect": "native", "limits": Limits(context_length=2048, output_tokens=24)} | agent
    habits = AgentSpec(**agent).habits()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=habits.limits.context_length,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        initializer_range=0.1,
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    save_fitted(habits, folder)
    return folder


class ScriptedChatPolicy:
    """Writes each turn's text and then an end token. Sampled ids are offset, so that tokenising again would show."""

    name = "scripted"
    SAMPLED = 2_000_000

    def __init__(self, *turns, template="qwen3", **agent):
        self.habits = AgentSpec(**{"dialect": "native"} | agent).habits()
        self.template = chat_template(template)
        self.tokenizer = our_tokenizer(template)
        self.tokenizer_fingerprint = self.tokenizer.fingerprint
        self.escape = Escaper([*dialect_named(self.habits.dialect).tags, *self.tokenizer.control_tokens])
        self.requests = []
        self._end = self.tokenizer.encode(control_tokens(template)[0])
        self._turns = turns

    def segment(self, author, text):
        return Segment(author=author, text=text, token_ids=self.tokenizer.encode(text))

    async def write_turn(self, request):
        whole = self._turns[min(len(self.requests), len(self._turns) - 1)]
        self.requests.append(request)
        text = whole[: request.max_tokens]
        for character in text if request.on_text else ():
            request.on_text(character)
        ids = (*self.tokenizer.encode(text), *(self._end if text == whole else ()))
        return GenerateResponse(
            token_ids=tuple(self.SAMPLED + token for token in ids),
            logprobs=(-0.5,) * len(ids),
            text=text,
            finish_reason=FinishReason.END_OF_TEXT if text == whole else FinishReason.LENGTH,
        )
