"""Turns a recipe's `precision` into a type."""

import torch


def dtype_for(precision: str, device: str = "") -> torch.dtype:
    """`auto` is bfloat16 only where the hardware has it: emulated, it is several times slower than float32."""
    if precision == "auto":
        precision = "bfloat16" if _has_bfloat16(device) else "float32"
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[precision]


def _has_bfloat16(device: str) -> bool:
    if device != "cpu" and torch.cuda.is_available():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return any(present for name, present in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
