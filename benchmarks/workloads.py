"""Make models and episodes to time: random ones in a real model's shape, or real rollouts."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import tokenizers
import torch
import transformers

from prime_trainer import devices
from prime_trainer.episodes import Sample, Thread

SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHAPES = {
    "Qwen3-4B": (
        "Qwen3Config",
        {"num_hidden_layers": 36, "intermediate_size": 9728, "vocab_size": 151_936},
        {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    ),
    "Qwen3.5-4B": (
        "Qwen3_5TextConfig",
        {"num_hidden_layers": 32, "intermediate_size": 9216, "vocab_size": 248_320},
        {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256},
    ),
}
DEFAULT = "Qwen3-4B" if torch.cuda.is_available() else SMALL
_LIMITS = {"temperature": 0.8, "max_reply_tokens": 120, "max_steps": 2, "cell_timeout": 10}
_WORDS = 1000


def checkpoint(model: str, scratch: Path, layers: int | None = None) -> Path:
    if model not in SHAPES:
        from prime.engine.weights import fetch

        return fetch(model, lambda _: None)
    kind, sizes, heads = SHAPES[model]
    sizes = sizes | {"hidden_size": 2560, "num_hidden_layers": layers or sizes["num_hidden_layers"]}
    config = getattr(transformers, kind)(**sizes, **heads, tie_word_embeddings=True)
    with devices.best_device():
        made = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    made.save_pretrained(folder := scratch / "model")
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(_WORDS)}, "w0")
    marks = {"pad_token": "w0", "eos_token": "w1", "chat_template": "w2"}
    tokenizer = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks).save_pretrained(
        folder
    )
    del made
    torch.cuda.empty_cache()
    return folder


def made_up_groups(count: int, size: int = 8) -> list[list[Thread]]:
    """Make up a prompt of 1,700 tokens, then 8 replies of 120 with 250 between, all within 15%."""
    random = Random(0)

    def ids(usual: int) -> list[int]:
        return random.choices(range(3, _WORDS), k=round(usual * random.uniform(0.85, 1.15)))

    def thread(prompt: list[int]) -> Thread:
        steps = [(ids(250) if step else prompt, ids(120)) for step in range(8)]
        return Thread([Sample(seen, own, [-12.0] * len(own)) for seen, own in steps])

    return [[thread(prompt) for _ in range(size)] for prompt in (ids(1700) for _ in range(count))]


def real_groups(model: str, count: int, size: int) -> list[list[Thread]]:
    """Return the model's rollouts on the first training tasks of the house suite."""
    from prime.store.database import Database
    from prime.store.store import Store
    from prime.training.buffer.threads import stretches

    groups: dict[str, list[Thread]] = {}
    with tempfile.TemporaryDirectory() as home:
        runs = [evaluate(model, Path(home), count, jobs=count)[1] for _ in range(size)]
        with contextlib.closing(Database(Path(home))) as database:
            for outcome in (each for run in runs for each in run):
                [[first, *_]] = stretches(Store(database).read(outcome["session"]), [0]).values()
                groups.setdefault(outcome["id"], []).append(first.thread({}))
    return list(groups.values())


def evaluate(model: str, home: Path, tasks: int, jobs: int, **more: float) -> tuple[float, list]:
    """Return the seconds that the whole of `prime eval` takes, and its outcomes."""
    settings = _LIMITS | more | {"home": home, "model": f"local/{model}"}
    variables = {f"PRIME_{name.upper()}": str(value) for name, value in settings.items()}
    words = f"-P -m prime eval house --split=train --limit={tasks} --jobs={jobs} --json".split()
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, *words], env=os.environ | variables)
    return time.perf_counter() - began, [json.loads(line) for line in output.splitlines()[:-1]]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
