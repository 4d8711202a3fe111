"""Tiny random models of the current architectures, each with what sets it apart turned up until it shows."""

import torch
import transformers

from tests.support.models import write_checkpoint

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
_GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2}
_GRANITE_4 = _GRANITE | {"shared_intermediate_size": 40, "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_WINDOW = {"head_dim": 16, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}

LIKE_LLAMA = {
    "granite": ("granite", _GRANITE),
    "granite-4": (
        "granitemoehybrid",
        _GRANITE_4
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "tie_word_embeddings": True},
    ),
}
ATTENTION_ONLY = LIKE_LLAMA | {
    "gemma-2": ("gemma2", _WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma-3": ("gemma3_text", _WINDOW),
    "gemma-4": (
        "gemma4_text",
        _WINDOW
        | {"num_hidden_layers": 4, "layer_types": _WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"global_head_dim": 32, "final_logit_softcapping": 2.0}
        | {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8},
    ),
    "gpt-oss": ("gpt_oss", _WINDOW | _LOCAL_EXPERTS),
    "mixtral": ("mixtral", _LOCAL_EXPERTS),
    "qwen3-moe": ("qwen3_moe", _EXPERTS),
    "granite-moe": ("granitemoe", _GRANITE | _LOCAL_EXPERTS),
}
RECURRENT = {
    "qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3-next": ("qwen3_next", _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "granite-4-h": ("granitemoehybrid", _GRANITE_4 | _LOCAL_EXPERTS | {"layer_types": ["mamba", "attention"]}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
}
CURRENT = ATTENTION_ONLY | RECURRENT

_VISION = {"hidden_size": 16, "intermediate_size": 16}
WITH_IMAGES = {
    "gemma-3": (
        "gemma3",
        _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4},
        {"mm_tokens_per_image": 4},
    ),
    "qwen3.5": ("qwen3_5", _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}, {}),
}


def config_of(architecture, vocabulary=512):
    model_type, own = CURRENT[architecture]
    tokens = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return transformers.AutoConfig.for_model(model_type, **_SIZES | tokens | own)


def write_architecture(folder, architecture, seed=0):
    write_checkpoint(folder)
    torch.manual_seed(seed)
    config = config_of(architecture, transformers.AutoConfig.from_pretrained(folder).vocab_size)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.detach().fill_(-4)  # A state that fades slowly, so that one left by another sequence would show.
        elif weight.ndim == 1 or name.endswith("bias"):
            weight.detach().add_(torch.randn_like(weight) / 10)
    model.save_pretrained(folder)
    return folder


def write_with_images(folder, architecture):
    """As these families are published: the text model is a part of one that also reads images."""
    model_type, vision, own = WITH_IMAGES[architecture]
    text = config_of(architecture, transformers.AutoConfig.from_pretrained(write_checkpoint(folder)).vocab_size)
    config = transformers.AutoConfig.for_model(model_type, text_config=text.to_dict(), vision_config=vision, **own)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder
