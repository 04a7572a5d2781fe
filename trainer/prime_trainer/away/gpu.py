"""NVML shows whether another job is using the first NVIDIA card."""

import contextlib
import os
import re
import time

import psutil

_BUSY_PERCENT = 20
_LOOK_BACK_SECONDS = 10
_SERVERS = re.compile(r"vllm|sglang|ollama|llama-server|prime\.engine|prime_trainer", re.I)


def competing_process() -> str | None:
    """Return the name of another process that keeps the GPU busy, if there is one.

    Model servers and the trainer do not count, nor does a process that cannot be seen from here.
    """
    import pynvml

    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        since = int((time.time() - _LOOK_BACK_SECONDS) * 1e6)
        samples = pynvml.nvmlDeviceGetProcessUtilization(card, since)
    except pynvml.NVMLError:  # no card, or nothing has run on it
        return None
    for sample in samples:
        with contextlib.suppress(psutil.Error):
            if sample.smUtil >= _BUSY_PERCENT and sample.pid != os.getpid():
                process = psutil.Process(sample.pid)
                if not _SERVERS.search(" ".join([process.name(), *process.cmdline()[:4]])):
                    return process.name()
    return None
