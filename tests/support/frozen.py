"""The values of frozen weights, by bitsandbytes' and torch's own functions."""

import torch

from lehr.kernels.nf4 import bitsandbytes


def rounded(weight, frozen_type):
    if frozen_type != "nf4":
        return weight.to(
            {"bf16": torch.bfloat16, "fp16": torch.float16, None: torch.float32}[frozen_type]
        ).float()
    if weight.ndim == 3:
        return torch.stack([rounded(matrix, frozen_type) for matrix in weight])
    functional = bitsandbytes()
    flat = torch.nn.functional.pad(
        weight.float().flatten(), (0, weight.numel() % 2)
    )  # odd sizes would compile
    codes, state = functional.quantize_4bit(flat[None], blocksize=64, quant_type="nf4")
    return functional.dequantize_4bit(codes, state).flatten()[: weight.numel()].view(weight.shape)
