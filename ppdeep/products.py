"""Large matrix products, sent to the fastest kernel that torch ships.

On a CPU, ``torch.mm`` calls MKL, which does not use AVX-512 on AMD cores; oneDNN does. oneDNN's
product has no gradient, so it serves code without autograd: prediction, and replayed training steps.
"""

import math
from typing import Any

import torch
from torch import Tensor

# Below this many multiplications, oneDNN's set-up costs more than its kernel saves.
_LARGE = 2**20
_WIDE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_large(rows: int, inner: int, columns: int) -> bool:
    return rows * inner * columns >= _LARGE and min(rows, inner, columns) >= 8


def suits_onednn(x: Any) -> bool:
    return x.device.type == "cpu" and x.dtype == torch.float32 and _WIDE


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x @ weight.T + bias``. Sampled weights may carry a leading particle dimension: [K, 1, out, in]."""
    if weight.dim() > 2:
        product = x @ weight.squeeze(-3).mT
        return product if bias is None else product + bias
    if not torch.is_grad_enabled() and is_large(math.prod(x.shape[:-1]), *weight.shape) and suits_onednn(x):
        bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides
        weight = weight if weight.T.is_contiguous() else weight.contiguous()  # it reads either order
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)
