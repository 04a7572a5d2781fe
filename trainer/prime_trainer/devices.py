"""The trainer and the engine choose a model's device and precision in the same way."""

from contextlib import AbstractContextManager
from typing import cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def best_device() -> torch.device:
    if torch.cuda.is_available():  # with its number, as threads that load weights begin at 0
        return torch.device("cuda", torch.cuda.current_device())
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def best_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16, or float32 where the device would have to emulate that."""
    if device.type == "cpu":
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    else:
        fast = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if fast else torch.float32


def takes_gpu_path() -> bool:
    """Return whether to use compiled layers, flash attention and CUDA graphs.

    A CPU would not earn back their cost.
    """
    return bool(torch.cuda.is_available())


def attention_for_any_length() -> AbstractContextManager[None]:
    """Return a context in which attention does not use cuDNN's kernel.

    An H100 would prefer that one, which makes a new plan for each length.
    """
    kinds = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return cast(AbstractContextManager[None], sdpa_kernel(kinds))
