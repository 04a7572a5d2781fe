"""This module finds the embedded models that this machine can run at a useful speed."""

import contextlib
import os
import platform

import psutil

GIB = 1024**3
# Best first: the hub id, then the GiB that it needs on a GPU, and the cores and GiB on a CPU.
_MODELS: list[tuple[str, float, tuple[int, float] | None]] = [
    ("Qwen/Qwen3.5-9B", 22, None),
    ("Qwen/Qwen3.5-4B", 11, None),
    ("Qwen/Qwen3.5-2B", 5.5, (8, 15)),
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 5, (2, 15)),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", 1.5, (1, 3.5)),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 0, (1, 0)),
]


def suitable_models() -> list[str]:
    """List the hub ids of the models that this machine can run, the best first."""
    cores = psutil.cpu_count() or 1
    memory = psutil.virtual_memory().total / GIB
    gpu = gpu_memory() / GIB
    return [
        name
        for name, on_gpu, on_cpu in _MODELS
        if gpu >= on_gpu or (on_cpu and cores >= on_cpu[0] and memory >= on_cpu[1])
    ]


def gpu_memory() -> int:
    """Return the first GPU's bytes of memory, or 0, without the slow import of torch."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return psutil.virtual_memory().total // 2  # shared with all else that runs
    return next(iter(card_memories()), 0)


def card_memories() -> list[int]:
    """Return the bytes of memory of each NVIDIA card that CUDA_VISIBLE_DEVICES lets Prime use."""
    by_index = {str(index): size for index, size in _installed_cards().items()}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(by_index)).split(",")
    sizes = []
    for card in visible:
        if card.strip() in by_index:
            sizes.append(by_index[card.strip()])
        elif card[:1].isalpha():  # It is named by its UUID, so its size is a guess.
            sizes.append(max(by_index.values(), default=0))
    return [size for size in sizes if size]


def _installed_cards() -> dict[int, int]:
    """Ask NVML for the total bytes of memory of each card, by its index."""
    import pynvml

    sizes = {}
    with contextlib.suppress(pynvml.NVMLError):  # There is no driver.
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                with contextlib.suppress(pynvml.NVMLError):  # This card reports no memory.
                    card = pynvml.nvmlDeviceGetHandleByIndex(index)
                    sizes[index] = int(pynvml.nvmlDeviceGetMemoryInfo(card).total)
        finally:
            pynvml.nvmlShutdown()  # NVML counts its users, so the energy meter's handles stay good.
    return sizes
