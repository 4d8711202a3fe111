"""Tiny models with random weights, reference log-probs from transformers, and a policy with scripted turns."""

import torch
import transformers

from afm.agent.dialects import dialect_named
from afm.agent.dialects.blocks import block
from afm.core.habits import Limits
from afm.core.trajectory import Mode, Segment
from afm.ports.model import FinishReason, GenerateResponse
from afm.recipe.agent import AgentSpec
from afm.recipe.stages import ScratchSpec
from afm.text.escaping import Escaper
from afm_trainers.base_model.from_scratch import write_scratch_model

HABITS = AgentSpec(instructions="", limits=Limits(context_length=256, output_tokens=24)).habits()
OPEN = HABITS.forced_prefixes
PLAN = OPEN[Mode.AGENTIC] + block("plan", "Look.") + "\n"
TEXTS = ["The quick brown fox jumps over the lazy dog, twice.", *OPEN.values(), block("answer", "fox")] * 2

_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ARCHITECTURES = {
    "llama": None,
    # vLLM's CPU attention takes no smaller heads.
    "wide-llama": (transformers.LlamaConfig, {**_SMALL, "hidden_size": 128, "num_attention_heads": 2}),
    "qwen2": (transformers.Qwen2Config, {**_SMALL, "num_key_value_heads": 2}),
    "qwen3-one-window": (
        transformers.Qwen3Config,
        {**_SMALL, "num_key_value_heads": 2, "head_dim": 16}
        | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    ),
    "mistral-window": (transformers.MistralConfig, {**_SMALL, "num_key_value_heads": 1, "sliding_window": 12}),
    "gpt2": (transformers.GPT2Config, {"n_embd": 32, "n_layer": 2, "n_head": 4}),
}


def write_checkpoint(folder, architecture="llama", seed=0, habits=HABITS):
    folder.mkdir(exist_ok=True)
    write_scratch_model(folder, ScratchSpec(layers=2, width=32), habits, TEXTS, torch.float32, seed)
    if ARCHITECTURES[architecture]:
        config_type, sizes = ARCHITECTURES[architecture]
        vocabulary = transformers.AutoConfig.from_pretrained(folder).vocab_size
        config = config_type(**sizes, vocab_size=vocabulary, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
        model = transformers.AutoModelForCausalLM.from_config(config)
        # Norms start at one and biases at zero, where a missing one would not show.
        for vector in (weight.detach() for weight in model.parameters() if weight.ndim == 1):
            vector += torch.randn_like(vector) / 10
        model.save_pretrained(folder)
    habits.save(folder)
    return folder


def plain_model(checkpoint):
    """As transformers loads it, with none of our attention."""
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, attn_implementation="eager").eval()


def plain_logprobs(model, token_ids, temperature=1.0):
    """Of every token but the first."""
    ids = torch.tensor(token_ids)
    logprobs = torch.log_softmax(model(ids[None]).logits[0, :-1] / temperature, dim=-1)
    return logprobs.gather(1, ids[1:, None])[:, 0]


def gradient_of(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


class ScriptedPolicy:
    """One token for each character. Sampled ids are offset, so that tokenising their text again would show."""

    name = "scripted"
    tokenizer_fingerprint = "characters"
    SAMPLED = 2_000_000

    def __init__(self, *turns, dialect="a2fm", **limits):
        self.habits = AgentSpec(dialect=dialect, instructions="", limits=Limits(**limits)).habits()
        self.escape = Escaper([*dialect_named(dialect).tags, "<|im_end|>"])
        self.requests = []
        self._turns = turns

    def segment(self, author, text):
        return Segment(author=author, text=text, token_ids=tuple(map(ord, text)))

    async def write_turn(self, request):
        turn = self._turns[min(len(self.requests), len(self._turns) - 1)]
        self.requests.append(request)
        whole = await turn() if callable(turn) else turn
        text = whole[: request.max_tokens]
        return GenerateResponse(
            token_ids=tuple(self.SAMPLED + ord(character) for character in text),
            logprobs=(-0.5,) * len(text),
            text=text,
            finish_reason=FinishReason.STOP_STRING if text == whole else FinishReason.LENGTH,
        )
